/* A link that fails at one end, and how the stream goes on over the TCP connection. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "transport/rdma/pair.h"

static void fail_qp(const struct side *side)
{
	struct ibv_qp_attr attributes = { .qp_state = IBV_QPS_ERR };

	CHECK_EQ(verbs.modify_qp(side_rc(side)->queues.qp.handle, &attributes, IBV_QP_STATE), 0);
}

static void await_ends(const struct pair *pair)
{
	AWAIT((side_rx_word(&pair->dialler), side_rx_word(&pair->listener),
	       pair->dialler.link->ended && pair->listener.link->ended));
}

/* The dialler has 1000 bytes read, 2000 delivered and 3000 that never left when its QP fails. */
static void fail_in_mid_stream(struct pair *pair)
{
	struct rc *writer;

	pair_link(pair);
	pair_check_works(pair);
	CHECK_EQ(side_send(&pair->dialler, 2000), 0);
	AWAIT(ring_position(side_rx_word(&pair->listener)) == 3000);
	writer = side_rc(&pair->dialler);
	lock_take(&writer->lock);
	writer->queues.send_depth = 0;
	rc_end_shortcuts(writer);
	lock_drop(&writer->lock);
	CHECK_EQ(side_send(&pair->dialler, 3000), 0);
	fail_qp(&pair->dialler);
	await_ends(pair);
	CHECK(pair->dialler.link->tx_unsettled && pair->listener.link->rx_unsettled);
}

static ssize_t settle_rx(const struct side *side)
{
	ssize_t result;

	AWAIT((result = side->link->ops->settle_rx(side->link, side->fd)) != -EAGAIN);
	return result;
}

/* What the writer would send on its TCP connection. */
static size_t record_resumption(const struct side *writer, uint8_t *buffer, size_t size)
{
	int ends[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	CHECK_EQ(writer->link->ops->settle_tx(writer->link, ends[0]), 0);
	return (size_t)MUST(read(ends[1], buffer, size));
}

TEST_IN_C(RcFailure, QueuePairErrorLosesAndRepeatsNothing)
{
	struct pair pair;
	char after[8];

	fail_in_mid_stream(&pair);
	CHECK_EQ(pair.listener.link->ended, REASON_LINK_FAILED);
	CHECK_EQ(pair.listener.link->ops->settle_rx(pair.listener.link, pair.listener.fd), -EAGAIN);
	CHECK_EQ(pair.dialler.link->ops->settle_tx(pair.dialler.link, pair.dialler.fd), 0);
	CHECK_EQ(write(pair.dialler.fd, "after", 5), 5);
	CHECK_EQ(settle_rx(&pair.listener), sizeof(struct wire_resume) + 5000);
	side_receive_to(&pair.listener, 6000);
	CHECK_EQ(read(pair.listener.fd, after, sizeof(after)), 5);
}

TEST_IN_C(RcFailure, HeaderMayArriveByteByByte)
{
	struct pair pair;
	uint8_t bytes[8192];
	size_t size;

	fail_in_mid_stream(&pair);
	size = record_resumption(&pair.dialler, bytes, sizeof(bytes));
	for (size_t i = 0; i < 40; i++) {
		CHECK_EQ(write(pair.dialler.fd, bytes + i, 1), 1);
		net_await(pair.listener.fd, POLLIN);
		CHECK_EQ(pair.listener.link->ops->settle_rx(pair.listener.link, pair.listener.fd),
			 -EAGAIN);
	}
	CHECK_EQ(write(pair.dialler.fd, bytes + 40, size - 40), size - 40);
	CHECK_EQ(settle_rx(&pair.listener), size);
	side_receive_to(&pair.listener, 6000);
}

TEST_IN_C(RcFailure, StreamThatIsCutShortNeverEndsCleanly)
{
	static const size_t cuts[] = { 0, 10, sizeof(struct wire_resume), 4000 };
	struct pair pair;
	uint8_t bytes[8192];

	for (size_t i = 0; i < ARRAY_SIZE(cuts); i++) {
		fail_in_mid_stream(&pair);
		record_resumption(&pair.dialler, bytes, sizeof(bytes));
		CHECK_EQ(write(pair.dialler.fd, bytes, cuts[i]), cuts[i]);
		MUST(shutdown(pair.dialler.fd, SHUT_WR));
		CHECK_EQ(settle_rx(&pair.listener), -ECONNRESET);
		CHECK_EQ(settle_rx(&pair.listener), -ECONNRESET);
		CHECK(side_drain(&pair.listener) >= 2000);
	}
}

TEST_IN_C(RcFailure, HeaderWithAFalseRangeIsRefused)
{
	static const uint64_t ranges[][2] = { { 3001, 4000 }, { 0, 2999 }, { 1000, UINT64_MAX } };
	struct pair pair;

	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++) {
		struct wire_resume header;

		fail_in_mid_stream(&pair);
		record_resumption(&pair.dialler, (uint8_t *)&header, sizeof(header));
		header.start = ranges[i][0];
		header.end = ranges[i][1];
		CHECK_EQ(write(pair.dialler.fd, &header, sizeof(header)), sizeof(header));
		CHECK_EQ(settle_rx(&pair.listener), -ECONNRESET);
		CHECK_EQ(side_drain(&pair.listener), 2000);
	}
}

TEST_IN_C(RcFailure, NoHeaderFollowsTheReadersSeal)
{
	struct pair pair;

	pair_link(&pair);
	pair_check_works(&pair);
	CHECK_EQ(side_send(&pair.dialler, 2000), 0);
	pair.listener.link->ops->seal_rx(pair.listener.link);
	fail_qp(&pair.dialler);
	await_ends(&pair);
	CHECK(!pair.dialler.link->tx_unsettled && !pair.listener.link->rx_unsettled);
	CHECK_EQ(side_drain(&pair.listener), 2000);
}

TEST_IN_C(RcFailure, RingThatNeverOpenedLeavesNothingInDoubt)
{
	struct pair pair;

	pair_link(&pair);
	pair.listener.link->ops->welcome(pair.listener.link);
	AWAIT(side_tx_word(&pair.dialler) & RING_WELCOME);
	fail_qp(&pair.listener);
	CHECK(!pair.dialler.link->ops->open(pair.dialler.link, 0));
	await_ends(&pair);
	CHECK(!pair.dialler.link->tx_unsettled && !pair.listener.link->rx_unsettled);
}

static void check_retry_posts_nothing(struct rc *rc)
{
	lock_take(&rc->lock);
	CHECK(rc->released);
	rc_retry_soon(rc);
	CHECK(!list_is_linked(&rc->job.node));
	lock_drop(&rc->lock);
}

/* A send that outlasts its link may still ask for a retry, whose job would outlast the close. */
TEST_IN_C(RcFailure, ReleasedLinkGetsNoRetry)
{
	struct pair pair;

	pair_link(&pair);
	side_close(&pair.listener);
	/* Only the worker looks, so it has released the link by its next job. */
	AWAIT(pair.dialler.link->ended);
	side_call_in_worker(&pair.dialler, check_retry_posts_nothing);
}

/* Overruns a send queue's CQ from outside the transport, which never would. */
TEST_IN_C(RcFailure, CompletionQueueErrorEndsTheLinksAndNewOnesWork)
{
	struct ibv_send_wr *bad,
		request = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
	struct pair pair;
	struct rc *rc;

	if (getenv("SHUNT_TEST_DEVICE"))
		case_skip("a NIC refuses the requests that would overrun its completion queue");
	pair_link(&pair);
	pair_check_works(&pair);
	rc = side_rc(&pair.dialler);
	lock_take(&rc->lock);
	request.wr.rdma.remote_addr = rc->queues.peer.address;
	request.wr.rdma.rkey = rc->queues.peer.key;
	for (uint32_t i = 0; i < 4 * rc->queues.send_depth; i++)
		if (ibv_post_send(rc->queues.qp.handle, &request, &bad) || i % 16 == 0)
			usleep(10000);
	rc->connected = false;
	lock_drop(&rc->lock);
	await_ends(&pair);
	pair_link(&pair);
	pair_check_works(&pair);
}

/* What a link asks of its device, as seen at the verbs calls. */
#include <signal.h>

#include "transport/rdma/pair.h"
#include "transport/rdma/rc/post.h"

#define LONGEST_TRANSFER (256 * 1024)

/* The calls for one end of one link. Its lock guards them. */
static struct {
	struct ibv_context_ops real;
	struct rc *rc;
	/* Numbers of work requests, as in struct rc_sending. */
	uint32_t last_unheard_write, last_ring_write;
	uint32_t notes, ring_writes, longest_read, reposts, reposted;
	_Atomic uint32_t fruitful_polls;
	_Atomic bool withholds_completions, withholds_arrivals, raises_sigpipe;
} seen;

static bool is_note(const struct ibv_send_wr *request)
{
	return request->wr.rdma.remote_addr ==
	       seen.rc->queues.peer.address + 2 * (uint64_t)seen.rc->link.rx.size;
}

/* The peer may believe a note as soon as it is in memory, where a write can overtake a write. */
static void check_note(const struct ibv_send_wr *request)
{
	const struct wire_note *note = (const void *)(uintptr_t)request->sg_list->addr;
	const struct rc_sending *sending = &seen.rc->sending;

	seen.notes++;
	CHECK(!(request->send_flags & IBV_SEND_FENCE));
	CHECK(seen.last_unheard_write <= sending->proven);
	CHECK(note->writer_phase != WIRE_CLOSING || seen.last_ring_write <= sending->proven);
}

static void note_request(const struct ibv_send_wr *request)
{
	const uint32_t number = seen.rc->sending.posted;

	CHECK(!request->next);
	if (request->opcode == IBV_WR_RDMA_READ) {
		seen.longest_read = (uint32_t)max_u64(seen.longest_read, request->sg_list->length);
	} else if (request->opcode != IBV_WR_SEND && is_note(request)) {
		check_note(request);
		seen.last_unheard_write = number;
	} else if (request == &seen.rc->sending.request) {
		seen.ring_writes++;
		seen.last_ring_write = number;
		if (request->opcode == IBV_WR_RDMA_WRITE && !seen.rc->queues.iwarp)
			seen.last_unheard_write = number;
	}
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
	if (qp == seen.rc->queues.qp.handle)
		note_request(request);
	if (seen.raises_sigpipe)
		raise(SIGPIPE);
	return seen.real.post_send(qp, request, refused);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
	if (qp == seen.rc->queues.qp.handle) {
		seen.reposts++;
		for (const struct ibv_recv_wr *one = request; one; one = one->next)
			seen.reposted++;
	}
	return seen.real.post_recv(qp, request, refused);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
	bool is_fruitful = false;
	int count;

	if (cq == seen.rc->queues.send_cq
		    ? seen.withholds_completions
		    : seen.withholds_arrivals && cq == shared_cq_handle(seen.rc->queues.receive_cq))
		return 0;
	count = seen.real.poll_cq(cq, room, entries);
	/* The other end's credits come by the same queue. */
	for (int i = 0; i < count; i++)
		is_fruitful |= entries[i].wr_id == (uintptr_t)&seen.rc->cq_client;
	seen.fruitful_polls += is_fruitful;
	return count;
}

/* Both rings are open, and have carried 1000 bytes. */
static void watch(struct pair *pair, const struct side *side)
{
	struct ibv_context_ops *ops;

	settings_load_once();
	config.rdma.send_depth = config.rdma.receive_depth = 64;
	pair_link(pair);
	pair_check_works(pair);
	seen.rc = side_rc(side);
	ops = &seen.rc->queues.qp.handle->context->ops;
	seen.real = *ops;
	atomic_thread_fence(memory_order_seq_cst);
	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->poll_cq = poll_cq;
}

static void send_many(const struct side *side, int count)
{
	for (int i = 0; i < count; i++)
		CHECK_EQ(side_send(side, 10), 0);
}

TEST_IN_C(RcRequests, NoteNeverOvertakesWhatItTellsOf)
{
	struct pair pair = { 0 };
	const struct side *a = &pair.dialler, *b = &pair.listener;

	watch(&pair, a);
	for (int i = 0; i < 200; i++) {
		side_lose_credits(a);
		send_many(a, 1);
		lock_take(&seen.rc->lock);
		AWAIT((rc_advance(seen.rc), seen.rc->tx.told == seen.rc->tx.committed));
		lock_drop(&seen.rc->lock);
	}
	side_receive_to(b, 3000);
	CHECK(seen.notes > 100);
	send_many(a, 3);
	a->link->ops->seal_tx(a->link);
	side_receive_to(b, 3030);
	side_check_healthy(a);
}

/* Soft-iWARP writes to its TCP socket in the posting thread, without MSG_NOSIGNAL. */
TEST_IN_C(RcRequests, DriversSigpipeDoesNotReachTheProgram)
{
	struct pair pair = { 0 };

	signal(SIGPIPE, SIG_DFL);
	watch(&pair, &pair.dialler);
	seen.raises_sigpipe = true;
	pair.dialler.link->ops->seal_tx(pair.dialler.link);
	CHECK(seen.notes);
	side_check_healthy(&pair.dialler);
}

/* As shunt_warm() makes. */
TEST_IN_C(RcRequests, EmptyCommitPostsNothing)
{
	struct pair pair = { 0 };

	watch(&pair, &pair.dialler);
	CHECK_EQ(side_send(&pair.dialler, 0), 0);
	CHECK_EQ(seen.ring_writes, 0);
	send_many(&pair.dialler, 1);
	CHECK_EQ(seen.ring_writes, 1);
}

TEST_IN_C(RcRequests, SendsAreMergedWhileTheDeviceIsBehind)
{
	struct pair pair = { 0 };

	watch(&pair, &pair.dialler);
	seen.withholds_completions = true;
	send_many(&pair.dialler, 5000);
	seen.withholds_completions = false;
	AWAIT((side_tx_word(&pair.dialler), side_drain(&pair.listener),
	       pair.listener.link->rx.control->head == 51000));
	CHECK(seen.ring_writes <= config.rdma.send_depth);
}

TEST_IN_C(RcRequests, ReceivesAreRepostedInBatchesAndNotBeforeAReply)
{
	struct pair pair = { 0 };
	const struct side *a = &pair.dialler, *b = &pair.listener;

	watch(&pair, b);
	for (uint64_t i = 1; i <= 160; i++) {
		const uint32_t reposts = seen.reposts;

		send_many(a, 1);
		side_receive_to(b, 1000 + i * 10);
		CHECK_EQ(seen.reposts, reposts);
		send_many(b, 1);
		side_receive_to(a, 1000 + i * 10);
	}
	CHECK_EQ(seen.reposts, 10);
	CHECK_EQ(seen.reposted, 160);
}

TEST_IN_C(RcRequests, CompletionsArePolledInBatches)
{
	struct pair pair = { 0 };
	struct rc *writer;
	uint64_t ticket, heard;

	watch(&pair, &pair.listener);
	writer = side_rc(&pair.dialler);
	seen.withholds_arrivals = true;
	heard = seen.rc->rx.imms_heard;
	send_many(&pair.dialler, 47);
	lock_take(&writer->lock);
	ticket = rc_announce(writer, NOTE_NONE);
	AWAIT((rc_advance(writer), rc_is_proven(writer, ticket)));
	lock_drop(&writer->lock);
	seen.fruitful_polls = 0;
	seen.withholds_arrivals = false;
	side_receive_to(&pair.listener, 1470);
	/* On iWARP the later sends are merged. */
	heard = seen.rc->rx.imms_heard - heard;
	CHECK(heard >= (seen.rc->queues.iwarp ? 2 : 47));
	CHECK_EQ(seen.fruitful_polls, (heard + 15) / 16);
}

/* A port limits the size of a message, and rdma.timeout the time that one may take. */
TEST_IN_C(RcRequests, LongPullIsCutIntoPieces)
{
	const uint32_t size = 2 * LONGEST_TRANSFER + 100;
	struct pair pair = { 0 };
	const struct side *a = &pair.dialler, *b = &pair.listener;
	struct rc *writer;

	settings_load_once();
	config.policy.ring_size = 4 * LONGEST_TRANSFER;
	watch(&pair, b);
	writer = side_rc(a);
	/* The writer is stopped before it has posted, and hears no immediate: they share a queue.
	 */
	lock_take(&writer->lock);
	pattern_fill(a->link->tx.data + 1000, size, a->seed, 1000);
	writer->tx.committed = writer->tx.intent = 1000 + size;
	rc_expose(&writer->queues.scratch->control.probe_area.intent,
		  wire_scramble(writer->tx.intent));
	side_rc(b)->sending.rung = side_rc(b)->sending.granted + side_rc(b)->peer.quiet_receives;
	b->link->ops->seal_rx(b->link);
	lock_drop(&writer->lock);
	CHECK_EQ(side_drain(b), size);
	CHECK_EQ(seen.longest_read, LONGEST_TRANSFER);
	side_check_healthy(b);
}

/* The writer's thread is gone for good, and the reader's has a queue of its own, which it ignores.
 */
static void send_past_credits(struct pair *pair, int count)
{
	settings_load_once();
	config.rdma.receive_depth = 8;
	/* With 256, a queue lands at the one offset that Soft-iWARP's provider refuses. */
	config.rdma.send_depth = 64;
	pair_connect(pair);
	side_offer(&pair->listener);
	own_home <<= 1;
	side_offer(&pair->dialler);
	CHECK_EQ(side_collect(&pair->dialler), REASON_NONE);
	CHECK_EQ(side_collect(&pair->listener), REASON_NONE);
	ring_open(&pair->dialler, &pair->listener);
	send_many(&pair->dialler, count);
}

/* So that they outlast their writer. */
TEST_IN_C(RcCredits, BytesWithoutOneReachTheReadersMemoryByThemselves)
{
	struct pair pair;
	const volatile struct wire_note *note;

	send_past_credits(&pair, 100);
	note = &side_rc(&pair.listener)->queues.scratch->control.note;
	AWAIT(note->quiet_tail + side_rc(&pair.listener)->rx.rung_bytes >= 900);
	side_receive_to(&pair.listener, 1000);
}

TEST_IN_C(RcCredits, ComeBackToAWriterThatIsAway)
{
	struct pair pair;
	struct rc *writer;

	send_past_credits(&pair, 100);
	writer = side_rc(&pair.dialler);
	side_receive_to(&pair.listener, 1000);
	AWAIT(rc_credits(writer) && !rc_has_backlog(writer));
}

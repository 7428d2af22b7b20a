#include <arpa/inet.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stats/stats.h"
#include "transport/rdma/transport.h"
#include "transport/ud/mailbox.h"

TEST_IN_C(UdGroup, EachMemberGetsOneCopyUntilItLeaves)
{
	const size_t sizes[] = { 0, 976, 977, 1316, 1488, 1489, UD_MAX_IPV4_DATAGRAM };
	const struct flow flow = request_to(endpoint_group(0), SOURCE_PORT).flow;
	const struct membership membership = membership_of(flow.remote);
	struct mailbox *first = mailbox_join(flow.remote), *second = mailbox_join(flow.remote);
	struct tx_channel *tx = tx_channel_open(flow.remote);

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		const struct letter *letter;

		tx_channel_send(tx, i, sizes[i], DATAGRAM_MIRRORED);
		mailbox_expect(first, i, sizes[i]);
		letter = mailbox_expect(second, i, sizes[i]);
		CHECK_EQ(letter->flags, DATAGRAM_MIRRORED);
		CHECK_EQ(endpoint_compare(&letter->arrival.flow.remote, &flow.local), 0);
		CHECK_EQ(endpoint_compare(&letter->arrival.flow.local, &flow.remote), 0);
		CHECK_EQ(letter->arrival.interface, interface_here());
	}
	first->rx->ops->leave(first->rx, &membership);
	tx_channel_send(tx, 10, 100, 0);
	mailbox_expect(second, 10, 100);
	second->rx->ops->close(second->rx);
	tx_channel_send(tx, 11, 100, 0);
	tx->ops->bypass(tx);
	CHECK_EQ(first->count, ARRAY_SIZE(sizes));

	/* What it missed while it was away is no loss. */
	CHECK_EQ(first->rx->ops->join(first->rx, &membership), REASON_NONE);
	tx_channel_send(tx, 12, 100, 0);
	mailbox_expect(first, 12, 100);
	CHECK_EQ(first->lost + second->lost + stats_rejected(), 0);
}

TEST_IN_C(UdGroup, AnEthernetDatagramIsOnePacketWhereTheMtuAllows)
{
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));
	struct tx_channel *tx = tx_channel_open(endpoint_group(0));
	const struct ud_port *ud_port = own_port();

	for (size_t size = 1316; size <= 1472; size += 1472 - 1316) {
		const uint64_t before = ud_port->posted;

		tx_channel_send(tx, size, size, 0);
		mailbox_expect(mailbox, size, size);
		CHECK_EQ(ud_port->posted - before, ud_port->mtu > 1024 ? 1 : 2);
	}
}

TEST_IN_C(UdGroup, GroupsPortsAndSendersStayApart)
{
	struct endpoint other_port = endpoint_group(0);
	const struct membership second = membership_of(endpoint_group(1));
	struct mailbox *both = mailbox_join(endpoint_group(0)), *aside;
	struct tx_channel *tx_channels[4];

	other_port.port = htons(5000);
	aside = mailbox_join(other_port);
	CHECK_EQ(both->rx->ops->join(both->rx, &second), REASON_NONE);
	tx_channels[0] = tx_channel_open(endpoint_group(2));
	tx_channels[1] = tx_channel_open(other_port);
	tx_channels[2] = tx_channel_open(endpoint_group(1));
	tx_channels[3] = tx_channel_open(endpoint_group(0));
	for (size_t i = 0; i < ARRAY_SIZE(tx_channels); i++)
		tx_channel_send(tx_channels[i], i, 3000, 0);
	mailbox_expect(aside, 1, 3000);
	CHECK_EQ(
		endpoint_compare(&mailbox_expect(both, 2, 3000)->arrival.flow.local, &second.group),
		0);
	mailbox_expect(both, 3, 3000);
	CHECK_EQ(aside->count, 1);
}

static int refuse_join(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *request,
		       void *context)
{
	(void)id, (void)request, (void)context;
	CASE_FAIL("joined through the connection manager");
}

/* Linux before 5.15 counts the end of a send-only join against the sockets that are members. */
TEST_IN_C(UdGroup, ASenderOnEthernetJoinsNothing)
{
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));

	cm.join_multicast_ex = refuse_join;
	tx_channel_send(tx_channel_open(endpoint_group(0)), 0, 10, 0);
	mailbox_expect(mailbox, 0, 10);
}

TEST_IN_C(UdGroup, TheFirstJoinWaitsForTheDeviceToOpen)
{
	const struct membership membership = membership_of(endpoint_group(0));
	struct mailbox *mailbox = mailbox_new();
	const struct rx_channel_request request = { .sink = &mailbox->sink,
						    .local = membership.group };

	CHECK_EQ(rdma_transport.listen(&request, &mailbox->rx), REASON_OFFERED);
	CHECK_EQ(mailbox->rx->ops->join(mailbox->rx, &membership), REASON_NONE);
	tx_channel_send(tx_channel_open(membership.group), 0, 10, 0);
	mailbox_expect(mailbox, 0, 10);
}

TEST_IN_C(UdGroup, NoLoopSparesTheSendersHost)
{
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));
	struct tx_channel *tx = tx_channel_open(endpoint_group(0));

	tx_channel_send(tx, 0, 10, 0);
	tx_channel_send(tx, 1, 2000, DATAGRAM_NO_LOOP);
	tx_channel_send(tx, 2, 10, 0);
	mailbox_expect(mailbox, 0, 10);
	mailbox_expect(mailbox, 2, 10);
	CHECK_EQ(mailbox->lost, 0);
}

TEST_IN_C(UdGroup, AMemberHearsThatItsQueuePairFailed)
{
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));

	lock_take(&own_share()->receive_lock);
	ud_port_fail(own_port(), "a test", 0);
	lock_drop(&own_share()->receive_lock);
	AWAIT(mailbox->rx->ops->state(mailbox->rx) == REASON_LINK_FAILED);
	mailbox->rx->ops->close(mailbox->rx);
	mailbox = mailbox_join(endpoint_group(0));
	tx_channel_send(tx_channel_open(endpoint_group(0)), 0, 10, 0);
	mailbox_expect(mailbox, 0, 10);
}

TEST_IN_C(UdGroup, WhatTheFabricCannotCarryIsRefused)
{
	struct mailbox *mailbox = mailbox_join(endpoint_group(0));
	struct membership membership = membership_of(endpoint_group(1));

	membership.local.address[15] = 99;
	CHECK_EQ(mailbox->rx->ops->join(mailbox->rx, &membership), REASON_NO_DEVICE);
	membership.local = endpoint_here(NET_IPV6);
	CHECK_EQ(inet_pton(AF_INET6, "ff15::1", membership.group.address), 1);
	CHECK_EQ(mailbox->rx->ops->join(mailbox->rx, &membership), REASON_JOIN_FAILED);
	CHECK_EQ(tx_channel_settle(tx_channel_start(request_to(membership.group, SOURCE_PORT))),
		 REASON_JOIN_FAILED);
	CHECK_EQ(mailbox->rx->ops->state(mailbox->rx), REASON_NONE);
}

static void pause_process(void)
{
	const pid_t parent = getpid(), child = (pid_t)KERNEL_CALL(SYS_clone, SIGCHLD);

	if (!child) {
		kill(parent, SIGSTOP);
		usleep(1200000);
		kill(parent, SIGCONT);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
}

static __typeof__(rdma_join_multicast_ex) *real_join;
static __typeof__(ibv_poll_cq) *real_poll;

static int join_slowly(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *request,
		       void *context)
{
	pause_process();
	return real_join(id, request, context);
}

/* Once, between a datagram's first fragment and the rest. */
static int poll_slowly(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
	static int fragments;
	int count;

	if (cq != own_port()->receive_cq)
		return real_poll(cq, room, entries);
	if (fragments == 1) {
		fragments++;
		pause_process();
	}
	count = real_poll(cq, fragments ? room : 1, entries);
	fragments += count;
	return count;
}

TEST_IN_C(UdGroup, AProcessThatDoesNotRunLosesNeitherItsJoinNorItsFragments)
{
	struct mailbox *mailbox;
	struct tx_channel *tx;
	struct ibv_context_ops *ops;

	mailbox_join(endpoint_group(1));
	tx = tx_channel_open(endpoint_group(0));
	config.rdma.timeout = SECOND;
	real_join = cm.join_multicast_ex;
	cm.join_multicast_ex = join_slowly;
	/* Only on InfiniBand does a member ask the fabric. */
	own_port()->ethernet = false;
	mailbox = mailbox_join(endpoint_group(0));
	own_port()->ethernet = true;

	lock_take(&own_share()->receive_lock);
	ops = &own_port()->qp.handle->context->ops;
	real_poll = ops->poll_cq;
	ops->poll_cq = poll_slowly;
	lock_drop(&own_share()->receive_lock);
	tx_channel_send(tx, 0, 3000, 0);
	mailbox_expect(mailbox, 0, 3000);
}

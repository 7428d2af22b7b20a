/* Lookups, leases and datagrams between two honest ends. */
#include <arpa/inet.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/at_fork.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "stats/stats.h"
#include "transport/rdma/device/pinned.h"
#include "transport/rdma/transport.h"
#include "transport/ud/mailbox.h"

static void check_sizes(enum net_family family, struct endpoint local, size_t largest)
{
	/* The pairs lie either side of one packet and of two, at an MTU of 1024 and of 4096. */
	const size_t sizes[] = { 0,    1,    104,  105,	 1000, 1001, 1316, 1472,   1473,
				 2000, 2001, 4072, 4073, 4097, 8144, 8145, largest };
	const struct flow flow = request_to(endpoint_here(family), SOURCE_PORT).flow;
	struct mailbox *mailbox = mailbox_listen(local);
	struct tx_channel *tx = tx_channel_open(flow.remote);

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		const uint32_t flags = i % 2 ? DATAGRAM_AFTER_KERNEL : 0;
		const struct letter *letter;

		tx_channel_send(tx, i, sizes[i], flags);
		letter = mailbox_expect(mailbox, i, sizes[i]);
		CHECK_EQ(letter->flags, flags);
		CHECK_EQ(endpoint_compare(&letter->arrival.flow.remote, &flow.local), 0);
		CHECK_EQ(endpoint_compare(&letter->arrival.flow.local, &flow.remote), 0);
		CHECK_EQ(letter->arrival.interface, interface_here());
	}
	tx->ops->close(tx);
	mailbox->rx->ops->close(mailbox->rx);
	CHECK_EQ(mailbox->lost, 0);
	CHECK_EQ(stats_rejected(), 0);
}

TEST_IN_C(Ud, EverySizeArrivesWholeFromItsSource)
{
	check_sizes(NET_IPV4, endpoint_here(NET_IPV4), UD_MAX_IPV4_DATAGRAM);
	check_sizes(NET_IPV6, endpoint_here(NET_IPV6), DATAGRAM_MAX_SIZE);
}

TEST_IN_C(Ud, WildcardsTakeTheirFamilies)
{
	check_sizes(NET_IPV4, endpoint_any(NET_IPV4), 10);
	check_sizes(NET_IPV4, endpoint_any(NET_IPV6), 10);
	check_sizes(NET_IPV6, endpoint_any(NET_IPV6), 10);
}

TEST_IN_C(Ud, ABatchLongerThanTheSendQueueKeepsItsOrder)
{
	static uint8_t bytes[DATAGRAM_MAX_BATCH][9000];
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct tx_channel *tx = tx_channel_open(endpoint_here(NET_IPV4));
	struct datagram batch[DATAGRAM_MAX_BATCH];
	struct iovec parts[DATAGRAM_MAX_BATCH];

	for (size_t i = 0; i < DATAGRAM_MAX_BATCH; i++) {
		pattern_fill(bytes[i], sizeof(bytes[i]), MAILBOX_SEED + i, 0);
		parts[i] = (struct iovec){ bytes[i], sizeof(bytes[i]) - i };
		batch[i] = (struct datagram){ .parts = &parts[i], .size = parts[i].iov_len };
	}
	for (size_t done = 0; done < DATAGRAM_MAX_BATCH;) {
		CHECK_EQ(tx_channel_settle(tx), REASON_NONE);
		done += tx->ops->send(tx, batch + done, DATAGRAM_MAX_BATCH - done);
	}
	for (size_t i = 0; i < DATAGRAM_MAX_BATCH; i++)
		mailbox_expect(mailbox, i, parts[i].iov_len);
}

TEST_IN_C(Ud, OnlyAReaderThatKeepsUpGivesCredit)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct tx_channel *tx = tx_channel_open(endpoint_here(NET_IPV4));
	const struct ud_tx *inner = container_of(tx, struct ud_tx, tx);

	mailbox->lags = true;
	for (size_t i = 0; i < 20; i++) {
		tx_channel_send(tx, i, 100, 0);
		mailbox_expect(mailbox, i, 100);
	}
	CHECK_EQ(inner->credit, 0);
	ud_share_drain(own_share());
	mailbox->lags = false;
	tx_channel_send(tx, 20, 100, 0);
	AWAIT(inner->credit > 21);
}

TEST_IN_C(Ud, AnAbsentReaderGetsMoreThanTheDeviceHolds)
{
	struct mailbox *mailbox;
	struct tx_channel *tx;

	settings_load_once();
	config.rdma.datagram_depth = 64;
	mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	tx = tx_channel_open(endpoint_here(NET_IPV4));
	for (size_t i = 1; i <= 320; i++) {
		tx_channel_send(tx, i, 100, 0);
		AWAIT(i % 32 || mailbox->count == i);
	}
	CHECK_EQ(mailbox->lost, 0);
}

TEST_IN_C(Ud, WhatTheDeviceHasNoRoomForIsCounted)
{
	struct mailbox *mailbox;
	struct tx_channel *tx;
	size_t sent = 0;

	settings_load_once();
	config.rdma.datagram_depth = 16;
	mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	tx = tx_channel_open(endpoint_here(NET_IPV4));
	while (sent <= 16) {
		CHECK_EQ(tx_channel_settle(tx), REASON_NONE);
		/* As if the receiving process stood still. */
		lock_take(&own_share()->receive_lock);
		for (int i = 0; i < 40; i++)
			sent += tx_channel_try_send(tx, 0, 10, 0);
		tx->ops->bypass(tx);
		lock_drop(&own_share()->receive_lock);
	}
	AWAIT(mailbox->count + mailbox->lost >= sent);
	CHECK_EQ(mailbox->count + mailbox->lost, sent);
}

TEST_IN_C(Ud, SocketsOnOnePortGetTheFlowsThatTheyAdmit)
{
	const struct rx_channel_request request = { .local = endpoint_here(NET_IPV4),
						    .unicast = true };
	struct mailbox *mailboxes[4];
	struct tx_channel *tx_channels[4];

	for (uint16_t i = 0; i < 4; i++) {
		mailboxes[i] = mailbox_new();
		mailboxes[i]->only_port = SOURCE_PORT + i;
		CHECK_EQ(mailbox_try_listen(mailboxes[i], request), REASON_NONE);
		tx_channels[i] = tx_channel_start(request_to(request.local, SOURCE_PORT + i));
	}
	for (size_t i = 0; i < 4; i++)
		tx_channel_send(tx_channels[i], i, 5000, 0);
	for (size_t i = 0; i < 4; i++) {
		mailbox_expect(mailboxes[i], i, 5000);
		CHECK_EQ(mailboxes[i]->count, 1);
	}
	CHECK_EQ(tx_channel_settle(tx_channel_start(request_to(request.local, SOURCE_PORT + 9))),
		 REASON_PEER_SEALED);
}

TEST_IN_C(Ud, ALookupOutlastsAYoungFlowButNotAMissingReceiver)
{
	struct endpoint here = endpoint_here(NET_IPV4), nowhere = here;
	struct mailbox *mailbox = mailbox_listen(here);
	struct tx_channel *tx;

	nowhere.port = htons(9);
	mailbox->verdict = REASON_YOUNG;
	tx = tx_channel_start(request_to(here, SOURCE_PORT));
	AWAIT(mailbox->questions >= 2);
	CHECK(!tx_channel_try_send(tx, 0, 10, 0));
	mailbox->verdict = REASON_NONE;
	CHECK_EQ(tx_channel_settle(tx), REASON_NONE);
	CHECK_EQ(tx_channel_settle(tx_channel_start(request_to(nowhere, SOURCE_PORT))),
		 REASON_NO_ANSWER);
}

TEST_IN_C(Ud, AHostOutsideThePeersIsRefused)
{
	mailbox_listen(endpoint_here(NET_IPV4));
	config.rdma.peers.count = 0;
	CHECK_EQ(tx_channel_settle(
			 tx_channel_start(request_to(endpoint_here(NET_IPV4), SOURCE_PORT))),
		 REASON_PEER_SEALED);
}

TEST_IN_C(Ud, ClosingEndsTheLeaseAndFreesThePort)
{
	for (size_t round = 0; round < 3; round++) {
		struct mailbox *mailbox = mailbox_listen(endpoint_any(NET_IPV4));
		struct tx_channel *tx = tx_channel_open(endpoint_here(NET_IPV4));

		tx_channel_send(tx, round, 10, 0);
		mailbox_expect(mailbox, round, 10);
		mailbox->rx->ops->close(mailbox->rx);
		CHECK_EQ(tx_channel_await_end(tx), REASON_PEER_LEFT);
		CHECK(!tx_channel_try_send(tx, 0, 10, 0));
		tx->ops->close(tx);
	}
	CHECK_EQ(stats_rejected(), 0);
}

TEST_IN_C(Ud, TheSocketHearsOfEachTurnToTheKernel)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct tx_channel *tx = tx_channel_open(endpoint_here(NET_IPV4));

	tx_channel_send(tx, 0, 3000, 0);
	tx->ops->bypass(tx);
	AWAIT(mailbox->count_at_bypass == 1);
	tx_channel_send(tx, 1, 3000, DATAGRAM_AFTER_KERNEL);
	mailbox->verdict = REASON_SHARED;
	CHECK_EQ(tx_channel_await_end(tx), REASON_PEER_LEFT);
	AWAIT(mailbox->count_at_bypass == 2);
}

/* Few enough for the device to hold them all. */
#define FLOOD_LIMIT 200

struct flood {
	struct tx_channel *tx;
	_Atomic size_t sent;
};

static void *flood_until_the_end(void *argument)
{
	struct flood *flood = argument;

	while (tx_channel_settle(flood->tx) == REASON_NONE)
		if (flood->sent < FLOOD_LIMIT &&
		    tx_channel_try_send(flood->tx, flood->sent, 1316, 0))
			flood->sent++;
	return NULL;
}

TEST_IN_C(Ud, RevokingDeliversAllThatWasTaken)
{
	for (int round = 0; round < 4; round++) {
		struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
		struct flood flood = { tx_channel_open(endpoint_here(NET_IPV4)), 0 };
		pthread_t thread;

		CHECK_EQ(pthread_create(&thread, NULL, flood_until_the_end, &flood), 0);
		AWAIT(flood.sent >= 5);
		mailbox->rx->ops->revoke(mailbox->rx);
		mailbox->rx->ops->close(mailbox->rx);
		pthread_join(thread, NULL);
		CHECK_EQ(mailbox->count, flood.sent);
		flood.tx->ops->close(flood.tx);
	}
}

static pid_t start_receiver(struct stage *stage)
{
	const pid_t child = MUST(fork());

	if (child)
		return child;
	ownfd_close_all();
	at_fork_run();
	mailbox_listen(endpoint_here(NET_IPV4));
	stage_reach(stage, 1);
	for (;;)
		pause();
}

TEST_IN_C(Ud, TheLeaseLapsesWhileTheReceiverIsStoppedOrDead)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV6));
	struct tx_channel *own = tx_channel_open(endpoint_here(NET_IPV6)), *tx;
	struct stage *stage = stage_new();
	const pid_t child = start_receiver(stage);

	stage_await(stage, 1);
	tx = tx_channel_open(endpoint_here(NET_IPV4));
	child_stop(child);
	/* The receiver's last grant is older than this, however slow the machine. */
	usleep(250 * 1000);
	CHECK(!tx_channel_try_send(tx, 0, 10, 0));
	CHECK_EQ(tx->ops->state(tx), REASON_OFFERED);
	MUST(kill(child, SIGCONT));
	tx_channel_send(tx, 0, 10, 0);
	/* The fork has taken nothing from the parent. */
	tx_channel_send(own, 1, 3000, 0);
	mailbox_expect(mailbox, 1, 3000);

	MUST(kill(child, SIGKILL));
	CHECK_EQ(child_wait(child), -SIGKILL);
	usleep(250 * 1000);
	CHECK(!tx_channel_try_send(tx, 0, 10, 0));
	config.rdma.timeout = 300 * MILLISECOND;
	CHECK_EQ(tx_channel_await_end(tx), REASON_NO_ANSWER);
}

TEST_IN_C(Ud, AFailedQueuePairEndsItsTxChannelsAndIsReplaced)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct tx_channel *tx = tx_channel_open(endpoint_here(NET_IPV4));
	struct ibv_qp_attr broken = { .qp_state = IBV_QPS_ERR };

	lock_take(&own_share()->receive_lock);
	CHECK_EQ(verbs.modify_qp(own_port()->qp.handle, &broken, IBV_QP_STATE), 0);
	lock_drop(&own_share()->receive_lock);
	CHECK_EQ(tx_channel_await_end(tx), REASON_LINK_FAILED);
	CHECK(!tx_channel_try_send(tx, 0, 10, 0));
	tx_channel_send(tx_channel_open(endpoint_here(NET_IPV4)), 1, 10, 0);
	mailbox_expect(mailbox, 1, 10);
}

static void use_and_close(void)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_any(NET_IPV4));
	struct mailbox *member = mailbox_join(endpoint_group(0));
	struct tx_channel *tx = tx_channel_open(endpoint_here(NET_IPV4));

	tx_channel_send(tx, 0, 20000, 0);
	mailbox_expect(mailbox, 0, 20000);
	tx->ops->close(tx);
	mailbox->rx->ops->close(mailbox->rx);
	member->rx->ops->close(member->rx);
	rdma_transport.suspend();
}

TEST_IN_C(Ud, SuspendingGivesEverythingBackAndAnotherUserCanGoOn)
{
	size_t descriptors;

	use_and_close();
	descriptors = folder_size("/proc/self/fd");
	CHECK_EQ(process_status("VmPin"), 0);
	CHECK_EQ(process_status("Threads"), 1);
	process_limit(RLIMIT_MEMLOCK, 2 << 20);
	MUST(setuid(NOBODY));
	rdma_transport.resume();
	use_and_close();
	CHECK_EQ(process_status("VmPin"), 0);
	CHECK_EQ(folder_size("/proc/self/fd"), descriptors);
}

static void *listen_and_be_heard(void *port_offset)
{
	struct endpoint here = endpoint_here(NET_IPV4);
	struct mailbox *mailbox;

	here.port = htons((uint16_t)(ntohs(here.port) + *(const int *)port_offset));
	mailbox = mailbox_listen(here);
	tx_channel_send(tx_channel_open(here), 0, 10, 0);
	mailbox_expect(mailbox, 0, 10);
	return NULL;
}

TEST_IN_C(Ud, AThreadSharesAPortWhenOthersHaveLockedTheMemory)
{
	const size_t size = 5 << 20;
	pthread_t thread;
	long pinned;

	process_limit(RLIMIT_MEMLOCK, 8 << 20);
	MUST(setuid(65532));
	listen_and_be_heard(&(int){ 0 });
	CHECK(verbs.reg_mr(own_port()->qp.pd, sys_map(size, -1), size, 0));
	pinned = process_status("VmPin");
	CHECK_EQ(pthread_create(&thread, NULL, listen_and_be_heard, &(int){ 10000 }), 0);
	CHECK_EQ(pthread_join(thread, NULL), 0);
	CHECK_EQ(process_status("VmPin"), pinned);
}

TEST_IN_C(Ud, TheLimitOnLockedMemoryHoldsForRootOfAUserNamespace)
{
	process_limit(RLIMIT_MEMLOCK, 1 << 20);
	CHECK_EQ(pinned_limit(), SIZE_MAX);
	MUST(unshare(CLONE_NEWUSER));
	CHECK_EQ(pinned_limit(), 1 << 20);
}

TEST_IN_C(Ud, TooLittleLockedMemoryIsNamed)
{
	/* It would hold a port, but one so shallow that it drops what the kernel would deliver. */
	process_limit(RLIMIT_MEMLOCK, 600 << 10);
	MUST(setuid(65533));
	CHECK_EQ(tx_channel_settle(
			 tx_channel_start(request_to(endpoint_here(NET_IPV4), SOURCE_PORT))),
		 REASON_NO_LOCKED_MEMORY);
}

static __typeof__(ibv_post_recv) *real_post_recv;
static _Atomic unsigned int reposts;

static int count_reposts(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	unsigned int count = 0;

	for (const struct ibv_recv_wr *request = first; request; request = request->next)
		count++;
	CHECK_EQ(count, UD_PORT_RECEIVE_BATCH);
	reposts++;
	return real_post_recv(qp, first, refused);
}

TEST_IN_C(Ud, ReceivesAreRepostedInBatches)
{
	struct mailbox *mailbox = mailbox_listen(endpoint_here(NET_IPV4));
	struct tx_channel *tx = tx_channel_open(endpoint_here(NET_IPV4));
	struct ibv_context_ops *ops;

	lock_take(&own_share()->receive_lock);
	ops = &own_port()->qp.handle->context->ops;
	real_post_recv = ops->post_recv;
	ops->post_recv = count_reposts;
	lock_drop(&own_share()->receive_lock);
	for (uint64_t i = 0; i <= 4 * (uint64_t)UD_PORT_RECEIVE_BATCH; i++) {
		tx_channel_send(tx, i, 10, 0);
		mailbox_expect(mailbox, i, 10);
	}
	CHECK(reposts >= 4);
}

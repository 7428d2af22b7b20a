/* A group over RDMA whose datagrams the kernel carries too. */
#include <linux/sock_diag.h>
#include <stdio.h>
#include <stdlib.h>

#include "udp/rdma_group.h"

static int plain_member(const struct pair *feed)
{
	const struct net_address any = address_any(NET_IPV4, net_port(feed->receiver));
	const struct ip_mreq request = { group_of(MIRRORED, 1), own_address() };
	const int fd = (int)KERNEL_CALL(SYS_socket, AF_INET, SOCK_DGRAM, 0), on = 1;

	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), 0);
	CHECK_EQ(KERNEL_CALL(SYS_bind, fd, &any.any, any.size), 0);
	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, fd, SOL_IP, IP_ADD_MEMBERSHIP, &request,
			     sizeof(request)),
		 0);
	return fd;
}

TEST_IN_C(Multicast, WithAMirrorFastAndPlainMembersEachGetOneCopy)
{
	struct pair first = feed_of(MIRRORED), second = another_member(&first, MIRRORED);
	uint8_t bytes[SMALL];
	int plain;

	/* A new member starts with what the kernel has. */
	pair_exchange(&first, SMALL);
	pair_receive(&second, SMALL);
	check_silence(second.receiver);
	plain = plain_member(&first);
	/* One member keeps up, and the other reads it all afterwards. */
	for (int i = 0; i < 100; i++) {
		pair_exchange(&first, SMALL);
		CHECK_EQ(KERNEL_CALL(SYS_read, plain, bytes, SMALL), SMALL);
		pattern_check(bytes, SMALL, first.sent - 1, 0);
	}
	await_arrivals();
	for (int i = 0; i < 100; i++)
		pair_receive(&second, SMALL);
	CHECK_EQ(status_of(second.receiver).fast_bytes_received > 0, is_fast_run());
	check_silence(first.receiver);
	check_silence(second.receiver);
	CHECK(!kernel_has_input(plain));
}

TEST_IN_C(Multicast, AMirrorKeepsDatagramsThatTheSenderRepeats)
{
	struct pair feed = feed_of(MIRRORED);
	char beat[4];

	for (int i = 0; i < 20; i++)
		CHECK_EQ(sendto(feed.sender, "beat", 4, 0, &feed.to.any, feed.to.size), 4);
	CHECK_EQ(KERNEL_CALL(SYS_sendto, feed.sender, "beat", 4, 0, &feed.to.any, feed.to.size), 4);
	for (int i = 0; i < 21; i++)
		CHECK_EQ(recv(feed.receiver, beat, sizeof(beat), 0), 4);
	check_silence(feed.receiver);
}

static int counted_fd;
static _Atomic int member_calls;

static int count_member_call(const struct seccomp_data *call)
{
	const struct pollfd *polled = (const void *)(uintptr_t)call->args[0];

	member_calls += call->nr == SYS_ppoll ? call->args[1] == 1 && polled->fd == counted_fd
					      : (int)call->args[0] == counted_fd;
	return 0;
}

/* The first few of a new member may come either way. */
static struct pair settle(struct pair feed)
{
	uint64_t before;

	do {
		before = status_of(feed.receiver).fast_bytes_received;
		pair_send(&feed, SMALL);
		await_arrivals();
		pair_receive(&feed, SMALL);
	} while (is_fast_run() && status_of(feed.receiver).fast_bytes_received == before);
	check_silence(feed.receiver);
	return feed;
}

/* For longer than RDMA's copies are awaited of what the kernel alone has brought. */
static void keep_up(struct pair *feed)
{
	for (int i = 0; i < 100; i++) {
		usleep(i < 80 ? 10000 : 0);
		pair_exchange(feed, SMALL);
	}
}

TEST_IN_C(Multicast, WhatAWaitingReadTookIsNotRepeatedByTheMirror)
{
	struct pair feed = settle(feed_of(MIRRORED));

	keep_up(&feed);
	for (int i = 0; i < 5; i++) {
		pair_exchange(&feed, SMALL);
		pair_exchange(&feed, (size_t)i * 300);
		if (i % 2)
			CHECK_EQ(poll(&(struct pollfd){ feed.receiver, POLLIN, 0 }, 1, 100), 0);
		check_silence(feed.receiver);
	}
	pair_exchange(&feed, SMALL);
	pair_send_plainly(&feed, SMALL);
	pair_receive(&feed, SMALL);
}

TEST_IN_C(Multicast, WhatAWaitingReadTookIsNotRepeatedAfterAnExec)
{
	if (!test_number("MEMBER", 0)) {
		struct pair feed = settle(feed_of(MIRRORED));

		MUST(dup2(feed.receiver, 100));
		keep_up(&feed);
		await_arrivals();
		unsetenv("SHUNT_TEST_RESTARTED");
		case_restart_with("MEMBER=1", NULL);
	}
	check_silence(100);
}

static uint32_t kernel_memory(int fd, int entry)
{
	uint32_t memory[SK_MEMINFO_VARS];
	socklen_t size = sizeof(memory);

	CHECK_EQ(KERNEL_CALL(SYS_getsockopt, fd, SOL_SOCKET, SO_MEMINFO, memory, &size), 0);
	return memory[entry];
}

TEST_IN_C(Multicast, CopiesDoNotFillTheBufferOfAReaderThatNeverWaits)
{
	struct pair feed = settle(feed_of(MIRRORED));

	net_set_option(feed.receiver, SOL_SOCKET, SO_RCVBUF, 8192);
	keep_up(&feed);
	for (int i = 0; i < 1000; i++) {
		const uint32_t before = kernel_memory(feed.receiver, SK_MEMINFO_RMEM_ALLOC);

		pair_send(&feed, 1000);
		while (kernel_memory(feed.receiver, SK_MEMINFO_RMEM_ALLOC) == before)
			CHECK_EQ(kernel_memory(feed.receiver, SK_MEMINFO_DROPS), 0);
		pair_receive(&feed, 1000);
	}
}

static void expect_text(int fd, const char *text)
{
	char got[8] = "";

	MUST(recv(fd, got, sizeof(got) - 1, 0));
	if (strcmp(got, text) != 0)
		CASE_FAIL("got %s, not %s", got, text);
}

/* RDMA's copy of the repeat looks like a late copy of the first. */
TEST_IN_C(Multicast, ARepeatOfWhatTheKernelAloneBroughtKeepsItsPlace)
{
	struct pair feed = settle(feed_of(MIRRORED));

	for (int round = 0; round < 4; round++) {
		const char beat[] = { 'b', 'e', 'a', (char)('0' + round), 0 };

		KERNEL_CALL(SYS_sendto, feed.sender, beat, 4, 0, &feed.to.any, feed.to.size);
		expect_text(feed.receiver, beat);
		for (int i = 0; i <= round / 2; i++)
			CHECK_EQ(sendto(feed.sender, beat, 4, 0, &feed.to.any, feed.to.size), 4);
		pair_send(&feed, SMALL);
		if (round % 2)
			await_arrivals();
		for (int i = 0; i <= round / 2; i++)
			expect_text(feed.receiver, beat);
		pair_receive(&feed, SMALL);
		feed = settle(feed);
	}
}

static void count_calls_on(int fd)
{
	static const long calls[] = { SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_ppoll,
				      SYS_ioctl };
	struct call_filter filter;

	counted_fd = fd;
	call_filter_init(&filter, calls, 5, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
	call_supervise(&filter, count_member_call);
}

/* The read that finds nothing makes two to four calls of its own, whatever came before it. */
#define BURST 256

/* Each burst is read to its end. The kernel has brought the first datagrams alone, as it does. */
static void check_batches(struct pair feed)
{
	net_set_option(feed.receiver, SOL_SOCKET, SO_RCVBUF, 1024 * BURST);
	/* With half of it taken by copies that wait for the link, a send is the kernel's alone. */
	net_set_option(feed.sender, SOL_SOCKET, SO_SNDBUFFORCE, 4096 * BURST);
	for (int i = 0; i < 12; i++) {
		pair_send_plainly(&feed, SMALL);
		pair_receive(&feed, SMALL);
		usleep(5000);
	}
	count_calls_on(feed.receiver);
	/* The first burst pays for having found out where those were sent to. */
	for (int burst = 0; burst < 3; burst++) {
		for (int i = 0; i < BURST; i++)
			pair_send(&feed, SMALL);
		await_arrivals();
		member_calls = 0;
		for (int i = 0; i < BURST; i++)
			pair_receive(&feed, SMALL);
		CHECK(!burst || (member_calls == 0) == is_fast_run());
		check_is_empty(feed.receiver);
		CHECK(!burst || !is_fast_run() || member_calls <= BURST / 32);
		CHECK(!kernel_has_input(feed.receiver));
	}
}

TEST_IN_C(Multicast, AMirrorsCopiesAreReadInBatchesAndHoldUpNoDelivery)
{
	check_batches(settle(feed_of(MIRRORED)));
}

/* Connecting binds a socket to one of the host's addresses, unless it is bound to the group. */
static struct pair connected_mirrored_feed(void)
{
	const struct in_addr group = group_of(MIRRORED, 1);
	struct net_address address = address_any(NET_IPV4, 0);
	struct pair feed;
	int fd;

	load_rules();
	fd = net_socket(NET_IPV4, SOCK_DGRAM);
	((struct sockaddr_in *)&address.storage)->sin_addr = group;
	MUST(bind(fd, &address.any, address.size));
	feed = pair_for(group, fd);
	address = net_address_for(NET_IPV4, net_bind(feed.sender, NET_IPV4, 0));
	MUST(connect(fd, &address.any, address.size));
	set_membership(fd, IP_ADD_MEMBERSHIP, group);
	make_sender_fast(&feed);
	return settle(feed);
}

TEST_IN_C(Multicast, AConnectedMemberReadsCopiesInBatches)
{
	check_batches(connected_mirrored_feed());
}

TEST_IN_C(Multicast, AMemberWithAnErrorQueueReadsCopiesInBatches)
{
	const struct pair feed = settle(feed_of(MIRRORED));

	net_set_option(feed.receiver, SOL_IP, IP_RECVERR, 1);
	check_batches(feed);
}

TEST_IN_C(Multicast, ReadingTheCopiesTakesNoErrorFromTheProgram)
{
	struct pair feed = settle(feed_of(MIRRORED));
	const int fd = feed.receiver, closed = net_socket(NET_IPV4, SOCK_DGRAM);
	const struct net_address nobody = net_address_for(NET_IPV4, net_bind(closed, NET_IPV4, 0));

	close(closed);
	net_set_option(fd, SOL_IP, IP_RECVERR, 1);
	for (int way = 0; way < 4; way++) {
		for (int i = 0; i < 60; i++)
			pair_send(&feed, SMALL);
		await_arrivals();
		for (int i = 0; i < 60; i++)
			pair_receive(&feed, SMALL);
		CHECK_EQ(sendto(fd, "x", 1, 0, &nobody.any, nobody.size), 1);
		CHECK_EQ(net_await(fd, POLLIN), POLLERR);
		if (way == 0)
			CHECK_FAILS(recv(fd, NULL, 0, MSG_DONTWAIT), ECONNREFUSED);
		else if (way == 1)
			CHECK_EQ(net_option(fd, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
		else if (way == 2)
			CHECK_FAILS(sendto(fd, "x", 1, 0, &nobody.any, nobody.size), ECONNREFUSED);
		MUST(recv(fd, NULL, 0, MSG_ERRQUEUE));
		CHECK_EQ(net_option(fd, SOL_SOCKET, SO_ERROR), 0);
		check_silence(fd);
	}
}

TEST_IN_C(Multicast, EachPathOfAMirrorMakesUpForTheOthersLosses)
{
	struct pair feed = settle(feed_of(MIRRORED));
	uint32_t number, seen[120] = { 0 };

	for (number = 0; number < 120; number++) {
		uint32_t copy;

		/* The first few lose the kernel's copy, and some later ones never go over RDMA. */
		if (number >= 10 && number % 9 == 0)
			KERNEL_CALL(SYS_sendto, feed.sender, &number, 4, 0, &feed.to.any,
				    feed.to.size);
		else
			CHECK_EQ(sendto(feed.sender, &number, 4, 0, &feed.to.any, feed.to.size), 4);
		if (number < 10 && is_fast_run())
			CHECK_EQ(KERNEL_CALL(SYS_read, feed.receiver, &copy, 4), 4);
	}
	for (int i = 0; i < 120; i++) {
		CHECK_EQ(recv(feed.receiver, &number, sizeof(number), 0), 4);
		CHECK(number < 120 && !seen[number]++);
	}
	check_silence(feed.receiver);
}

/* From a child that has none of the sockets. Returns what the command printed. */
static const char *disable_when(struct stage *stage)
{
	char *output = shared_alloc(1024), command[4200];

	snprintf(command, sizeof(command), "LD_PRELOAD= %s disable %d 2>&1", test_file("../shunt"),
		 getpid());
	if (!MUST(fork())) {
		FILE *pipe;

		stage_await(stage, 1);
		pipe = popen(command, "r"); // NOLINT(cert-env33-c)
		CHECK(pipe && fread(output, 1, 1023, pipe) < 1023);
		CHECK_EQ(pclose(pipe) == 0, test_has_shunt());
		stage_reach(stage, 2);
		_exit(0);
	}
	return output;
}

TEST_IN_C(Multicast, DisablingMovesAMemberOrSaysWhyNot)
{
	struct stage *stage = stage_new();
	struct pair mirrored, direct;
	const char *output;
	char expected[64];

	load_rules();
	output = disable_when(stage);
	mirrored = pair_for(group_of(MIRRORED, 1), member_of(group_of(MIRRORED, 1), 0));
	direct = pair_for(group_of(DIRECT, 1), member_of(group_of(DIRECT, 1), 0));
	make_sender_fast(&mirrored);
	make_sender_fast(&direct);
	stage_reach(stage, 1);
	stage_await(stage, 2);
	snprintf(expected, sizeof(expected), "fd %d stays on RDMA", direct.receiver);
	CHECK_EQ(strstr(output, expected) != NULL, is_fast_run());
	CHECK_EQ(strchr(output, '\n') != strrchr(output, '\n'), false);
	pair_await_reason(&mirrored, mirrored.receiver, "disabled");
	pair_exchange_slow(&mirrored);
	check_silence(mirrored.receiver);
}

/* A UDP socket that other descriptors, processes or programs hold too. */
#include <aio.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#include "udp/pair.h"

TEST_IN_C(DatagramSharing, ACopyOfTheDescriptorCarriesOn)
{
	struct pair pair = pair_fast(NET_IPV4);
	const struct pair old = pair;

	pair_send(&pair, SMALL);
	pair.sender = MUST(dup(old.sender));
	pair.receiver = MUST(dup(old.receiver));
	pair_close(&old);
	pair_receive(&pair, SMALL);
	pair_exchange_fast(&pair, SMALL);
	pair_send_plainly(&pair, SMALL);
	pair_receive(&pair, SMALL);
}

static void *read_two_late(void *number)
{
	char bytes[SMALL + 2];
	const struct iovec part = { bytes, sizeof(bytes) };

	call_stop_at(SYS_readv);
	CHECK_EQ(readv(*(const int *)number, &part, 1), SMALL);
	CHECK_EQ(readv(*(const int *)number, &part, 1), SMALL + 1);
	return NULL;
}

TEST_IN_C(DatagramSharing, AReadThatSetOutBeforeADup2GetsWhatWasQueued)
{
	struct pair pair = pair_fast(NET_IPV4);
	int number = MUST(open("/dev/null", O_RDONLY));
	pthread_t reader;

	CHECK_EQ(pthread_create(&reader, NULL, read_two_late, &number), 0);
	call_await_stopped();
	pair_send(&pair, SMALL);
	await_arrivals();
	MUST(dup2(pair.receiver, number));
	pair_send(&pair, SMALL + 1);
	call_resume();
	CHECK_EQ(pthread_join(reader, NULL), 0);
}

TEST_IN_C(DatagramSharing, AForkKeepsItOnTheKernelUntilTheChildHasGone)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct stage *stage = stage_new();
	pid_t child;

	pair_send(&pair, SMALL);
	child = MUST(fork());
	if (!child) {
		stage_await(stage, 1);
		_exit(0);
	}
	pair_receive(&pair, SMALL);
	pair_exchange_slow(&pair);
	status_check_reason(pair.sender, "shared");
	status_check_reason(pair.receiver, "shared");
	stage_reach(stage, 1);
	CHECK_EQ(child_wait(child), 0);
	pair_make_fast(&pair);
}

TEST_IN_C(DatagramSharing, ParentAndChildReadWhatWasQueuedOnceBetweenThem)
{
	struct pair pair = pair_fast(NET_IPV4);
	pid_t child;

	for (int i = 0; i < 10; i++)
		pair_send(&pair, SMALL);
	CHECK_EQ(net_await(pair.receiver, POLLIN), POLLIN);
	child = MUST(fork());
	if (!child) {
		for (int i = 0; i < 4; i++)
			pair_receive(&pair, SMALL);
		pair_send(&pair, SMALL);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	pair.received += 4;
	for (int i = 0; i < 7; i++)
		pair_receive(&pair, SMALL);
	check_is_empty(pair.receiver);
}

TEST_IN_C(DatagramSharing, AChildThatOutlivesItsParentsCopyReadsTheQueueAndUpgrades)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct stage *stage = stage_new();
	pid_t child;

	pair_send(&pair, SMALL);
	child = MUST(fork());
	if (!child) {
		stage_await(stage, 1);
		pair_receive(&pair, SMALL);
		pair_make_fast(&pair);
		_exit(0);
	}
	pair_close(&pair);
	stage_reach(stage, 1);
	CHECK_EQ(child_wait(child), 0);
}

TEST_IN_C(DatagramSharing, APlainProgramThatInheritsItGetsTheNextDatagram)
{
	struct pair pair = pair_fast(NET_IPV4);
	pid_t child;

	MUST(fcntl(pair.receiver, F_SETFD, 0));
	child = peer_start(PEER_PLAIN, "await %d", pair.receiver);
	pair_send(&pair, SMALL);
	CHECK_EQ(child_wait(child), 0);
	pair.received++;
	pair_make_fast(&pair);
}

TEST_IN_C(DatagramSharing, AVforkChildThatExecsTakesItToTheKernel)
{
	struct pair pair = pair_fast(NET_IPV4);
	static struct peer_command command;
	pid_t child;

	MUST(fcntl(pair.receiver, F_SETFD, 0));
	peer_command_init(&command, PEER_PLAIN, "await %d", pair.receiver);
	/* NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.vfork): as Python starts programs. */
	child = vfork();
	if (!child) {
		execve(command.argv[0], command.argv, command.envp);
		_exit(1);
	}
	await_arrivals();
	pair_send(&pair, SMALL);
	CHECK_EQ(child_wait(child), 0);
	pair.received++;
	pair_make_fast(&pair);
}

TEST_IN_C(DatagramSharing, WhatAVforkChildSendsComesAfterItsParents)
{
	struct pair pair = pair_fast(NET_IPV4);
	char datagram[SMALL];

	for (int i = 0; i < 3; i++)
		pair_send(&pair, SMALL);
	pattern_fill(datagram, SMALL, pair.sent++, 0);
	/* NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.vfork): as shells start programs. */
	const pid_t child = vfork();

	if (!child)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Vfork) */
		_exit(sendto(pair.sender, datagram, SMALL, 0, &pair.to.any, pair.to.size) != SMALL);
	CHECK_EQ(child_wait(child), 0);
	pair_send(&pair, SMALL);
	await_arrivals();
	while (pair.received < pair.sent)
		pair_receive(&pair, SMALL);
	pair_make_fast(&pair);
}

TEST_IN_C(DatagramSharing, AVforkChildReadsWhatIsQueuedAndWritesToItsOwnFile)
{
	struct pair pair = pair_fast(NET_IPV4);
	const int full = MUST(open("/dev/full", O_WRONLY));
	static uint8_t bytes[SMALL];

	pair_send(&pair, SMALL);
	net_await(pair.receiver, POLLIN);
	/* NOLINTBEGIN(*.vfork,*.Vfork): as shells start programs. */
	const pid_t child = vfork();

	if (!child)
		_exit(dup2(full, pair.sender) < 0 || write(pair.sender, "x", 1) != -1 ||
		      errno != ENOSPC || read(pair.receiver, bytes, SMALL) != SMALL);
	/* NOLINTEND(*.vfork,*.Vfork) */
	CHECK_EQ(child_wait(child), 0);
	pattern_check(bytes, SMALL, pair.received++, 0);
	check_is_empty(pair.receiver);
}

TEST_IN_C(DatagramSharing, AProcessThatIsSentItGetsTheNextDatagram)
{
	struct pair pair;
	int channel[2];
	pid_t child;

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	child = MUST(fork());
	if (!child) {
		pair = (struct pair){ .receiver = net_receive_descriptor(channel[1]) };
		CHECK_EQ(read(channel[1], &pair.received, sizeof(uint64_t)), sizeof(uint64_t));
		for (int i = 0; i < 30; i++)
			pair_receive(&pair, SMALL);
		status_check_reason(pair.receiver, "shared");
		_exit(0);
	}
	pair = pair_fast(NET_IPV4);
	net_send_descriptor(channel[0], pair.receiver);
	CHECK_EQ(write(channel[0], &pair.received, sizeof(uint64_t)), sizeof(uint64_t));
	for (int i = 0; i < 30; i++)
		pair_send(&pair, SMALL);
	CHECK_EQ(child_wait(child), 0);
}

TEST_IN_C(DatagramSharing, StdioGetsTheNextDatagram)
{
	struct pair pair = pair_fast(NET_IPV4);
	FILE *stream = fdopen(pair.receiver, "r");
	char line[16];

	CHECK_EQ(sendto(pair.sender, "hello\n", 6, 0, &pair.to.any, pair.to.size), 6);
	CHECK(fgets(line, sizeof(line), stream) && !strcmp(line, "hello\n"));
	status_check_reason(pair.receiver, "stdio");
	fclose(stream);
}

TEST_IN_C(DatagramSharing, StdioGetsWhatWasQueued)
{
	struct pair pair = pair_fast(NET_IPV4);
	char line[16];
	FILE *stream;

	CHECK_EQ(sendto(pair.sender, "hello\n", 6, 0, &pair.to.any, pair.to.size), 6);
	stream = fdopen(pair.receiver, "r");
	CHECK(fgets(line, sizeof(line), stream) && !strcmp(line, "hello\n"));
	fclose(stream);
}

TEST_IN_C(DatagramSharing, AsynchronousReadsGetWhatWasQueuedAndWhatFollows)
{
	struct pair pair = pair_fast(NET_IPV4);
	uint8_t bytes[SMALL];

	for (int i = 0; i < 2; i++) {
		struct aiocb request = { .aio_fildes = pair.receiver,
					 .aio_buf = bytes,
					 .aio_nbytes = SMALL,
					 .aio_sigevent.sigev_notify = SIGEV_NONE };

		pair_send(&pair, SMALL);
		MUST(aio_read(&request));
		AWAIT(aio_error(&request) != EINPROGRESS);
		CHECK_EQ(aio_return(&request), SMALL);
		pattern_check(bytes, SMALL, pair.received++, 0);
	}
}

TEST_IN_C(DatagramSharing, AnIoUringThatIsSetUpLateFindsWhatWasQueuedAndWhatFollows)
{
	struct pair pair = pair_fast(NET_IPV4);
	uint8_t bytes[SMALL];

	net_set_timeout(pair.receiver, SO_RCVTIMEO, 10000000);
	pair_send(&pair, SMALL);
	net_await(pair.receiver, POLLIN);
	if (syscall(SYS_io_uring_setup, 4, &(struct io_uring_params){ 0 }) < 0)
		case_skip("io_uring is not allowed here");
	pair_send(&pair, SMALL);
	while (pair.received < pair.sent) {
		CHECK_EQ(KERNEL_CALL(SYS_read, pair.receiver, bytes, SMALL), SMALL);
		pattern_check(bytes, SMALL, pair.received++, 0);
	}
}

TEST_IN_C(DatagramSharing, AChangeOfCredentialsLosesNothing)
{
	struct pair pair = pair_fast(NET_IPV4);

	pair_send(&pair, SMALL);
	MUST(setuid(getuid()));
	pair_send(&pair, SMALL);
	pair_receive(&pair, SMALL);
	pair_receive(&pair, SMALL);
	pair_make_fast(&pair);
}

TEST_IN_C(DatagramSharing, ASandboxThatAllowsOnlyItsOwnCallsStillGetsTheQueue)
{
	static const long calls[] = { SYS_sendto, SYS_recvfrom, SYS_exit_group, SYS_write };
	struct call_filter filter;
	pid_t child;

	if (test_is_sanitized())
		return;
	child = MUST(fork());
	if (!child) {
		struct pair pair = pair_fast(NET_IPV4);

		pair_send(&pair, SMALL);
		call_filter_init(&filter, calls, 4, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
		MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
		MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
		pair_send(&pair, SMALL);
		pair_receive(&pair, SMALL);
		for (int i = 0; i < 20; i++)
			pair_exchange(&pair, SMALL);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
}

static _Atomic bool was_signalled;

static void note_signal(int number)
{
	(void)number;
	was_signalled = true;
}

TEST_IN_C(DatagramSharing, SignalDrivenInputGetsItsSignal)
{
	struct pair pair = pair_fast(NET_IPV4);

	signal(SIGIO, note_signal);
	MUST(fcntl(pair.receiver, F_SETOWN, getpid()));
	MUST(fcntl(pair.receiver, F_SETFL, O_ASYNC));
	pair_send(&pair, SMALL);
	AWAIT(was_signalled);
	pair_receive(&pair, SMALL);
}

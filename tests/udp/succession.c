/* Datagrams that were accepted reach whoever reads the socket, or the port, next. */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "udp/pair.h"

#define QUEUED 20
#define HEIR_FD 100

/* What the receiver's process may do, which decides how its queue can follow the socket. */
enum means {
	RAW_SOCKETS,
	TRACING,     /* the sender */
	FREE_PORT,   /* the sender has gone */
	NO_PRIVILEGE /* so the successor has to run Shunt */
};

struct remote {
	pid_t pid;
	uint16_t port;
	_Atomic uint64_t wanted, sent;
	_Atomic bool fast;
};

/* A sender in another process, which sends when it is told to and is idle otherwise. */
static struct remote *remote_start(struct pair *pair, enum means means)
{
	struct remote *remote = shared_alloc(sizeof(*remote));
	pid_t child;

	remote->port = net_bind(pair->sender, pair->family, 0);
	child = MUST(fork());
	close(child ? pair->sender : pair->receiver);
	if (child) {
		remote->pid = child;
		return remote;
	}
	if (means == TRACING) {
		process_drop_capabilities();
		prctl(PR_SET_PTRACER, getppid());
	} else {
		MUST(prctl(PR_SET_DUMPABLE, 0));
	}
	for (;; remote->sent++) {
		const uint64_t before = status_of(pair->sender).fast_bytes_sent;

		AWAIT(remote->wanted > remote->sent);
		pair_send(pair, SMALL);
		remote->fast = status_of(pair->sender).fast_bytes_sent != before;
	}
}

static void remote_send(struct remote *remote, uint64_t count)
{
	remote->wanted += count;
	AWAIT(remote->sent == remote->wanted);
}

static void remote_kill(const struct remote *remote)
{
	kill(remote->pid, SIGKILL);
	CHECK_EQ(child_wait(remote->pid), -SIGKILL);
}

/* Leaves QUEUED datagrams unread, none of them in the kernel socket if the run has Shunt. */
static struct remote *queue_up(struct pair *pair, enum means means)
{
	struct remote *remote = remote_start(pair, means);

	do {
		do {
			remote_send(remote, 1);
			/* With those of a burst during which a lease lapsed. */
			for (; pair->received < remote->sent; pair->received++)
				CHECK_EQ(recv(pair->receiver, NULL, 0, MSG_TRUNC), SMALL);
			pause_for_upgrade();
		} while (test_has_shunt() && !remote->fast);
		remote_send(remote, QUEUED);
		await_arrivals();
	} while (test_path() == SHUNT_PATH_RDMA && kernel_has_input(pair->receiver));
	CHECK_EQ(kernel_has_input(pair->receiver), !test_has_shunt());
	if (means == FREE_PORT)
		remote_kill(remote);
	if (means != RAW_SOCKETS)
		process_drop_capabilities();
	return remote;
}

/* Reads as a program that does not run Shunt, unless the queue can only reach one that does. */
static void inherit(struct pair *pair, uint16_t port, int count, enum means means)
{
	const struct net_address expected = net_address_for(pair->family, port);

	for (int i = 0; i < count; i++) {
		struct net_address source = { .size = sizeof(source.storage) };
		uint8_t bytes[SMALL + 1];

		if (means == NO_PRIVILEGE)
			CHECK_EQ(net_await(pair->receiver, POLLIN), POLLIN);
		else
			AWAIT(kernel_has_input(pair->receiver));
		CHECK_EQ(recvfrom(pair->receiver, bytes, sizeof(bytes), 0, &source.any,
				  &source.size),
			 SMALL);
		pattern_check(bytes, SMALL, pair->received++, 0);
		CHECK(source.size == expected.size &&
		      !memcmp(&source.storage, &expected.storage, expected.size));
	}
	check_is_empty(pair->receiver);
}

static uint64_t cookie_of(int fd)
{
	uint64_t cookie = 0;

	MUST(getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){ sizeof(cookie) }));
	return cookie;
}

static bool has_file(uint64_t cookie)
{
	char pattern[64];
	glob_t found;
	bool exists;

	snprintf(pattern, sizeof(pattern), "/dev/shm/shunt-queue3-*-%" PRIx64, cookie);
	exists = !glob(pattern, 0, NULL, &found);
	globfree(&found);
	return exists;
}

static void check_no_file_is_left(int fd)
{
	AWAIT((check_is_empty(fd), !has_file(cookie_of(fd))));
}

static void check_passing(enum net_family family, enum means means)
{
	struct remote *remote;
	struct pair pair;
	int channel[2];
	pid_t heir;

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	heir = MUST(fork());
	if (!heir) {
		uint16_t port;

		CHECK_EQ(read(channel[1], &pair, sizeof(pair)), sizeof(pair));
		CHECK_EQ(read(channel[1], &port, sizeof(port)), sizeof(port));
		pair.receiver = net_receive_descriptor(channel[1]);
		inherit(&pair, port, QUEUED, means);
		check_no_file_is_left(pair.receiver);
		_exit(0);
	}
	pair = pair_open(family);
	remote = queue_up(&pair, means);
	CHECK_EQ(write(channel[0], &pair, sizeof(pair)), sizeof(pair));
	CHECK_EQ(write(channel[0], &remote->port, sizeof(remote->port)), sizeof(remote->port));
	net_send_descriptor(channel[0], pair.receiver);
	close(pair.receiver);
	CHECK_EQ(child_wait(heir), 0);
	if (means != FREE_PORT)
		remote_kill(remote);
}

TEST_IN_C(Succession, APassedSocketBringsItsQueueFromTheTrueSource)
{
	process_require_root();
	for (enum net_family family = NET_IPV4; family <= NET_MAPPED; family++)
		check_passing(family, RAW_SOCKETS);
}

TEST_IN_C(ShmSuccession, WithoutRawSocketsTheSendersOwnSocketServes)
{
	check_passing(NET_IPV6, TRACING);
}

TEST_IN_C(Succession, WithoutRawSocketsADeadSendersPortServes)
{
	check_passing(NET_IPV4, FREE_PORT);
}

TEST_IN_C(Succession, WithNoPrivilegeASuccessorUnderShuntGetsTheQueue)
{
	check_passing(NET_IPV4, NO_PRIVILEGE);
}

static void check_exec(enum means means)
{
	struct pair pair = { .receiver = HEIR_FD, .received = test_number("HEIR_NEXT", 0) };
	char next[32], port[32];

	if (pair.received) {
		inherit(&pair, (uint16_t)test_number("HEIR_PORT", 0), QUEUED, means);
		return;
	}
	pair = pair_open(NET_IPV4);
	snprintf(port, sizeof(port), "HEIR_PORT=%u", queue_up(&pair, means)->port);
	snprintf(next, sizeof(next), "HEIR_NEXT=%" PRIu64, pair.received);
	MUST(dup2(pair.receiver, HEIR_FD));
	case_restart_with(next, port, NULL);
	CASE_FAIL("no exec");
}

TEST_IN_C(Succession, TheQueueOutlivesAnExec)
{
	process_require_root();
	check_exec(RAW_SOCKETS);
}

TEST_IN_C(Succession, TheQueueOutlivesAnExecWithNoPrivilege)
{
	check_exec(NO_PRIVILEGE);
}

TEST_IN_C(Succession, AHelperThatIgnoresTheSocketTakesNothing)
{
	struct pair pair = pair_open(NET_IPV4);
	struct remote *remote = queue_up(&pair, NO_PRIVILEGE);

	MUST(fcntl(pair.receiver, F_SETFD, 0));
	for (int i = 0; i < 2; i++) {
		CHECK_EQ(child_wait(peer_start(PEER_PLAIN, "use 0")), 0);
		remote_send(remote, 1);
	}
	inherit(&pair, remote->port, QUEUED + 2, NO_PRIVILEGE);
	check_no_file_is_left(pair.receiver);
}

/* As a shell starts a pipeline: both are forked before either execs. */
static void fork_two_helpers(enum peer_kind kind)
{
	static struct peer_command command;
	struct stage *stage = stage_new();
	pid_t children[2];

	peer_command_init(&command, kind, "use 0");
	for (int i = 0; i < 2; i++) {
		children[i] = MUST(fork());
		if (children[i])
			continue;
		stage_await(stage, i + 1);
		MUST(execve(command.argv[0], command.argv, command.envp));
	}
	for (int i = 0; i < 2; i++) {
		stage_reach(stage, i + 1);
		CHECK_EQ(child_wait(children[i]), 0);
	}
}

TEST_IN_C(Succession, ForkedHelpersThatIgnoreTheSocketTakeNothing)
{
	for (enum peer_kind kind = PEER_PLAIN; kind <= PEER_SHUNT; kind++) {
		struct pair pair = pair_open(NET_IPV4);
		struct remote *remote = queue_up(&pair, NO_PRIVILEGE);

		MUST(fcntl(pair.receiver, F_SETFD, 0));
		fork_two_helpers(kind);
		inherit(&pair, remote->port, QUEUED, NO_PRIVILEGE);
		check_no_file_is_left(pair.receiver);
		close(pair.receiver);
	}
}

TEST_IN_C(Succession, AChildThatExecsAfterItsParentHasClosedGetsTheQueue)
{
	struct pair pair = pair_open(NET_IPV4);
	struct stage *stage = stage_new();
	static struct peer_command command;
	uint64_t cookie = cookie_of(pair.receiver);
	pid_t child;

	queue_up(&pair, NO_PRIVILEGE);
	MUST(fcntl(pair.receiver, F_SETFD, 0));
	peer_command_init(&command, PEER_SHUNT, "await %d", pair.receiver);
	child = MUST(fork());
	if (!child) {
		stage_await(stage, 1);
		MUST(execve(command.argv[0], command.argv, command.envp));
	}
	close(pair.receiver);
	CHECK(!has_file(cookie));
	stage_reach(stage, 1);
	CHECK_EQ(child_wait(child), 0);
	CHECK(!has_file(cookie));
}

TEST_IN_C(Succession, AChildThatReadsTheQueueDeletesItsParentsFile)
{
	struct pair pair = pair_open(NET_IPV4);
	const uint16_t port = queue_up(&pair, NO_PRIVILEGE)->port;
	const pid_t child = MUST(fork());

	if (!child) {
		inherit(&pair, port, QUEUED, NO_PRIVILEGE);
		check_no_file_is_left(pair.receiver);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
}

TEST_IN_C(Succession, AForkLeavesNoFileBehindAQueueThatIsNeverRead)
{
	_Atomic uint64_t *cookie = shared_alloc(sizeof(*cookie));
	const pid_t child = MUST(fork());

	if (!child) {
		struct pair pair = pair_open(NET_IPV4);
		struct remote *remote = queue_up(&pair, NO_PRIVILEGE);

		*cookie = cookie_of(pair.receiver);
		process_fork_briefly();
		remote_kill(remote);
		exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	CHECK(!has_file(*cookie));
}

TEST_IN_C(ShmSuccession, TheFileOfASocketThatIsGoneGoesAtTheNextHandOff)
{
	struct pair pairs[3];
	uint64_t cookies[3];
	uint16_t ports[3];

	for (int i = 0; i < 3; i++) {
		pairs[i] = pair_open(NET_IPV4);
		ports[i] = queue_up(&pairs[i], NO_PRIVILEGE)->port;
		cookies[i] = cookie_of(pairs[i].receiver);
		MUST(fcntl(pairs[i].receiver, F_SETFD, 0));
		CHECK_EQ(child_wait(peer_start(PEER_PLAIN, "use 0")), 0);
		CHECK_EQ(has_file(cookies[i]), test_has_shunt());
		if (!i)
			close(pairs[i].receiver);
	}
	CHECK(!has_file(cookies[0]));
	for (int i = 1; i < 3; i++) {
		CHECK_EQ(has_file(cookies[i]), test_has_shunt());
		inherit(&pairs[i], ports[i], QUEUED, NO_PRIVILEGE);
		check_no_file_is_left(pairs[i].receiver);
	}
}

TEST_IN_C(Succession, APlainProgramFromSpawnOrVforkGetsTheQueue)
{
	static struct peer_command command;

	process_require_root();
	for (volatile int by_vfork = 0; by_vfork < 2; by_vfork++) {
		struct pair pair = pair_open(NET_IPV4);
		struct remote *remote = queue_up(&pair, RAW_SOCKETS);
		pid_t child;

		MUST(fcntl(pair.receiver, F_SETFD, 0));
		peer_command_init(&command, PEER_PLAIN, "await %d", pair.receiver);
		/* NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.vfork): as Python does. */
		child = by_vfork ? vfork() : peer_start(PEER_PLAIN, "await %d", pair.receiver);
		if (!child) {
			execve(command.argv[0], command.argv, command.envp);
			_exit(1);
		}
		CHECK_EQ(child_wait(child), 0);
		pair.received++;
		inherit(&pair, remote->port, QUEUED - 1, RAW_SOCKETS);
	}
}

TEST_IN_C(ShmSuccession, OrderHoldsWhenMoreComesBetweenForkAndExec)
{
	struct pair pair = pair_open(NET_IPV4);
	struct remote *remote = queue_up(&pair, TRACING);
	struct peer_command command;
	pid_t child;

	MUST(fcntl(pair.receiver, F_SETFD, 0));
	peer_command_init(&command, PEER_PLAIN, "await %d", pair.receiver);
	child = MUST(fork());
	if (!child) {
		remote_send(remote, 5);
		execve(command.argv[0], command.argv, command.envp);
		_exit(1);
	}
	CHECK_EQ(child_wait(child), 0);
	pair.received++;
	inherit(&pair, remote->port, QUEUED + 4, TRACING);
}

/* The receiver is killed asleep, and then while it is busy, when no wake-up would tell. */
TEST_IN_C(ShmSuccession, TheSuccessorOfAKilledReceiverHearsTheVeryNextDatagram)
{
	for (int busy = 0; busy < 2; busy++) {
		struct pair pair = pair_open(NET_IPV4);
		_Atomic uint64_t *received = shared_alloc(sizeof(*received));
		const pid_t child = MUST(fork());

		close(child ? pair.receiver : pair.sender);
		if (!child) {
			for (;;) {
				pair_receive(&pair, SMALL);
				if (busy && status_of(pair.receiver).fast_bytes_received)
					break;
				++*received;
			}
			++*received;
			pause();
		}
		do {
			pair_send(&pair, SMALL);
			AWAIT(*received == pair.sent);
		} while (test_has_shunt() && !status_of(pair.sender).fast_bytes_sent);
		kill(child, SIGKILL);
		CHECK_EQ(child_wait(child), -SIGKILL);
		pair.receiver = net_socket(NET_IPV4, SOCK_DGRAM);
		MUST(bind(pair.receiver, &pair.to.any, pair.to.size));
		pair.received = pair.sent;
		pair_send(&pair, SMALL);
		CHECK(kernel_has_input(pair.receiver));
		pair_receive(&pair, SMALL);
	}
}

static void *upgrade_and_end(void *pair)
{
	pair_make_fast(pair);
	pair_send(pair, SMALL);
	return NULL;
}

TEST_IN_C(Succession, TheEndOfTheThreadThatAdmittedASenderLosesNothing)
{
	struct pair pair = pair_open(NET_IPV4);
	pthread_t thread;

	CHECK_EQ(pthread_create(&thread, NULL, upgrade_and_end, &pair), 0);
	CHECK_EQ(pthread_join(thread, NULL), 0);
	pair_send(&pair, SMALL);
	pair_receive(&pair, SMALL);
	pair_receive(&pair, SMALL);
	pair_make_fast(&pair);
}

TEST_IN_C(ShmSuccession, AFlowOutlastsTheThreadThatAdmittedItsSender)
{
	struct pair pair = pair_open(NET_IPV4);
	uint64_t calls = UINT64_MAX;
	pthread_t thread;

	CHECK_EQ(pthread_create(&thread, NULL, upgrade_and_end, &pair), 0);
	CHECK_EQ(pthread_join(thread, NULL), 0);
	pair_receive(&pair, SMALL);
	pair_exchange_fast(&pair, SMALL);
	/* The sender asks the kernel at each send, until another thread stands for the receiver. */
	call_count_start();
	while (test_has_shunt() && calls) {
		const uint64_t before = call_count();

		pair_send(&pair, SMALL);
		calls = call_count() - before;
		pair_receive(&pair, SMALL);
	}
}

/* A dead fabric meets a full kernel socket, or many links. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/compiler.h"
#include "transport/rdma/hosts/hosts.h"

#define TIMEOUT_MS 750
#define LINKS 12
/* More than a socket takes with the largest buffer that it may ask for. */
#define LARGE (1536 * KIB)

static void cut_fabric(void)
{
	hosts_meet();
	packets_rule("drop");
	hosts_meet();
}

TEST_IN_C(Resend, GoesOnWhileTheWriterIsAway)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	net_set_option(end.fd, SOL_SOCKET, SO_SNDBUF, 40000);
	cut_fabric();
	if (is_server)
		end_receive(&end, 200000);
	else
		end_send_fast(&end, 200000);
	hosts_meet();
	hosts_ping(&end, 100);
	hosts_end();
}

/* A program that is told of input may read with a call that blocks. */
TEST_IN_C(Resend, HeaderWithoutBytesIsNoInput)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	cut_fabric();
	if (is_server)
		end_receive(&end, 1000);
	else
		end_send_fast(&end, 1000);
	for (int round = 0; round < 3; round++) {
		CHECK_EQ(poll(&(struct pollfd){ end.fd, POLLIN, 0 }, 1, 1200), 0);
		hosts_meet();
	}
	hosts_ping(&end, 100);
	hosts_end();
}

static void send_from_child(const struct end *end)
{
	const pid_t child = MUST(fork());

	if (!child) {
		end_send(end, 100);
		_exit(0);
	}
}

enum {
	CLOSED,
	SHUT_DOWN,
	FORKED,
	EXITED,
	WAYS
};

/* The reader begins only when the writer has gone, so none of these calls may wait for it. */
static void leave_with_resends(size_t size, void (*leave)(void))
{
	struct end ends[WAYS];
	pid_t child;

	for (size_t i = 0; i < WAYS; i++)
		ends[i] = hosts_new_end();
	child = is_server ? MUST(fork()) : 0;
	if (child) {
		CHECK_EQ(child_wait(child), 0);
		hosts_meet();
		hosts_end();
		return;
	}
	hosts_connect_many_fast(ends, WAYS);
	cut_fabric();
	for (size_t i = 0; i < WAYS && is_server; i++) {
		MUST(fcntl(ends[i].fd, F_SETFD, FD_CLOEXEC));
		net_set_option(ends[i].fd, SOL_SOCKET, SO_SNDBUF, 40000);
		end_send(&ends[i], size);
	}
	if (is_server) {
		end_close(&ends[CLOSED]);
		MUST(shutdown(ends[SHUT_DOWN].fd, SHUT_WR));
		CHECK_EQ(net_option(ends[SHUT_DOWN].fd, SOL_SOCKET, SO_SNDBUF), 80000);
		send_from_child(&ends[FORKED]);
		leave();
	}
	hosts_meet();
	for (size_t i = 0; i < WAYS; i++)
		end_receive(&ends[i], size + (i == FORKED ? 100 : 0));
	for (size_t i = 0; i < WAYS; i++)
		CHECK_EQ(end_try_receive(&ends[i], 1, 0), 0);
	hosts_end();
}

static void leave_by_exit(void)
{
	_exit(0);
}

static void leave_by_exec(void)
{
	MUST(execl("/bin/true", "true", NULL));
}

/* The links last until all the sends are in their rings. */
static void begin_with_large_rings(void)
{
	case_restart_with("SHUNT_RDMA_TIMEOUT=3s", "SHUNT_RING_SIZE=2M", NULL);
	hosts_begin();
}

TEST_IN_C(Resend, LeavesTheSendBufferAsItWas)
{
	hosts_begin_with_default_timeout();
	leave_with_resends(200000, leave_by_exit);
}

TEST_IN_C(Resend, ThatNoBufferHoldsOutlastsCloseForkAndExit)
{
	begin_with_large_rings();
	leave_with_resends(LARGE, leave_by_exit);
}

TEST_IN_C(Resend, ThatNoBufferHoldsOutlastsExec)
{
	begin_with_large_rings();
	leave_with_resends(LARGE, leave_by_exec);
}

/* The server gets a resend that no buffer holds on each connection, and a little to read. */
static void owe_resends(struct end *ends, size_t count)
{
	begin_with_large_rings();
	for (size_t i = 0; i < count; i++)
		ends[i] = hosts_new_end();
	hosts_connect_many_fast(ends, count);
	for (size_t i = 0; i < count; i++) {
		MUST(fcntl(ends[i].fd, F_SETFD, FD_CLOEXEC));
		if (is_server)
			net_await(ends[i].fd, POLLIN);
		else
			end_send_fast(&ends[i], 100);
	}
	cut_fabric();
	for (size_t i = 0; i < count && is_server; i++) {
		end_send(&ends[i], LARGE);
		net_set_option(ends[i].fd, SOL_SOCKET, SO_SNDBUF, 40000);
	}
	queue_pairs_fail();
}

static ssize_t send_with_control(int fd, void *bytes, size_t size, int flags)
{
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(uint32_t))];
	} control = { .room = { 0 } };
	struct iovec part = { bytes, size };
	const struct msghdr message = { .msg_iov = &part,
					.msg_iovlen = 1,
					.msg_control = &control,
					.msg_controllen = sizeof(control) };

	control.header.cmsg_len = CMSG_LEN(sizeof(uint32_t));
	control.header.cmsg_level = SOL_SOCKET;
	/* One that only the kernel can act on. */
	control.header.cmsg_type = SO_MARK;
	return sendmsg(fd, &message, flags);
}

static _Atomic pid_t sender_task;

static void *send_control_data(void *argument)
{
	const struct end *end = argument;
	char bytes[100];

	end_prepare(end, bytes, sizeof(bytes));
	sender_task = gettid();
	CHECK(send_with_control(end->fd, bytes, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN);
	CHECK_EQ(send_with_control(end->fd, bytes, sizeof(bytes), 0), sizeof(bytes));
	end_sent(end, sizeof(bytes));
	return NULL;
}

/* The peer reads only once this end has, as an echo may. */
static void let_peer_read(const struct end *end)
{
	end_receive(end, 100);
	close(net_socket(NET_IPV4, SOCK_STREAM));
	hosts_meet();
}

static void write_with_control_data(const struct end *end)
{
	pthread_t thread;

	CHECK_EQ(pthread_create(&thread, NULL, send_control_data, (void *)end), 0);
	AWAIT(sender_task && task_is_asleep(sender_task));
	let_peer_read(end);
	pthread_join(thread, NULL);
}

static void write_by_stdio(const struct end *end)
{
	FILE *const stream = fdopen(end->fd, "w");
	char bytes[100];

	net_set_option(end->fd, SOL_SOCKET, SO_MARK, 1);
	let_peer_read(end);
	end_prepare(end, bytes, sizeof(bytes));
	CHECK(stream && fwrite(bytes, sizeof(bytes), 1, stream) && !fflush(stream));
	end_sent(end, sizeof(bytes));
}

static void write_by_plain_program(const struct end *end)
{
	end_receive(end, 100);
	MUST(fcntl(end->fd, F_SETFD, 0));
	CHECK_EQ(child_wait(peer_start(PEER_PLAIN, "use %d out %" PRIu64 " %" PRIu64 " send 100",
				       end->fd, end->out->seed, end->out->written)),
		 0);
	hosts_meet();
}

TEST_IN_C(Resend, IsNotOvertakenAndHoldsUpOnlyABlockingSend)
{
	void (*const writers[])(const struct end *) = { write_with_control_data, write_by_stdio,
							write_by_plain_program };
	const size_t count = ARRAY_SIZE(writers);
	struct end ends[ARRAY_SIZE(writers) + 1];

	owe_resends(ends, count + 1);
	for (size_t i = 0; i < count; i++) {
		if (is_server) {
			writers[i](&ends[i]);
		} else {
			hosts_meet();
			end_receive(&ends[i], LARGE + 100);
		}
	}
	if (is_server)
		MUST(setuid(NOBODY));
	hosts_meet();
	if (!is_server)
		end_receive(&ends[count], LARGE);
	hosts_end();
}

static void check_courier_leaves_no_trace(int fd)
{
	int ends[2];
	char byte;

	MUST(pipe2(ends, O_NONBLOCK));
	net_set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, 400000);
	MUST(shutdown(fd, SHUT_WR));
	close(ends[1]);
	CHECK_EQ(read(ends[0], &byte, 1), 0);
	CHECK_EQ(net_option(fd, SOL_SOCKET, SO_SNDBUF), 800000);
}

static void check_next_peer_gets_nothing(int fd)
{
	const struct sockaddr nobody = { .sa_family = AF_UNSPEC };
	const int listener = net_listen(NET_IPV4);
	const struct net_address address = net_address_for(NET_IPV4, net_port(listener));
	char byte;

	MUST(connect(fd, &nobody, sizeof(nobody)));
	MUST(connect(fd, &address.any, address.size));
	close(fd);
	CHECK_EQ(read(net_accept(listener), &byte, 1), 0);
}

TEST_IN_C(Resend, EndsWithAConnectionThatIsAborted)
{
	const struct linger reset = { .l_onoff = 1 };
	struct end ends[3];

	owe_resends(ends, ARRAY_SIZE(ends));
	if (is_server) {
		for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
			end_receive(&ends[i], 100);
		check_courier_leaves_no_trace(ends[0].fd);
		check_next_peer_gets_nothing(ends[0].fd);
		check_next_peer_gets_nothing(ends[1].fd);
		MUST(setsockopt(ends[2].fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset)));
		end_close(&ends[2]);
	}
	/* Shunt's own poll would take the resend in. */
	for (size_t i = 0; i < ARRAY_SIZE(ends) && !is_server; i++)
		CHECK_EQ(KERNEL_CALL(SYS_ppoll, &(struct pollfd){ .fd = ends[i].fd }, 1, NULL), 1);
	hosts_end();
}

/* The reader's shutdown sends its own resume header, to a socket with bytes still to send. */
static void leave_before_peers_header(void (*leave)(struct end *ends))
{
	struct end ends[2] = { hosts_new_end(), hosts_new_end() };
	const pid_t child = is_server ? MUST(fork()) : 0;

	if (child) {
		CHECK_EQ(child_wait(child), 0);
		hosts_meet();
		hosts_end();
		return;
	}
	MUST(setuid(NOBODY));
	hosts_connect_many_fast(ends, ARRAY_SIZE(ends));
	cut_fabric();
	if (is_server) {
		for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
			end_send_fast(&ends[i], 250000);
		leave(ends);
	}
	hosts_meet();
	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		MUST(shutdown(ends[i].fd, SHUT_WR));
		ends[i].in->written = 250000;
		end_receive_to_eof(&ends[i]);
	}
	hosts_end();
}

static void *look_without_end(void *end)
{
	for (int i = 0; i < 1000000; i++)
		recv(((const struct end *)end)->fd, &(char){ 0 }, 1, MSG_DONTWAIT);
	return NULL;
}

/* The fork puts the item in the kernel's set, where the keeper's copy must not hold it. */
static void close_and_exit(struct end *ends)
{
	const int set = MUST(epoll_create1(0));
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT };
	pid_t child;

	MUST(epoll_ctl(set, EPOLL_CTL_ADD, ends[0].fd, &event));
	child = MUST(fork());
	if (!child)
		_exit(0);
	CHECK_EQ(child_wait(child), 0);
	end_close(&ends[0]);
	CHECK_EQ(epoll_wait(set, &event, 1, 100), 0);
	_exit(0);
}

static void exec_beside_a_reader(struct end *ends)
{
	pthread_t reader;

	for (size_t i = 0; i < 2; i++)
		MUST(fcntl(ends[i].fd, F_SETFD, FD_CLOEXEC));
	CHECK_EQ(pthread_create(&reader, NULL, look_without_end, &ends[1]), 0);
	leave_by_exec();
}

static void exit_with_no_descriptor_left(struct end *ends)
{
	(void)ends;
	process_limit(RLIMIT_NOFILE, 3);
	_exit(0);
}

TEST_IN_C(Resend, SurvivesTheHeaderOfAPeerThatMissedTheCloseOrExit)
{
	hosts_begin_with_default_timeout();
	leave_before_peers_header(close_and_exit);
}

TEST_IN_C(Resend, SurvivesTheHeaderOfAPeerThatMissedTheExec)
{
	hosts_begin_with_default_timeout();
	leave_before_peers_header(exec_beside_a_reader);
}

TEST_IN_C(Resend, SurvivesTheHeaderWhenNoDescriptorIsLeft)
{
	hosts_begin_with_default_timeout();
	leave_before_peers_header(exit_with_no_descriptor_left);
}

TEST_IN_C(Resend, LeavesTheSocketToAProgramWhoseExecFailed)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	cut_fabric();
	if (is_server) {
		MUST(fcntl(end.fd, F_SETFD, FD_CLOEXEC));
		end_send_fast(&end, 1000);
		CHECK_EQ(execl("/dev/null", "null", NULL), -1);
	}
	hosts_meet();
	if (!is_server)
		end_receive(&end, 1000);
	hosts_ping(&end, 100);
	if (!is_server)
		end_send(&end, 100);
	hosts_meet();
	if (is_server) {
		CHECK_EQ(poll(&(struct pollfd){ end.fd, POLLIN, 0 }, 1, -1), 1);
		end_close(&end);
	} else {
		CHECK_EQ(end_try_receive(&end, 1, 0), -1);
		CHECK_EQ(errno, ECONNRESET);
	}
	hosts_end();
}

/* Soft-iWARP's connect would keep the RDMA thread, and these calls, until TCP gives up. */
TEST_IN_C(DeadFabric, HoldsNothingUpInAHandshake)
{
	struct end end;
	pid_t child;

	hosts_begin_with_default_timeout();
	cut_fabric();
	end = hosts_new_end();
	child = MUST(fork());
	if (!child) {
		const uint64_t start = time_now_ms();

		end.fd = hosts_connect_socket();
		hosts_await_reason(&end, "no_answer");
		if (!MUST(fork()))
			_exit(0);
		MUST(setuid(NOBODY));
		CHECK(time_now_ms() - start < 60000);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	hosts_end();
}

/* Each guest uses a new process, which has not met the last outage. */
static void check_one_timeout(void (*act)(struct end *ends))
{
	uint64_t *start = shared_alloc(sizeof(*start));
	struct end ends[LINKS];
	pid_t child;

	for (size_t i = 0; i < LINKS; i++)
		ends[i] = hosts_new_end();
	child = MUST(fork());
	if (!child) {
		hosts_connect_many_fast(ends, LINKS);
		cut_fabric();
		*start = time_now_ms();
		if (is_server) {
			act(ends);
			_exit(0);
		}
		/* Not before, since this end's disconnections would cut the other's waits short. */
		hosts_meet();
		for (size_t i = 0; i < LINKS; i++)
			CHECK_EQ(end_try_receive(&ends[i], 1, 0), 0);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	if (is_server) {
		const uint64_t took = time_now_ms() - *start;

		printf("%d links: %lu ms\n", LINKS, took);
		fflush(stdout);
		/* Halfway to a timeout for each link, which leaves a busy lab its time. */
		CHECK(took < LINKS * TIMEOUT_MS / 2);
		hosts_meet();
	}
	packets_heal();
	hosts_meet();
}

static void fork_once(struct end *ends)
{
	const pid_t child = MUST(fork());

	(void)ends;
	if (!child)
		_exit(0);
	CHECK_EQ(child_wait(child), 0);
}

static void close_all(struct end *ends)
{
	for (size_t i = 0; i < LINKS; i++)
		end_close(&ends[i]);
}

static void exec_once(struct end *ends)
{
	for (size_t i = 0; i < LINKS; i++)
		MUST(fcntl(ends[i].fd, F_SETFD, FD_CLOEXEC));
	leave_by_exec();
}

static void change_user(struct end *ends)
{
	(void)ends;
	MUST(setuid(NOBODY));
}

static void just_exit(struct end *ends)
{
	(void)ends;
}

TEST_IN_C(DeadFabric, CostsAForkOrARunOfClosesOneTimeout)
{
	hosts_begin_with_default_timeout();
	check_one_timeout(fork_once);
	check_one_timeout(close_all);
	hosts_end();
}

TEST_IN_C(DeadFabric, CostsAnExitAnExecOrANewUserOneTimeout)
{
	hosts_begin_with_default_timeout();
	check_one_timeout(just_exit);
	check_one_timeout(exec_once);
	check_one_timeout(change_user);
	hosts_end();
}

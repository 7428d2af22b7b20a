/*
 * The application in the command tests. Its arguments are steps, run in order on one connection.
 *
 *   listen PORT, accept, connect ADDRESS PORT     connect waits for a listener to appear
 *   echo                 send back all that arrives, until the stream ends
 *   ping COUNT SIZE      send and check the echo
 *   until PATH           ping until both directions are on that path
 *   settle               ping until the offer has an outcome
 *   chatter FILE         ping until the file exists
 *   send SIZE            one way, unchecked
 *   pour SIZE            the same, but only while poll says that there is room
 *   trickle FILE         send a byte each millisecond, until the file exists
 *   finish               read a stream that has ended, until the offer has an outcome
 *   drain                read until the stream ends
 *   option LEVEL NAME VALUE   set an integer option, on the listener if there is no connection
 *   swap                 set the connection aside, and go on with the one that was
 *   answer COUNT         echo that many reads
 *   take SIZE            read that much in one call, unchecked
 *   async, shutdown      set O_ASYNC; end the sending side
 *   fork FILE            start a child, which closes the connection once the file exists
 *   poll COUNT           print the system calls made by that many turns of a busy epoll loop
 *   idle COUNT           wait in poll for 1 ms, that many times
 *   crowd COUNT          open that many more connections to the same peer
 *   report               print the path, the reason, and the bytes that the kernel was sent
 *   join GROUP           open a UDP socket that joins a multicast group on loopback
 *   jail                 chroot to the working directory, as an unprivileged user if there is one
 *   confine PROGRAM...   become the program, under a seccomp filter that allows everything
 *   touch FILE, await FILE, close
 *
 * Outside echo, a failed send or receive prints its error and ends the program with status 3.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "harness/harness.h"

#define EXIT_TRANSFER_FAILED 3
#define SMALL 64

static const char *const path_names[] = { "kernel", "shm", "rdma" };
static char **next_word;
static int listener = -1, fd = -1, set_aside = -1;
static struct sockaddr_in address = { .sin_family = AF_INET };
static char out[65536], in[sizeof(out)];

static const char *word(void)
{
	CHECK(*next_word);
	return *next_word++;
}

static size_t number(void)
{
	return strtoul(word(), NULL, 10);
}

static size_t moved(ssize_t result)
{
	if (result >= 0)
		return (size_t)result;
	puts(strerrordesc_np(errno));
	exit(EXIT_TRANSFER_FAILED);
}

static void ping(size_t size)
{
	static unsigned char round;

	CHECK(size <= sizeof(out));
	memset(out, ++round, size);
	CHECK_EQ(moved(send(fd, out, size, MSG_NOSIGNAL)), size);
	CHECK_EQ(moved(recv(fd, in, size, MSG_WAITALL)), size);
	CHECK(memcmp(in, out, size) == 0);
}

static void ping_and_pause(void)
{
	ping(SMALL);
	usleep(1000);
}

static bool is_on(const char *path)
{
	const struct shunt_status status = status_of(fd);

	return status.send_path == status.receive_path &&
	       !strcmp(path_names[status.send_path], path);
}

static bool is_settled(void)
{
	const char *reason = status_of(fd).reason;

	return is_on("shm") || is_on("rdma") ||
	       (is_on("kernel") && !strstr("young offered switching not_established", reason));
}

static bool try_connect(void)
{
	fd = net_socket(NET_IPV4, SOCK_STREAM);
	net_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	if (!connect(fd, (struct sockaddr *)&address, sizeof(address)))
		return true;
	close(fd);
	return false;
}

static bool run_socket_step(const char *step)
{
	struct ip_mreq membership = { .imr_interface.s_addr = htonl(INADDR_LOOPBACK) };

	if (!strcmp(step, "listen")) {
		address.sin_port = htons((uint16_t)number());
		listener = net_socket(NET_IPV4, SOCK_STREAM);
		net_set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
		MUST(bind(listener, (struct sockaddr *)&address, sizeof(address)));
		MUST(listen(listener, 64));
	} else if (!strcmp(step, "accept")) {
		fd = net_accept(listener);
	} else if (!strcmp(step, "connect")) {
		CHECK_EQ(inet_pton(AF_INET, word(), &address.sin_addr), 1);
		address.sin_port = htons((uint16_t)number());
		AWAIT(try_connect());
	} else if (!strcmp(step, "crowd")) {
		for (size_t count = number(); count; count--)
			CHECK(try_connect() && send(fd, "", 1, 0) == 1);
	} else if (!strcmp(step, "join")) {
		const int member = net_socket(NET_IPV4, SOCK_DGRAM);

		net_bind(member, NET_IPV4, 5000);
		CHECK_EQ(inet_pton(AF_INET, word(), &membership.imr_multiaddr), 1);
		MUST(setsockopt(member, IPPROTO_IP, IP_ADD_MEMBERSHIP, &membership,
				sizeof(membership)));
	} else if (!strcmp(step, "option")) {
		const int level = (int)number(), name = (int)number();

		net_set_option(fd < 0 ? listener : fd, level, name, (int)number());
	} else if (!strcmp(step, "swap")) {
		const int other = set_aside;

		set_aside = fd;
		fd = other;
	} else if (!strcmp(step, "async")) {
		MUST(fcntl(fd, F_SETFL, O_ASYNC));
	} else if (!strcmp(step, "shutdown")) {
		MUST(shutdown(fd, SHUT_WR));
	} else if (!strcmp(step, "close")) {
		MUST(close(fd));
	} else {
		return false;
	}
	return true;
}

static void count_calls_of_polling(size_t count)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT };
	const int poller = MUST(epoll_create1(0));

	MUST(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event));
	event.events = EPOLLIN;
	MUST(epoll_ctl(poller, EPOLL_CTL_ADD, MUST(eventfd(0, 0)), &event));
	call_count_start();
	while (count--)
		CHECK_EQ(epoll_wait(poller, &event, 1, -1), 1);
	printf("%llu\n", (unsigned long long)call_count());
}

static bool run_traffic_step(const char *step)
{
	size_t size;

	if (!strcmp(step, "echo")) {
		ssize_t count;

		/* The client does the checking, and may leave at any time. */
		while ((count = recv(fd, in, sizeof(in), 0)) > 0)
			send(fd, in, (size_t)count, MSG_NOSIGNAL);
	} else if (!strcmp(step, "ping")) {
		size_t count = number();

		for (size = number(); count; count--)
			ping(size);
	} else if (!strcmp(step, "until")) {
		for (const char *path = word(); !is_on(path);)
			ping_and_pause();
	} else if (!strcmp(step, "settle")) {
		while (!is_settled())
			ping_and_pause();
	} else if (!strcmp(step, "chatter")) {
		for (const char *file = word(); access(file, F_OK);)
			ping_and_pause();
	} else if (!strcmp(step, "send")) {
		for (size = number(); size;)
			size -= moved(send(fd, out, size < sizeof(out) ? size : sizeof(out), 0));
	} else if (!strcmp(step, "pour")) {
		for (size = number(); size;
		     size -= moved(send(fd, out, size < SMALL ? size : SMALL, 0)))
			net_await(fd, POLLOUT);
	} else if (!strcmp(step, "answer")) {
		for (size_t count = number(); count; count--)
			moved(send(fd, in, moved(recv(fd, in, sizeof(in), 0)), MSG_NOSIGNAL));
	} else if (!strcmp(step, "take")) {
		moved(recv(fd, in, number(), MSG_WAITALL));
	} else if (!strcmp(step, "trickle")) {
		for (const char *file = word(); access(file, F_OK); usleep(1000))
			moved(send(fd, out, 1, MSG_NOSIGNAL));
	} else if (!strcmp(step, "finish")) {
		while (!strcmp(status_of(fd).reason, "offered"))
			CHECK(recv(fd, in, sizeof(in), 0) <= 0);
	} else if (!strcmp(step, "drain")) {
		while (moved(recv(fd, in, sizeof(in), 0)))
			continue;
	} else if (!strcmp(step, "idle")) {
		for (size_t count = number(); count; count--)
			CHECK_EQ(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 1), 0);
	} else if (!strcmp(step, "poll")) {
		count_calls_of_polling(number());
	} else {
		return false;
	}
	return true;
}

static void run_other_step(const char *step)
{
	if (!strcmp(step, "report")) {
		printf("%s %s %llu\n", path_names[status_of(fd).send_path], status_of(fd).reason,
		       (unsigned long long)traffic_of(fd).kernel_sent);
		fflush(stdout);
	} else if (!strcmp(step, "jail")) {
		MUST(chroot("."));
		MUST(chdir("/"));
		/* A user namespace that maps only root has no other user. */
		CHECK(!setuid(NOBODY) || errno == EINVAL);
	} else if (!strcmp(step, "confine")) {
		struct call_filter filter;

		call_filter_init(&filter, NULL, 0, SECCOMP_RET_ALLOW, SECCOMP_RET_ALLOW);
		MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
		MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
		MUST(execvp(next_word[0], next_word));
	} else if (!strcmp(step, "fork")) {
		const char *file = word();

		if (!MUST(fork())) {
			MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
			AWAIT(!access(file, F_OK));
			_exit(close(fd));
		}
	} else if (!strcmp(step, "touch")) {
		close(MUST(creat(word(), 0644)));
	} else if (!strcmp(step, "await")) {
		/* AWAIT would remark on a long wait, and a script's stderr is checked. */
		for (const char *file = word(); access(file, F_OK);)
			usleep(2000);
	} else {
		CASE_FAIL("no step is named '%s'", step);
	}
}

int main(int argc, char **argv)
{
	CHECK(argc > 1);
	for (next_word = argv + 1; *next_word;) {
		const char *step = word();

		if (!run_socket_step(step) && !run_traffic_step(step))
			run_other_step(step);
	}
	return EXIT_SUCCESS;
}

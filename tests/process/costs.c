/*
 * What Shunt costs where it has little to gain: spawns, idle memory, many threads, slow peers and
 * short connections. tools/scale runs this with and without Shunt. Each line is a title and a
 * figure.
 */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "harness/harness.h"
#include "harness/measure.h"

#define MOST 9000
#define REPEATS 9
#define WARM_ROUNDS 40

/* This process has the near ends, and one peer process the far ones. */
static int near[MOST], far[MOST];
static size_t count;
static pid_t peer;

static double cpu_of_both(void)
{
	return measure_cpu(0) + measure_cpu(peer);
}

static void start_peer(size_t connections, void (*serve)(void))
{
	const int listener = net_listen(NET_IPV4);

	for (count = 0; count < connections; count++) {
		near[count] = net_connect(NET_IPV4, net_port(listener));
		far[count] = net_accept(listener);
	}
	close(listener);
	peer = MUST(fork());
	for (size_t i = 0; i < count; i++)
		close(peer ? far[i] : near[i]);
	if (peer)
		return;
	serve();
	pause();
}

static void end_peer(void)
{
	MUST(kill(peer, SIGKILL));
	child_wait(peer);
	while (count)
		close(near[--count]);
}

static bool echo(int fd)
{
	static _Thread_local char bytes[65536];
	const ssize_t size = read(fd, bytes, sizeof(bytes));

	return size > 0 && write(fd, bytes, (size_t)size) == size;
}

static void echo_in_turn(void)
{
	for (size_t i = 0; echo(far[i]);)
		i = (i + 1) % count;
}

static void ask(int fd)
{
	char byte = 0;

	CHECK_EQ(write(fd, &byte, 1), 1);
	CHECK_EQ(read(fd, &byte, 1), 1);
}

static void ask_all(void)
{
	char byte = 0;

	for (size_t i = 0; i < count; i++)
		CHECK_EQ(write(near[i], &byte, 1), 1);
	for (size_t i = 0; i < count; i++)
		CHECK_EQ(read(near[i], &byte, 1), 1);
}

/* A figure of Shunt's means nothing for connections that are on the kernel. */
static void make_fast(void)
{
	for (size_t i = 0; i < count && shunt_is_loaded(); i++)
		for (int round = 0; !status_of(near[i]).send_path; round++) {
			CHECK(round < 100 * WARM_ROUNDS);
			ask_all();
			usleep(1000);
		}
}

static void fork_and_wait(void)
{
	const pid_t child = MUST(fork());

	if (!child)
		_exit(0);
	child_wait(child);
}

static void spawn(void)
{
	/* NOLINTNEXTLINE(cert-env33-c) */
	CHECK_EQ(system("true"), 0);
}

static void pass_socket(void)
{
	int channel[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	net_send_descriptor(channel[0], near[0]);
	close(net_receive_descriptor(channel[1]));
	close(channel[0]);
	close(channel[1]);
}

static void time_step(const char *title, void (*step)(void))
{
	double times[REPEATS], after[REPEATS];

	for (size_t i = 0; i < REPEATS; i++) {
		double start;

		make_fast();
		start = measure_now();
		step();
		times[i] = measure_now() - start;
		start = measure_cpu(0);
		ask_all();
		after[i] = measure_cpu(0) - start;
	}
	printf("%s beside %zu, ms\t%.2f\n", title, count, measure_median(times, REPEATS) * 1e3);
	printf("  CPU for the next request on each, us\t%.1f\n",
	       measure_median(after, REPEATS) * 1e6 / (double)count);
}

static void spawns(size_t connections)
{
	start_peer(connections, echo_in_turn);
	time_step("fork and wait", fork_and_wait);
	time_step("system(), inheriting all,", spawn);
	for (size_t i = 0; i < count; i++)
		MUST(fcntl(near[i], F_SETFD, FD_CLOEXEC));
	time_step("system(), inheriting none,", spawn);
	time_step("passing one socket", pass_socket);
	end_peer();
}

static void *echo_one(void *fd)
{
	while (echo(*(const int *)fd))
		continue;
	return NULL;
}

static void echo_by_thread(void)
{
	for (size_t i = 0; i < count; i++)
		CHECK_EQ(pthread_create(&(pthread_t){ 0 }, NULL, echo_one, &far[i]), 0);
}

static void *echo_events(void *set)
{
	for (struct epoll_event event; epoll_wait(*(const int *)set, &event, 1, -1) == 1;)
		echo(far[0]);
	return NULL;
}

static void echo_by_pool(void)
{
	static int set;

	set = MUST(epoll_create1(0));
	net_set_blocking(far[0], false);
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, far[0],
		       &(struct epoll_event){ EPOLLIN | EPOLLET, { 0 } }));
	for (int i = 0; i < 64; i++)
		CHECK_EQ(pthread_create(&(pthread_t){ 0 }, NULL, echo_events, &set), 0);
}

/* The pauses let every thread of the peer go to sleep. */
static void trickle(const char *title)
{
	const size_t requests = 3000;
	double start;

	for (size_t i = 0; i < WARM_ROUNDS * count; i++)
		ask(near[i % count]);
	make_fast();
	start = measure_cpu(peer);
	for (size_t i = 0; i < requests; i++) {
		ask(near[i % count]);
		usleep(300);
	}
	printf("server's CPU a request, %s, us\t%.1f\n", title,
	       (measure_cpu(peer) - start) * 1e6 / (double)requests);
	end_peer();
}

static void start_udp_peer(size_t clients)
{
	const int server = net_socket(NET_IPV4, SOCK_DGRAM);
	struct net_address address = net_address_for(NET_IPV4, net_bind(server, NET_IPV4, 0));
	char byte;

	peer = MUST(fork());
	while (!peer) {
		MUST(recvfrom(server, &byte, 1, 0, &address.any, &address.size));
		MUST(sendto(server, &byte, 1, 0, &address.any, address.size));
	}
	close(server);
	for (count = 0; count < clients; count++) {
		near[count] = net_socket(NET_IPV4, SOCK_DGRAM);
		MUST(connect(near[count], &address.any, address.size));
	}
}

static void idle_memory(void)
{
	static char burst[1 << 20];

	start_peer(100, echo_by_thread);
	make_fast();
	for (size_t i = 0; i < count; i++) {
		CHECK_EQ(write(near[i], burst, sizeof(burst)), sizeof(burst));
		CHECK_EQ(recv(near[i], burst, sizeof(burst), MSG_WAITALL), sizeof(burst));
	}
	sleep(2);
	printf("a connection's rings 2 s after 1 MiB each way, KiB\t%zu\n",
	       rings_resident() / count / 1024);
	end_peer();
}

static void short_connections(int requests)
{
	const int connections = 20000 / (requests + 10), listener = net_listen(NET_IPV4);
	const uint16_t port = net_port(listener);
	double start;

	peer = MUST(fork());
	while (!peer) {
		int fd = net_accept(listener);

		echo_one(&fd);
		close(fd);
	}
	close(listener);
	start = cpu_of_both();
	for (int i = 0; i < connections; i++) {
		const int fd = net_connect(NET_IPV4, port);

		for (int request = 0; request < requests; request++)
			ask(fd);
		close(fd);
	}
	printf("both ends' CPU for a connection of %d requests, us\t%.0f\n", requests,
	       (cpu_of_both() - start) * 1e6 / connections);
	end_peer();
}

int main(void)
{
	static const int lengths[] = { 1, 5, 10, 20, 100 };

	setlinebuf(stdout);
	idle_memory();
	start_peer(1, echo_by_pool);
	trickle("64 threads on one epoll set");
	start_peer(500, echo_by_thread);
	trickle("500 reader threads");
	start_udp_peer(30);
	trickle("30 slow UDP clients");
	for (size_t i = 0; i < sizeof(lengths) / sizeof(lengths[0]); i++)
		short_connections(lengths[i]);
	spawns(10);
	spawns(MOST);
	return 0;
}

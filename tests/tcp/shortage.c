/* Whichever resource Shunt is refused, a connection loses nothing, and later ones go fast. */
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness/harness.h"

#define SIZE 100
#define ROUNDS 40

static struct end client, server;

static void connect_in_shortage(void)
{
	int listener;

	ends_init(&client, &server);
	shortage_start();
	listener = net_listen(NET_IPV4);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	server.fd = net_accept(listener);
}

/* A limit on rounds, since there may never be a fast path. */
static void try_for_upgrade(void (*round)(void))
{
	struct shunt_status status = { 0 };

	for (int i = 0; i < ROUNDS && !(status.send_path && status.receive_path); i++) {
		round();
		shunt_query(client.fd, &status);
		if (test_path() == SHUNT_PATH_RDMA)
			usleep(100000);
	}
	round();
	round();
}

static void exchange(void)
{
	ends_exchange(&client, &server);
}

static void finish(void)
{
	end_send(&client, SIZE);
	end_close(&client);
	end_receive_to_eof(&server);
	end_close(&server);
}

/* They prove the path. If they were refused, they come a second later. */
static void await_counters(void)
{
	while (test_has_shunt() &&
	       !(status_of(client.fd).fast_bytes_sent && status_of(server.fd).fast_bytes_sent)) {
		exchange();
		usleep(5000);
	}
}

static void connect_again(void)
{
	ends_connect(&client, &server);
	await_counters();
	ends_make_fast(&client, &server);
	ends_check_fast(&client, &server);
}

static int set;

static void exchange_through_waits(void)
{
	struct epoll_event event;

	CHECK_EQ(epoll_wait(set, &event, 1, 1), 0);
	end_send(&client, SIZE);
	CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
	CHECK_EQ(event.events, EPOLLIN);
	end_receive(&server, SIZE);
	end_send(&server, SIZE);
	CHECK_EQ(net_await(client.fd, POLLIN), POLLIN);
	end_receive(&client, SIZE);
}

static void wait_in_epoll_and_poll(void)
{
	struct epoll_event event = { .events = EPOLLIN };

	connect_in_shortage();
	set = MUST(epoll_create1(0));
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, server.fd, &event));
	try_for_upgrade(exchange_through_waits);
	status_check_reason_is_not(server.fd, "stdio");
	finish();
}

TEST_IN_C(ShmShortage, InAnUpgradeAndInWaits)
{
	shortage_sweep(wait_in_epoll_and_poll, connect_again);
}

static void work_in_place(void)
{
	char spare[SIZE], other[SIZE];
	const void *data;
	void *room;

	connect_in_shortage();
	try_for_upgrade(exchange);
	room = shunt_reserve(client.fd, spare, SIZE);
	end_prepare(&client, room, SIZE);
	CHECK_EQ(shunt_commit(client.fd, room, spare, SIZE, 0), SIZE);
	end_sent(&client, SIZE);
	CHECK_EQ(shunt_receive(server.fd, &data, other, SIZE, MSG_WAITALL), SIZE);
	end_received(&server, data, SIZE);
	/* Reading on before the release takes a copy, and the release says if there was none. */
	exchange();
	CHECK(!shunt_release(server.fd, data) || errno == ENOMEM);
	finish();
}

TEST_IN_C(ShmShortage, InPlace)
{
	shortage_sweep(work_in_place, connect_again);
}

static void share_unread_bytes(void)
{
	pid_t child;

	connect_in_shortage();
	try_for_upgrade(exchange);
	end_send(&client, 3 * SIZE);
	child = MUST(fork());
	if (!child) {
		end_receive(&server, SIZE);
		end_send(&server, SIZE);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	end_receive(&client, SIZE);
	end_receive(&server, SIZE);
	/* It gives the link up for good, and keeps the ring. */
	net_set_option(server.fd, SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);
	end_receive(&server, SIZE);
	exchange();
	finish();
}

TEST_IN_C(ShmShortage, WithBytesLeftInTheRing)
{
	shortage_sweep(share_unread_bytes, connect_again);
}

/* Under a limit of 0 on file sizes the sockets get no record, and upgrade before the next try. */
TEST_IN_C(ShmShortage, OfCountersLeavesNoWrongPathInThem)
{
	struct stage *stage = stage_new();
	const pid_t child = MUST(fork());
	char command[PATH_MAX + 64], output[16384];
	struct rlimit limit;
	FILE *pipe;

	if (!child) {
		MUST(getrlimit(RLIMIT_FSIZE, &limit));
		MUST(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 0, limit.rlim_max }));
		ends_connect(&client, &server);
		MUST(setrlimit(RLIMIT_FSIZE, &limit));
		await_counters();
		stage_reach(stage, 1);
		stage_await(stage, 2);
		_exit(0);
	}
	stage_await(stage, 1);
	snprintf(command, sizeof(command), "LD_PRELOAD= '%s' stat --json %d 2>&1",
		 test_file("../shunt"), child);
	pipe = popen(command, "r");
	CHECK(pipe);
	output[fread(output, 1, sizeof(output) - 1, pipe)] = '\0';
	pclose(pipe);
	CHECK_EQ(strstr(output, "\"rx_path\":\"shm\",\"tx_path\":\"shm\"") != NULL,
		 test_has_shunt());
	stage_reach(stage, 2);
	CHECK_EQ(child_wait(child), 0);
}

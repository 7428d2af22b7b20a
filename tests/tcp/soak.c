/*
 * Churns connections through upgrades, seals, forks, hand-offs and killed peers, and prints what
 * the process holds as it goes. Whatever can be counted exactly must end where it began.
 *
 *   SHUNT_TEST_SECONDS   how long to run   5
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "harness/harness.h"

#define REPORTS 10

struct holdings {
	long kibibytes;
	size_t mappings, descriptors, queue_pairs;
};

static size_t count_lines(FILE *stream, const char *with)
{
	char line[512];
	size_t count = 0;

	CHECK(stream);
	while (fgets(line, sizeof(line), stream))
		count += strstr(line, with) != NULL;
	return count;
}

static struct holdings take_stock(void)
{
	FILE *stream = fopen("/proc/self/maps", "r");
	struct holdings holdings = { process_status("RssAnon") + process_status("RssShmem"),
				     count_lines(stream, ""), folder_size("/proc/self/fd"), 0 };

	fclose(stream);
	if (test_path() == SHUNT_PATH_RDMA) {
		/* NOLINTNEXTLINE(cert-env33-c): a fixed command. */
		stream = popen("rdma resource show qp", "r");
		holdings.queue_pairs = count_lines(stream, "type RC");
		pclose(stream);
	}
	return holdings;
}

static void fork_with_bytes_unread(struct end *client, struct end *server)
{
	pid_t child;

	end_deliver(client, server, 500);
	child = MUST(fork());
	if (!child) {
		end_receive(server, 200);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	end_receive(server, 300);
}

static void spawn_with_bytes_unread(struct end *client, struct end *server)
{
	end_deliver(client, server, 500);
	CHECK_EQ(child_wait(peer_start(PEER_PLAIN, "use %d close", server->fd)), 0);
	end_receive(server, 500);
}

static void seal_in_mid_stream(struct end *client, struct end *server)
{
	end_send(client, 3000);
	MUST(shunt_seal(server->fd));
	end_send(client, 3000);
	end_receive(server, 6000);
}

static void overfill(struct end *client, struct end *server)
{
	end_receive(server, end_fill(client));
}

static void watch_and_duplicate(struct end *client, struct end *server)
{
	const int set = MUST(epoll_create1(0)), copy = MUST(dup(server->fd));
	struct epoll_event event = { .events = EPOLLIN };

	MUST(epoll_ctl(set, EPOLL_CTL_ADD, copy, &event));
	close(server->fd);
	server->fd = copy;
	end_send(client, 100);
	CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
	end_receive(server, 100);
	close(set);
}

static void kill_a_peer(void)
{
	static struct sequence echoed;
	const int listener = net_listen(NET_IPV4);
	const pid_t peer = peer_start(PEER_SHUNT, "connect %d follow echo", net_port(listener));
	struct end own = { net_accept(listener), &echoed, &echoed };

	close(listener);
	end_make_fast(&own, true);
	end_send_fast(&own, 100);
	MUST(kill(peer, SIGKILL));
	CHECK_EQ(child_wait(peer), -SIGKILL);
	close(own.fd);
}

static void churn(struct end *client, struct end *server, unsigned int round)
{
	static void (*const events[])(struct end *, struct end *) = {
		fork_with_bytes_unread, spawn_with_bytes_unread, seal_in_mid_stream, overfill,
		watch_and_duplicate,
	};
	const size_t count = sizeof(events) / sizeof(events[0]);
	const int listener = net_listen(NET_IPV4);

	client->fd = net_connect(NET_IPV4, net_port(listener));
	server->fd = net_accept(listener);
	close(listener);
	ends_make_fast(client, server);
	events[round % count](client, server);
	ends_make_fast(client, server);
	close(client->fd), close(server->fd);
	if (round % count == 0)
		kill_a_peer();
}

TEST_IN_C(Soak, LeavesNothingBehind)
{
	const uint64_t step = test_number("SHUNT_TEST_SECONDS", 5) * 1000 / REPORTS;
	struct holdings first = { 0 }, now;
	struct end client, server;
	unsigned int round = 0;

	ends_init(&client, &server);
	while (round < 10)
		churn(&client, &server, round++);
	for (int report = 0; report <= REPORTS; report++) {
		const uint64_t end = time_now_ms() + (report ? step : 0);

		while (time_now_ms() < end)
			churn(&client, &server, round++);
		/* RDMA's thread frees a link a moment after its close. */
		AWAIT((now = take_stock(), !now.queue_pairs));
		first = report ? first : now;
		printf("%6u rounds %6ld KiB %3zu mappings %3zu descriptors %zu QPs\n", round,
		       now.kibibytes, now.mappings, now.descriptors, now.queue_pairs);
		fflush(stdout);
	}
	CHECK_EQ(now.mappings, first.mappings);
	CHECK_EQ(now.descriptors, first.descriptors);
}

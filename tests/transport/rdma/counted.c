/* The sends and receives that tests/transport/rdma/instructions counts. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "harness/harness.h"
#include "transport/rdma/stopped_clock.h"
#include "udp/rdma_group.h"

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#else
#define CALLGRIND_START_INSTRUMENTATION CHECK(!"built before valgrind was installed")
#endif

/* Of each kind of receive: twice the longest cycle of housekeeping. */
#define ROUNDS 32
/* Each turn of a spin makes callgrind write a file, so these are a few turns and many. */
#define SHORT_DELAY 5
#define LONG_DELAY 100
#define DELAY_UNIT_US 10000
/* Until a member no longer awaits RDMA's copies of what only the kernel brought at first. */
#define SETTLING_ROUNDS 100

/*
 * The first byte asks for a delay before the echo. The second says that its lease will last. The
 * third counts, so that none is taken for the mirrored copy of another.
 */
static char message[64];

/* The script knows these by name. */
ssize_t counted_send(int fd);
ssize_t counted_recv_spinning(int fd);
ssize_t counted_recv_late(int fd);

__attribute__((noinline)) ssize_t counted_send(int fd)
{
	const volatile ssize_t size = send(fd, message, sizeof(message), 0);

	return size;
}

__attribute__((noinline)) ssize_t counted_recv_spinning(int fd)
{
	const volatile ssize_t size = recv(fd, message, sizeof(message), 0);

	return size;
}

__attribute__((noinline)) ssize_t counted_recv_late(int fd)
{
	const volatile ssize_t size = recv(fd, message, sizeof(message), MSG_DONTWAIT);

	return size;
}

static bool is_udp;
/* Or 0 for unicast. */
static enum group_kind group_kind;

/* One socket, except with groups. */
struct duplex {
	int in, out;
};

static int connect_to_group(uint32_t number, int member)
{
	const struct pair pair = pair_for(group_of(group_kind, number), member);

	MUST(connect(pair.sender, &pair.to.any, pair.to.size));
	return pair.sender;
}

/* Leaves the clock stopped if the datagram went over RDMA. */
static bool send_on_lasting_lease(int fd)
{
	const uint64_t before = status_of(fd).fast_bytes_sent;

	clock_stop_for_all();
	CHECK_EQ(send(fd, message, sizeof(message), 0), sizeof(message));
	if (status_of(fd).fast_bytes_sent != before)
		return true;
	clock_restart();
	return false;
}

static struct duplex call_back(uint16_t port)
{
	const struct net_address address = net_address_for(NET_IPV4, port);
	struct end end, other;
	struct duplex duplex;

	if (!is_udp) {
		ends_init(&other, &end);
		end.fd = net_connect(NET_IPV4, port);
		end_make_fast(&end, false);
		return (struct duplex){ end.fd, end.fd };
	}
	if (group_kind) {
		duplex.in = member_of(group_of(group_kind, 2), port);
		duplex.out = connect_to_group(1, duplex.in);
	} else {
		duplex.in = duplex.out = net_socket(NET_IPV4, SOCK_DGRAM);
		MUST(connect(duplex.out, &address.any, address.size));
	}
	MUST(send(duplex.out, message, sizeof(message), 0));
	return duplex;
}

static void echo(struct duplex duplex)
{
	for (bool lasts = !is_udp;;) {
		/* On a stopped clock, a spin would never look at the kernel's socket. */
		while (is_udp && recv(duplex.in, NULL, 0, MSG_PEEK | MSG_DONTWAIT) < 0)
			usleep(1000);
		CHECK_EQ(recv(duplex.in, message, sizeof(message), 0), sizeof(message));
		usleep((useconds_t)message[0] * DELAY_UNIT_US);
		message[1] = lasts;
		message[2]++;
		if (lasts || !status_of(duplex.in).fast_bytes_received)
			CHECK_EQ(send(duplex.out, message, sizeof(message), 0), sizeof(message));
		else
			lasts = send_on_lasting_lease(duplex.out);
	}
}

/* It runs outside valgrind, and has a completion queue of its own. */
static pid_t start_echo(char **argv, uint16_t port)
{
	const pid_t child = MUST(fork());
	char text[8];

	if (child)
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	snprintf(text, sizeof(text), "%u", port);
	return MUST(execl(argv[0], argv[0], argv[1], text, NULL));
}

static struct duplex open_stream(char **argv, pid_t *child)
{
	const int listener = net_listen(NET_IPV4);
	struct end end, other;

	*child = start_echo(argv, net_port(listener));
	ends_init(&end, &other);
	end.fd = net_accept(listener);
	end_make_fast(&end, true);
	return (struct duplex){ end.fd, end.fd };
}

static struct duplex open_flow(char **argv, pid_t *child)
{
	const int in = group_kind ? member_of(group_of(group_kind, 1), 0)
				  : net_socket(NET_IPV4, SOCK_DGRAM);
	const int out = group_kind ? connect_to_group(2, in) : in;
	struct net_address peer = { .size = sizeof(peer.storage) };
	int settled = 0;

	MUST(fcntl(in, F_SETFD, FD_CLOEXEC));
	MUST(fcntl(out, F_SETFD, FD_CLOEXEC));
	if (!strcmp(argv[1], "queued"))
		net_set_option(in, SOL_IP, IP_RECVTTL, 1);
	*child = start_echo(argv, group_kind ? net_port(in) : net_bind(in, NET_IPV4, 0));
	MUST(recvfrom(in, message, sizeof(message), 0, &peer.any, &peer.size));
	if (!group_kind)
		MUST(connect(out, &peer.any, peer.size));
	for (bool lasts = false; !lasts; usleep(10000)) {
		if (message[1] && (!group_kind || ++settled > SETTLING_ROUNDS))
			lasts = send_on_lasting_lease(out);
		else
			MUST(send(out, message, sizeof(message), 0));
		MUST(recv(in, message, sizeof(message), 0));
	}
	return (struct duplex){ in, out };
}

static void send_fast(int fd, char delay)
{
	const uint64_t before = status_of(fd).fast_bytes_sent;

	message[0] = delay;
	CHECK_EQ(counted_send(fd), sizeof(message));
	CHECK_EQ(status_of(fd).fast_bytes_sent - before, sizeof(message));
}

static void count(struct duplex duplex)
{
	if (!is_udp)
		clock_stop();
	/* Only now, since no lease would outlast the files that callgrind writes. */
	CALLGRIND_START_INSTRUMENTATION;
	/* This one does the last upkeep. */
	CHECK_EQ(send(duplex.out, message, sizeof(message), 0), sizeof(message));
	CHECK_EQ(recv(duplex.in, message, sizeof(message), 0), sizeof(message));
	for (int round = 0; round < ROUNDS; round++) {
		send_fast(duplex.out, round < ROUNDS / 2 ? SHORT_DELAY : LONG_DELAY);
		CHECK_EQ(counted_recv_spinning(duplex.in), sizeof(message));
	}
	for (int round = 0; round < 2 * ROUNDS; round++) {
		/* While it sleeps, shunt-rdma would take a datagram's completion. */
		const bool polls = is_udp || round >= ROUNDS;

		/* Late enough that the send's own checks do not take the reply. */
		send_fast(duplex.out, 4 * SHORT_DELAY);
		while (counted_recv_late(duplex.in) < 0)
			usleep(polls ? 0 : 6 * SHORT_DELAY * DELAY_UNIT_US);
	}
	clock_restart();
}

/* counted tcp|udp|group|mirrored|queued */
int main(int argc, char **argv)
{
	pid_t child;

	CHECK(argc > 1);
	is_udp = strcmp(argv[1], "tcp") != 0;
	if (!strcmp(argv[1], "group"))
		group_kind = DIRECT;
	if (!strcmp(argv[1], "mirrored"))
		group_kind = MIRRORED;
	if (argc > 2) {
		echo(call_back((uint16_t)strtoul(argv[2], NULL, 10)));
		return 0;
	}
	count((is_udp ? open_flow : open_stream)(argv, &child));
	kill(child, SIGKILL);
	return child_wait(child) != -SIGKILL;
}

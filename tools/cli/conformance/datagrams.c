/* The checks of UDP on UD. A fabric may lose a datagram, so each has a few attempts. */
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "check.h"

#define LARGEST 65507
#define SMALL 64
#define ATTEMPTS 5
#define WAIT_MILLISECONDS 1000

struct feed {
	int fd;
	bool sends;
	struct endpoint to;
	unsigned int repeats;
};

/* On both sides of one packet, and of an inline one, for each MTU and for groups. */
static const uint16_t sizes[] = { 0,	1,    SMALL, 65,   156,	 157,  976,  977,  992,	 993,
				  1316, 1472, 1488,  1489, 2016, 2017, 4064, 4065, 8972, LARGEST };

static int open_at(struct endpoint *local)
{
	const int room = 4 * LARGEST;
	struct sockaddr_storage address;
	socklen_t size = endpoint_to_sockaddr(local, &address);
	const int fd = (int)check_must(socket(address.ss_family, SOCK_DGRAM, 0), "make a socket");

	setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &room, sizeof(room));
	/* The TCP port's number, if it is free, so that firewalls need only one. */
	if (bind(fd, (const struct sockaddr *)&address, size)) {
		local->port = 0;
		endpoint_to_sockaddr(local, &address);
		check_must(bind(fd, (const struct sockaddr *)&address, size), "bind");
	}
	getsockname(fd, (struct sockaddr *)&address, &size);
	endpoint_from_sockaddr(local, (const struct sockaddr *)&address, size);
	return fd;
}

static struct feed open_feed(bool sends, bool is_group)
{
	struct feed feed = { .sends = sends, .to = is_group ? check.group : check.peer };
	struct endpoint local = is_group && !sends ? check.group : check.own;
	struct ip_mreq request;

	memcpy(&request.imr_multiaddr, check.group.address + 12, sizeof(request.imr_multiaddr));
	memcpy(&request.imr_interface, check.own.address + 12, sizeof(request.imr_interface));
	local.port = sends ? 0 : check.port;
	feed.fd = open_at(&local);
	if (is_group && sends)
		check_must(setsockopt(feed.fd, SOL_IP, IP_MULTICAST_IF, &request.imr_interface,
				      sizeof(request.imr_interface)),
			   "choose the interface");
	else if (is_group)
		check_must(
			setsockopt(feed.fd, SOL_IP, IP_ADD_MEMBERSHIP, &request, sizeof(request)),
			"join the group");
	feed.to.port = (uint16_t)check_trade(local.port);
	return feed;
}

/* Passes over those of earlier attempts that come late. */
static bool receive(int fd, size_t size)
{
	static uint8_t bytes[LARGEST];

	while (poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, WAIT_MILLISECONDS) > 0) {
		const size_t got = (size_t)check_must(recv(fd, bytes, sizeof(bytes), 0), "receive");

		for (size_t i = 0; i < got; i++)
			if (bytes[i] != check_byte(got * LARGEST + i))
				check_end(RESULT_FAIL, "a datagram of %zu bytes arrived damaged",
					  got);
		if (got == size)
			return true;
	}
	return false;
}

enum passage {
	LOST,
	BY_KERNEL,
	BY_RDMA
};

static enum passage pass_one(const struct feed *feed, size_t size)
{
	static uint8_t bytes[LARGEST];
	const struct shunt_status before = check_status(feed->fd);
	struct sockaddr_storage address;
	const socklen_t address_size = endpoint_to_sockaddr(&feed->to, &address);
	struct shunt_status after;
	enum passage passage = LOST;

	for (size_t i = 0; i < size; i++)
		bytes[i] = check_byte(size * LARGEST + i);
	if (feed->sends)
		check_must(sendto(feed->fd, bytes, size, 0, (const struct sockaddr *)&address,
				  address_size),
			   "send");
	if (feed->sends || receive(feed->fd, size)) {
		after = check_status(feed->fd);
		passage = (feed->sends ? after.send_path : after.receive_path) == SHUNT_PATH_RDMA &&
					  after.fast_bytes_sent + after.fast_bytes_received >=
						  before.fast_bytes_sent +
							  before.fast_bytes_received + size
				  ? BY_RDMA
				  : BY_KERNEL;
	}
	return (enum passage)min_u64(passage, check_trade(passage));
}

static void make_fast(const struct feed *feed)
{
	unsigned int losses = 0;

	for (const uint64_t since = clock_now();; check_await_upgrade(feed->fd, since)) {
		const enum passage passage = pass_one(feed, SMALL);

		if (passage == BY_RDMA)
			return;
		losses = passage == LOST ? losses + 1 : 0;
		if (losses == ATTEMPTS)
			check_end(RESULT_FAIL,
				  "nothing arrives at the %s; do firewalls and switches pass it?",
				  feed->sends == check.is_server ? "client" : "listener");
	}
}

static void pass_every_size(struct feed *feed)
{
	make_fast(feed);
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		for (int attempt = 1;; attempt++, feed->repeats++) {
			const enum passage passage = pass_one(feed, sizes[i]);

			if (passage == BY_RDMA)
				break;
			if (attempt == ATTEMPTS)
				check_end(RESULT_FAIL, "datagrams of %u bytes %s", sizes[i],
					  passage == LOST
						  ? "are lost; is the MTU the same all the way?"
						  : "go through the kernel");
			if (passage == BY_KERNEL)
				make_fast(feed);
		}
	}
}

static _Noreturn void verify_both_ways(bool is_group)
{
	unsigned int repeats = 0;

	for (int turn = 0; turn < 2; turn++) {
		struct feed feed = open_feed(turn == check.is_server, is_group);

		pass_every_size(&feed);
		repeats += feed.repeats;
		close(feed.fd);
	}
	check_end(RESULT_PASS, "%zu sizes from 0 to %u bytes, each way; %u sent again",
		  ARRAY_SIZE(sizes), LARGEST, repeats);
}

void verify_ud_sizes(void)
{
	verify_both_ways(false);
}

void verify_multicast(void)
{
	if (!endpoint_is_ipv4(&check.own))
		check_end(RESULT_UNSUPPORTED, "groups on RDMA are IPv4 only");
	verify_both_ways(true);
}

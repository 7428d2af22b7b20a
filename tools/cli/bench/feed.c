/* Datagrams one way on one host: multicast, fanout and video. The receiver answers by the board. */
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <sys/time.h>
#include <unistd.h>

#include "../cli.h"
#include "address.h"
#include "talk.h"

/* For video as much as the host allows, which is what such programs ask for. */
#define VIDEO_BUFFER (64 * (int)MIB)
#define MEMBER_BUFFER (256 * (int)KIB)
/* Sent before measuring, so that no page of a group's ring is touched for the first time. */
#define LAP_SIZE (2 * MIB)
/* The kernel charges a datagram at most this. */
#define CHARGE(size) (2 * (size) + KIB)
#define MAX_BURST 1024
#define BURSTS_IN_FLIGHT 4
/* A raw 1080p frame, at 10 bits in 4:2:2, with RTP's headers. */
#define FRAME_SIZE ((size_t)3765 * 1400)
#define MAX_SEGMENTS 64
/* Lets the member wait again before the next datagram. */
#define PAUSE (5 * MICROSECOND)
#define MIN_UPGRADE_BURSTS 16
#define UPGRADE_PAUSE_MICROSECONDS 200

struct feed {
	struct worker *worker;
	struct board *board;
	int fds[MAX_MEMBERS];
	size_t count, size;
	uint64_t number, burst;
	uint8_t *bytes; /* a frame's, for video */
	size_t room;
};

static void set_option(int fd, int level, int name, int value)
{
	worker_check(setsockopt(fd, level, name, &value, sizeof(value)), "set a socket option");
}

static struct feed feed_make(struct worker *worker)
{
	const struct orders *orders = &worker->orders;
	struct feed feed = { .worker = worker,
			     .board = worker->board,
			     .count = max_u64(orders->members, 1),
			     .size = orders->trial.size };

	feed.room = orders->is_server || orders->trial.test != TEST_VIDEO ? 64 * KIB
									  : FRAME_SIZE + feed.size;
	feed.bytes = worker_allocate(feed.room);
	return feed;
}

static void choose_burst(struct feed *feed)
{
	const uint64_t fit = feed->board->buffer / CHARGE(feed->size) / BURSTS_IN_FLIGHT;

	if (feed->worker->orders.trial.test == TEST_VIDEO)
		feed->burst = (FRAME_SIZE + feed->size - 1) / feed->size;
	else if (feed->worker->orders.trial.test == TEST_FANOUT)
		feed->burst = min_u64(max_u64(fit, 1), MAX_BURST);
	else
		feed->burst = 1;
}

static struct sockaddr_in address_of(const struct orders *orders, uint16_t port)
{
	return (struct sockaddr_in){
		.sin_family = AF_INET,
		.sin_port = htons(port),
		.sin_addr.s_addr = orders->members ? inet_addr(FEED_GROUP) : htonl(INADDR_LOOPBACK),
	};
}

static int open_receiver(struct worker *worker)
{
	const struct timeval loss_time = { .tv_usec = LOSS_MILLISECONDS * 1000 };
	const struct orders *orders = &worker->orders;
	const struct sockaddr_in address =
		address_of(orders, (uint16_t)worker->outcome.ports[PROTOCOL_UDP]);
	const struct ip_mreq membership = { address.sin_addr, { htonl(INADDR_LOOPBACK) } };
	const int fd = worker_check(socket(AF_INET, SOCK_DGRAM, 0), "open a socket");
	struct sockaddr_storage bound;

	set_option(fd, SOL_SOCKET, SO_RCVBUF, orders->members ? MEMBER_BUFFER : VIDEO_BUFFER);
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &loss_time, sizeof(loss_time));
	/* The first sets it only afterwards, lest the kernel pick a port that others share. */
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, address.sin_port != 0);
	worker_check(bind(fd, (const struct sockaddr *)&address, sizeof(address)), "bind");
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (orders->members)
		worker_check(
			setsockopt(fd, SOL_IP, IP_ADD_MEMBERSHIP, &membership, sizeof(membership)),
			"join " FEED_GROUP);
	if (orders->is_segmented)
		set_option(fd, SOL_UDP, UDP_GRO, 1);
	bound = address_of_socket(fd, false);
	worker->outcome.ports[PROTOCOL_UDP] = address_port(&bound);
	return fd;
}

/* Returns how many datagrams of the next burst came, and the header of the last. */
static uint64_t read_burst(const struct feed *feed, int fd, uint64_t *header)
{
	const uint64_t end = feed->number + feed->burst;
	uint64_t count = 0;

	do {
		const ssize_t size = recv(fd, feed->bytes, feed->room, 0);

		if (unlikely(size < 0) && errno == EAGAIN && count)
			break;
		if (unlikely(size < 0) && errno != EAGAIN && errno != EINTR)
			talk_fail(size, "receive");
		if (unlikely(size < (ssize_t)feed->size))
			continue;
		memcpy(header, feed->bytes + (size_t)size - feed->size, sizeof(*header));
		count += (size_t)size == feed->size ? 1 : (size_t)size / feed->size;
	} while (!count || header_number(*header) < end);
	return count;
}

static void post_paths(const struct feed *feed)
{
	struct shunt_status status;
	uint64_t fast = 0;

	for (size_t i = 0; i < feed->count && !shunt_query(feed->fds[i], &status); i++) {
		fast += status.receive_path != SHUNT_PATH_KERNEL;
		feed->board->reason = reason_named(status.reason);
	}
	feed->board->fast_sockets = fast;
}

static uint64_t count_fast_bytes(const struct feed *feed)
{
	struct shunt_status status;
	uint64_t bytes = 0;

	for (size_t i = 0; i < feed->count && !shunt_query(feed->fds[i], &status); i++)
		bytes += status.fast_bytes_received;
	return bytes;
}

/* Of the members, the one that lost the most counts. A frame counts only if it is whole. */
static void receive_feed(struct feed *feed)
{
	struct worker *worker = feed->worker;
	uint64_t header = 0, received = 0, datagrams = 0, fast_before = 0;

	while (header_kind(header) != KIND_END) {
		uint64_t least = feed->burst, all = 0;

		for (size_t i = 0; i < feed->count; i++) {
			const uint64_t count = read_burst(feed, feed->fds[i], &header);

			least = min_u64(least, count);
			all += count;
		}
		store_relaxed(&feed->board->read_at, clock_now());
		if (header_kind(header) == KIND_PING) {
			post_paths(feed);
		} else if (header_kind(header) == KIND_BEGIN) {
			worker_begin(worker, -1);
			fast_before = count_fast_bytes(feed);
			received = datagrams = 0;
		} else {
			received += least == feed->burst || worker->orders.members ? least : 0;
			datagrams += all;
		}
		store_release(&feed->board->read, feed->number += feed->burst);
	}
	worker->outcome.received = received;
	worker_end(worker, feed->fds[0]);
	worker->outcome.bytes = datagrams * feed->size;
	worker->outcome.fast_bytes = count_fast_bytes(feed) - fast_before;
	worker_report(worker, STAGE_DONE);
}

static void send_burst(struct feed *feed, enum kind kind)
{
	const struct orders *orders = &feed->worker->orders;
	const uint64_t batch =
		orders->is_segmented ? min_u64(MAX_DATAGRAM_SIZE / feed->size, MAX_SEGMENTS) : 1;
	const size_t stride = orders->trial.test == TEST_VIDEO ? feed->size : 0;
	uint8_t *next = feed->bytes;

	for (uint64_t left = feed->burst, count; (count = min_u64(left, batch)); left -= count) {
		const uint64_t header = header_make(kind, feed->number += count);

		memcpy(next + (count - 1) * stride, &header, sizeof(header));
		if (unlikely(send(feed->fds[0], next, count * feed->size, 0) < 0))
			talk_fail(-1, "send");
		next += count * stride;
	}
}

static void exchange(struct feed *feed, enum kind kind)
{
	worker_await_reader(feed->worker, feed->number);
	send_burst(feed, kind);
	worker_await_reader(feed->worker, feed->number);
}

static bool may_go_on(enum reason reason)
{
	return reason_may_pass(reason) || reason == REASON_NO_ANSWER;
}

static void await_upgrade(struct feed *feed)
{
	const uint64_t deadline = clock_now() + feed->worker->orders.trial.patience;
	struct shunt_status status;

	for (int bursts = 0; shunt_is_loaded() && clock_now() < deadline; bursts++) {
		exchange(feed, KIND_PING);
		worker_check(shunt_query(feed->fds[0], &status), "ask for the socket's path");
		if (bursts >= MIN_UPGRADE_BURSTS &&
		    ((status.send_path && feed->board->fast_sockets == feed->count) ||
		     !may_go_on(reason_named(status.reason)) ||
		     !may_go_on((enum reason)feed->board->reason)))
			return;
		usleep(UPGRADE_PAUSE_MICROSECONDS);
	}
}

static void send_for(struct feed *feed, uint64_t duration)
{
	struct worker *worker = feed->worker;
	const uint64_t test = worker->orders.trial.test, deadline = clock_now() + duration;
	const uint64_t ahead = test == TEST_FANOUT ? (BURSTS_IN_FLIGHT - 1) * feed->burst : 0;
	uint64_t before;

	do {
		before = clock_now();
		send_burst(feed, KIND_DATA);
		worker->outcome.sent += feed->burst;
		worker->outcome.send_time += clock_now() - before;
		worker_await_reader(feed->worker, feed->number - min_u64(ahead, feed->number));
		if (test != TEST_MULTICAST)
			continue;
		/* What is reported is half of a sample. */
		histogram_add(&worker->histogram, 2 * (feed->board->read_at - before));
		worker_spin_for(PAUSE);
	} while (before < deadline);
}

static void send_feed(struct feed *feed)
{
	struct worker *worker = feed->worker;
	const struct orders *orders = &worker->orders;
	const struct sockaddr_in address = address_of(orders, orders->ports[PROTOCOL_UDP]);
	const int fd = worker_check(socket(AF_INET, SOCK_DGRAM, 0), "open a socket");

	feed->fds[0] = fd;
	if (orders->members)
		set_option(fd, SOL_IP, IP_MULTICAST_IF, (int)htonl(INADDR_LOOPBACK));
	if (orders->is_segmented)
		set_option(fd, SOL_UDP, UDP_SEGMENT, (int)feed->size);
	worker_check(connect(fd, (const struct sockaddr *)&address, sizeof(address)), "connect");
	await_upgrade(feed);
	do
		send_for(feed, worker_warm_up_time(worker));
	while (shunt_is_loaded() && feed->board->fast_sockets &&
	       feed->number * feed->size < LAP_SIZE && orders->trial.test == TEST_FANOUT);
	exchange(feed, KIND_BEGIN);
	worker_begin(worker, fd);
	send_for(feed, orders->trial.time);
	send_burst(feed, KIND_END);
	worker->outcome.sent += feed->burst;
	worker_end(worker, fd);
}

void feed_run(struct worker *worker)
{
	struct feed feed = feed_make(worker);
	socklen_t size = sizeof(int);
	int buffer = 0;

	if (!worker->orders.is_server) {
		choose_burst(&feed);
		send_feed(&feed);
		return;
	}
	for (size_t i = 0; i < feed.count; i++)
		feed.fds[i] = open_receiver(worker);
	getsockopt(feed.fds[0], SOL_SOCKET, SO_RCVBUF, &buffer, &size);
	feed.board->buffer = (uint64_t)buffer;
	choose_burst(&feed);
	worker_report(worker, STAGE_READY);
	receive_feed(&feed);
}

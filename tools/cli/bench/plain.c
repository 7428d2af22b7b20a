/* Messages from a sender that never runs Shunt, timed up to the reader's return from recv. */
#include <arpa/inet.h>
#include <sys/epoll.h>

#include "address.h"
#include "talk.h"

/* Lets a reader that sleeps get to sleep before the next message. */
#define PAUSE (50 * MICROSECOND)

static struct in_addr ipv4_of(const struct sockaddr_storage *address)
{
	struct sockaddr_in ipv4;

	memcpy(&ipv4, address, sizeof(ipv4));
	return ipv4.sin_addr;
}

static int open_member(struct worker *worker)
{
	struct sockaddr_storage *address = &worker->orders.server;
	const struct sockaddr_in group = { .sin_family = AF_INET,
					   .sin_addr.s_addr = inet_addr(FEED_GROUP) };
	const struct ip_mreq membership = { group.sin_addr, ipv4_of(address) };
	int fd;

	memcpy(address, &group, sizeof(group));
	fd = talk_bind(worker, PROTOCOL_UDP);
	worker_check(setsockopt(fd, SOL_IP, IP_ADD_MEMBERSHIP, &membership, sizeof(membership)),
		     "join " FEED_GROUP);
	return fd;
}

static int open_publisher(const struct orders *orders)
{
	const struct sockaddr_in group = { .sin_family = AF_INET,
					   .sin_port = htons(orders->ports[PROTOCOL_UDP]),
					   .sin_addr.s_addr = inet_addr(FEED_GROUP) };
	const struct in_addr own = ipv4_of(&orders->client);
	const int fd = worker_check(socket(AF_INET, SOCK_DGRAM, 0), "open a socket");

	worker_check(setsockopt(fd, SOL_IP, IP_MULTICAST_IF, &own, sizeof(own)),
		     "choose the interface");
	worker_check(connect(fd, (const struct sockaddr *)&group, sizeof(group)), "connect");
	return fd;
}

static void read_messages(struct worker *worker, struct talk *talk)
{
	const struct orders *orders = &worker->orders;
	enum kind kind;

	if (orders->reader == READER_SPINNING || orders->trial.side == SIDE_FLOOR) {
		talk->receive_flags = MSG_DONTWAIT;
	} else if (orders->reader == READER_EPOLL) {
		talk->epoll = worker_check(epoll_create1(0), "make an epoll set");
		idle_set_add(talk->epoll, talk->fd);
	}
	do {
		const uint64_t header = talk_receive(talk);

		store_relaxed(&worker->board->read_at, clock_now());
		kind = header_kind(header);
		worker->outcome.received++;
		if (kind == KIND_BEGIN)
			worker_begin(worker, talk->fd);
		store_release(&worker->board->read, header_number(header));
	} while (kind != KIND_END);
	worker_end(worker, talk->fd);
	worker_report(worker, STAGE_DONE);
}

static void send_message(struct worker *worker, const struct talk *talk, enum kind kind)
{
	const uint64_t number = load_relaxed(&worker->board->read) + 1, before = clock_now();

	talk_send(talk, header_make(kind, number));
	worker_await_reader(worker, number);
	worker->outcome.sent++;
	/* What is reported is half of a sample. */
	if (kind == KIND_DATA)
		histogram_add(&worker->histogram, 2 * (worker->board->read_at - before));
	worker_spin_for(PAUSE);
}

static void send_for(struct worker *worker, const struct talk *talk, uint64_t duration)
{
	const uint64_t deadline = clock_now() + duration;

	do
		send_message(worker, talk, KIND_DATA);
	while (clock_now() < deadline);
}

void plain_run(struct worker *worker)
{
	const struct orders *orders = &worker->orders;
	const enum protocol protocol = (enum protocol)orders->trial.protocol;
	struct talk talk = talk_make(worker);

	if (orders->is_server) {
		talk.fd = orders->members ? open_member(worker) : talk_bind(worker, protocol);
		worker_report(worker, STAGE_READY);
		if (!talk.is_udp)
			talk.fd = talk_accept(orders, talk.fd);
		read_messages(worker, &talk);
		return;
	}
	talk.fd = orders->members ? open_publisher(orders) : talk_dial(orders, protocol);
	send_for(worker, &talk, worker_warm_up_time(worker));
	send_message(worker, &talk, KIND_BEGIN);
	worker_begin(worker, -1);
	send_for(worker, &talk, orders->trial.time);
	send_message(worker, &talk, KIND_END);
	worker_end(worker, -1);
}

/* The server's end of each socket test: it counts data, and echoes everything else. */
#include "address.h"
#include "talk.h"

/* The port is the last trial's too, so what is left of that one has to be passed over. */
static void connect_to_client(const struct orders *orders, const struct talk *talk)
{
	struct sockaddr_storage from = { 0 };
	uint64_t header = 0;
	socklen_t size;

	do {
		size = sizeof(from);
		worker_check((int)recvfrom(talk->fd, &header, sizeof(header), 0,
					   (struct sockaddr *)&from, &size),
			     "receive");
	} while (!address_same_host(&from, &orders->client) ||
		 header_kind(le64toh(header)) != KIND_PING);
	worker_check(connect(talk->fd, (struct sockaddr *)&from, size), "connect");
	talk_send(talk, le64toh(header));
}

/* Never returns, since over UDP the echo of the end may be lost and asked for again. */
static void serve_messages(struct worker *worker, struct talk *talk)
{
	uint64_t received = 0, last_number = 0;

	for (;;) {
		const uint64_t header = talk_receive(talk);
		const enum kind kind = header_kind(header);

		received++;
		if (unlikely(header_number(header) != ++last_number) && !talk->is_udp)
			worker_fail("a message arrived out of order");
		if (kind == KIND_DATA)
			continue;
		if (unlikely(kind == KIND_BEGIN)) {
			worker_begin(worker, talk->fd);
			received = 0;
			/* Being woken after each pause would hide what the sender's caches cost. */
			if (worker->orders.trial.test == TEST_COLD)
				talk->receive_flags = MSG_DONTWAIT;
		}
		if (unlikely(kind == KIND_END) && worker->outcome.stage != STAGE_DONE) {
			talk->receive_flags = 0;
			worker->outcome.received = received;
			worker_end(worker, talk->fd);
			worker->outcome.received--;
			worker_report(worker, STAGE_DONE);
			talk_send(talk, header);
			worker_measure_distance(worker);
			continue;
		}
		talk_send(talk, header);
	}
}

void server_run(struct worker *worker)
{
	const struct orders *orders = &worker->orders;
	const int listener = talk_bind(worker, PROTOCOL_TCP);
	struct talk talk = talk_make(worker);

	if (talk.is_udp)
		talk.fd = talk_bind(worker, PROTOCOL_UDP);
	worker_report(worker, STAGE_READY);
	if (test_is_visits(orders->trial.test)) {
		visits_serve(worker, &talk, listener);
		return;
	}
	if (orders->trial.test == TEST_EPOLL)
		talk.epoll = idle_set_make(worker, listener);
	if (talk.is_udp)
		connect_to_client(orders, &talk);
	else
		talk.fd = talk_accept(orders, listener);
	if (talk.epoll >= 0)
		idle_set_add(talk.epoll, talk.fd);
	if (orders->trial.test == TEST_POLLING)
		talk.receive_flags = MSG_DONTWAIT;
	serve_messages(worker, &talk);
}

/* The client's end of each socket test. It leads: upgrade, warm-up, begin, measure, end. */
#include <sys/time.h>
#include <unistd.h>

#include "../cli.h"
#include "talk.h"

#define SILENCE_LIMIT (10 * SECOND)
/* An offer may go unanswered merely because the peer's came late, so allow for a few more. */
#define PATIENCE_AFTER_SILENCE (8 * SECOND)
/* Enough traffic for each end to find its reason. */
#define MIN_UPGRADE_PINGS 16
/* Lets the thread that sets up RDMA run, since it shares this CPU. */
#define UPGRADE_PAUSE_MICROSECONDS 200
#define FIRST_END_WAIT (100 * MICROSECOND)
/* A stream reads the clock once in this many bytes, or messages if that is sooner. */
#define BYTES_PER_CLOCK (256 * KIB)
#define MESSAGES_PER_CLOCK 64
/* More than a core's own caches hold. */
#define OTHER_WORK_SIZE (4 * MIB)

struct client {
	struct talk talk;
	uint64_t number, last_header;
	volatile uint8_t *other_work;
};

static ALWAYS_INLINE void send_kind(struct client *client, enum kind kind)
{
	client->last_header = header_make(kind, ++client->number);
	talk_send(&client->talk, client->last_header);
}

static ALWAYS_INLINE void send_ping(void *context)
{
	send_kind(context, KIND_PING);
}

static ALWAYS_INLINE bool await_echo(void *context)
{
	struct client *client = context;

	for (;;) {
		const uint64_t header = talk_receive(&client->talk);

		if (unlikely(!header) && client->talk.is_udp) {
			client->talk.outcome->unanswered++;
			return false;
		}
		client->talk.outcome->received++;
		if (likely(header == client->last_header))
			return true;
		/* Over UDP it is the late echo of one that was given up. */
		if (!client->talk.is_udp)
			worker_fail("an echo differs from what was sent");
	}
}

static void check_silence(uint64_t since)
{
	if (clock_now() - since > SILENCE_LIMIT)
		worker_fail("no datagram comes back; let the UDP port through firewalls");
}

static void exchange(struct client *client, enum kind kind)
{
	const uint64_t started = clock_now();

	do {
		check_silence(started);
		send_kind(client, kind);
	} while (!await_echo(client));
}

/* A full queue may drop it, and the server's clock runs meanwhile, so it is repeated soon. */
static void end_datagram_stream(struct client *client)
{
	const uint64_t started = clock_now();

	for (uint64_t wait = FIRST_END_WAIT;; wait += wait / 2) {
		check_silence(started);
		send_kind(client, KIND_END);
		while (!await_input(client->talk.fd, -1, clock_now() + wait)) {
			const uint64_t header = talk_receive(&client->talk);

			client->talk.outcome->received += header != 0;
			if (header_kind(header) == KIND_END)
				return;
		}
	}
}

static void await_upgrade(struct client *client, uint64_t patience)
{
	uint64_t deadline = clock_now() + patience;
	struct shunt_status status;

	for (int i = 0; i < MIN_UPGRADE_PINGS; i++)
		exchange(client, KIND_PING);
	while (shunt_is_loaded() && !shunt_query(client->talk.fd, &status) &&
	       !(status.send_path && status.receive_path) && clock_now() < deadline) {
		const enum reason reason = reason_named(status.reason);

		if (reason == REASON_NO_ANSWER)
			deadline = min_u64(deadline, clock_now() + PATIENCE_AFTER_SILENCE);
		else if (!reason_may_pass(reason))
			return;
		usleep(UPGRADE_PAUSE_MICROSECONDS);
		exchange(client, KIND_PING);
	}
}

static void stream(struct client *client, uint64_t duration)
{
	const uint64_t deadline = clock_now() + duration;
	const size_t batch = min_size(BYTES_PER_CLOCK / client->talk.size + 1, MESSAGES_PER_CLOCK);

	do {
		for (size_t i = 0; i < batch; i++)
			send_kind(client, KIND_DATA);
	} while (clock_now() < deadline);
}

/* Reading the clock beforehand keeps its own cache misses out of the sample. */
static void time_cold_round_trips(struct worker *worker, struct client *client, uint64_t duration)
{
	const uint64_t deadline = clock_now() + duration;
	bool is_last;

	do {
		uint64_t before;

		for (size_t at = 0; at < OTHER_WORK_SIZE; at += 64)
			client->other_work[at]++;
		if (worker->orders.trial.side == SIDE_WARMED)
			shunt_warm(client->talk.fd, client->talk.size);
		is_last = clock_now() >= deadline;
		before = clock_now();
		send_ping(client);
		await_echo(client);
		histogram_add(&worker->histogram, clock_now() - before);
	} while (!is_last);
}

static void work(struct worker *worker, struct client *client, uint64_t duration)
{
	if (worker->orders.trial.test == TEST_COLD)
		time_cold_round_trips(worker, client, duration);
	else if (test_is_ping_pong(worker->orders.trial.test))
		time_round_trips(&worker->histogram, duration, client, send_ping, await_echo);
	else
		stream(client, duration);
}

static void measure_messages(struct worker *worker, struct client *client)
{
	const struct trial *trial = &worker->orders.trial;
	uint64_t number_before;

	if (trial->test == TEST_POLLING)
		client->talk.receive_flags = MSG_DONTWAIT;
	await_upgrade(client, trial->patience);
	work(worker, client, worker_warm_up_time(worker));
	exchange(client, KIND_BEGIN);
	worker_begin(worker, client->talk.fd);
	number_before = client->number;
	work(worker, client, trial->time);
	worker->outcome.sent = client->number - number_before;
	if (client->talk.is_udp)
		end_datagram_stream(client);
	else
		exchange(client, KIND_END);
	worker_end(worker, client->talk.fd);
	worker_measure_distance(worker);
}

void client_run(struct worker *worker)
{
	const struct timeval loss_time = { .tv_usec = LOSS_MILLISECONDS * 1000 };
	const struct orders *orders = &worker->orders;
	struct client client = { .talk = talk_make(worker) };
	struct talk *talk = &client.talk;

	if (test_is_visits(orders->trial.test)) {
		visits_make(worker, talk);
		return;
	}
	if (orders->trial.test == TEST_COLD)
		client.other_work = worker_allocate(OTHER_WORK_SIZE);
	if (orders->trial.test == TEST_EPOLL)
		talk->epoll = idle_set_make(worker, -1);
	talk->fd = talk_dial(orders, (enum protocol)orders->trial.protocol);
	if (talk->epoll >= 0)
		idle_set_add(talk->epoll, talk->fd);
	if (talk->is_udp) {
		talk->timeout = LOSS_MILLISECONDS;
		setsockopt(talk->fd, SOL_SOCKET, SO_RCVTIMEO, &loss_time, sizeof(loss_time));
	}
	measure_messages(worker, &client);
}

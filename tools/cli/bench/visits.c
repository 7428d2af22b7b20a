/* Both ends of the tests that make one connection after another: each is a visit. */
#include <unistd.h>

#include "talk.h"

#define SESSION_REQUESTS 10
#define OPENING_REQUESTS 20
#define OPENING_PAUSE_MICROSECONDS 1000
#define FIRST_PAUSE_MICROSECONDS 50000

static uint64_t count_requests(uint64_t test)
{
	if (test == TEST_SESSION)
		return SESSION_REQUESTS;
	return test == TEST_OPENING ? OPENING_REQUESTS : 1;
}

/* Where connections are counted, asking each would be measured too, so the last speaks for all. */
static void note_path(struct worker *worker, const struct talk *talk, enum kind kind)
{
	const uint64_t test = worker->orders.trial.test;
	const uint64_t fast_bytes = worker->outcome.fast_bytes;

	if (kind != (test_is_timed(test) ? KIND_DATA : KIND_END))
		return;
	worker_note_path(worker, talk->fd);
	worker->outcome.fast_bytes += fast_bytes;
	worker->outcome.bytes += count_requests(test) * talk->size;
}

static void request(const struct talk *talk, uint64_t header)
{
	talk_send(talk, header);
	if (talk_receive(talk) != header)
		worker_fail("an echo differs from what was sent");
}

static uint64_t time_request(const struct talk *talk, uint64_t header, useconds_t pause)
{
	uint64_t before;

	usleep(pause);
	/* Keeps the clock's own cache misses out of the sample. */
	clock_now();
	before = clock_now();
	request(talk, header);
	return clock_now() - before;
}

static void visit(struct worker *worker, struct talk *talk, enum kind kind)
{
	const uint64_t test = worker->orders.trial.test;
	const useconds_t pause =
		test == TEST_FIRST ? FIRST_PAUSE_MICROSECONDS : OPENING_PAUSE_MICROSECONDS;
	uint64_t slowest = 0;
	char extra;

	talk->fd = talk_dial(&worker->orders, PROTOCOL_TCP);
	for (uint64_t number = 0; number < count_requests(test); number++)
		if (test_is_timed(test) && kind != KIND_BEGIN && kind != KIND_END)
			slowest = max_u64(slowest,
					  time_request(talk, header_make(kind, number), pause));
		else
			request(talk, header_make(kind, number));
	/* What is reported is half of a sample. */
	if (slowest)
		histogram_add(&worker->histogram, 2 * slowest);
	note_path(worker, talk, kind);
	/* The server's close would otherwise compete with the last reply. */
	if (test_is_timed(test))
		shutdown(talk->fd, SHUT_WR);
	if (worker_check((int)recv(talk->fd, &extra, 1, 0), "receive"))
		worker_fail("more came back than was sent");
	close(talk->fd);
	worker->outcome.sent++;
}

static void visit_for(struct worker *worker, struct talk *talk, enum kind kind, uint64_t duration)
{
	const uint64_t deadline = clock_now() + duration;

	do
		visit(worker, talk, kind);
	while (clock_now() < deadline);
}

void visits_make(struct worker *worker, struct talk *talk)
{
	visit_for(worker, talk, KIND_PING, worker_warm_up_time(worker));
	visit(worker, talk, KIND_BEGIN);
	worker_begin(worker, -1);
	visit_for(worker, talk, KIND_DATA, worker->orders.trial.time);
	visit(worker, talk, KIND_END);
	worker_end(worker, -1);
}

/* It closes first, as a web server does, so that TIME_WAIT does not use up the client's ports. */
void visits_serve(struct worker *worker, struct talk *talk, int listener)
{
	const uint64_t test = worker->orders.trial.test;
	enum kind kind = KIND_NONE;

	while (kind != KIND_END) {
		char extra;

		talk->fd = talk_accept(&worker->orders, listener);
		for (uint64_t left = count_requests(test); left; left--) {
			const uint64_t header = talk_receive(talk);

			kind = header_kind(header);
			talk_send(talk, header);
		}
		note_path(worker, talk, kind);
		worker->outcome.received++;
		if (kind == KIND_BEGIN)
			worker_begin(worker, -1);
		if (kind == KIND_END)
			worker_end(worker, -1);
		if (test_is_timed(test))
			recv(talk->fd, &extra, 1, 0);
		close(talk->fd);
	}
	worker_report(worker, STAGE_DONE);
}

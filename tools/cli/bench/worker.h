/* A worker is this program, run again with or without the library, as one end of one trial. */
#pragma once

#include <sys/socket.h>

#include "histogram.h"
#include "shunt.h"
#include "trial.h"

/* The value is the descriptor of its channel to the process that started it. */
#define WORKER_VARIABLE "BENCH_WORKER_CHANNEL"

struct orders {
	struct trial trial;
	bool is_server;
	int cpu;
	bool shares_cpu;
	/* Of a feed. With no members it is unicast. */
	size_t members;
	bool is_segmented;
	/* The memory of a feed, or of the floor on one host; otherwise -1. */
	int line_fd;
	/* A server serves only this client's address. */
	struct sockaddr_storage client, server;
	/* A server takes a free port for each 0. */
	uint16_t ports[PROTOCOL_COUNT];
};

struct worker {
	struct orders orders;
	int channel;
	struct outcome outcome;
	/* The readings at the end of the warm-up. */
	uint64_t started, cpu_time_before, fast_bytes_before;
	struct histogram histogram;
};

_Noreturn void worker_main(int channel);
_Noreturn void worker_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Returns the result, or if that is negative fails with "cannot ACTION: cause". */
int worker_check(int result, const char *action);
/* Zeroed and faulted in. */
void *worker_allocate(size_t size) __attribute__((returns_nonnull));
void worker_report(struct worker *worker, enum stage stage);

/* These frame what is measured. `fd` is the socket whose path is to be proved, or -1. */
void worker_begin(struct worker *worker, int fd);
void worker_end(struct worker *worker, int fd);
void worker_note_path(struct worker *worker, int fd);

static inline uint64_t worker_warm_up_time(const struct worker *worker)
{
	return worker->orders.trial.time / 5;
}

/*
 * Every side's ping-pong. The clock is read once a round trip, just after the send, so that it and
 * the bookkeeping run while the message is on its way. `await_pong` is false if none came.
 */
static ALWAYS_INLINE void time_round_trips(struct histogram *histogram, uint64_t duration,
					   void *context, void (*send_ping)(void *),
					   bool (*await_pong)(void *))
{
	uint64_t before, deadline;

	send_ping(context);
	before = clock_now();
	deadline = before + duration;
	do {
		const bool answered = await_pong(context);
		uint64_t now;

		send_ping(context);
		now = clock_now();
		if (likely(answered))
			histogram_add(histogram, now - before);
		before = now;
	} while (before < deadline);
	await_pong(context);
}

void client_run(struct worker *worker);
void server_run(struct worker *worker);
void feed_run(struct worker *worker);
void floor_line_run(struct worker *worker);
void floor_verbs_run(struct worker *worker);

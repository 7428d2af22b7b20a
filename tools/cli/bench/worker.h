/* A worker is this program, run again with or without the library, as one end of one trial. */
#pragma once

#include <sys/socket.h>

#include "histogram.h"
#include "shunt.h"
#include "trial.h"
#include "veth.h"

/* The value is the descriptor of its channel to the process that started it. */
#define WORKER_VARIABLE "BENCH_WORKER_CHANNEL"
#define RECORDING_VARIABLE "SHUNT_CAPTURE_DIRECTORY"

struct orders {
	struct trial trial;
	bool is_server;
	int cpu, other_cpu;
	bool shares_cpu;
	/* Of a feed. With no members it is unicast. */
	size_t members;
	bool is_segmented;
	enum reader reader;
	/* On one host, the memory of their board; otherwise -1. */
	int board_fd;
	const struct veth *veth; /* to run at one end of, or NULL. Only for child_start() */
	/* A server serves only this client's address. */
	struct sockaddr_storage client, server;
	/* A server takes a free port for each 0. */
	uint16_t ports[PROTOCOL_COUNT];
};

/* What two workers on one host share, which costs every side the same. */
struct board {
	alignas(CACHE_LINE) _Atomic uint64_t rally;
	/* Of a feed: the number that every socket has got to, and when. */
	alignas(CACHE_LINE) _Atomic uint64_t read;
	_Atomic uint64_t read_at;
	alignas(CACHE_LINE) _Atomic uint64_t buffer; /* the receiver's SO_RCVBUF */
	_Atomic uint64_t fast_sockets, reason;
	alignas(CACHE_LINE) uint8_t rings[]; /* of SIDE_RING */
};

struct worker {
	struct orders orders;
	struct board *board; /* or NULL */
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
/* Both ends call it at the same point. */
void worker_measure_distance(struct worker *worker);
/* Until a feed's reader has got to that number. */
void worker_await_reader(const struct worker *worker, uint64_t number);
/* A pause that keeps the CPU, and its caches warm. */
void worker_spin_for(uint64_t duration);

static inline bool orders_want_shunt(const struct orders *orders)
{
	return side_is_preloaded(orders->trial.side) &&
	       (orders->trial.test != TEST_PLAIN || orders->is_server);
}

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
void capture_run(struct worker *worker);
void plain_run(struct worker *worker);
void floor_memory_run(struct worker *worker);
/* What the board's rings take, for messages of that size. */
size_t floor_ring_memory(size_t size);
void floor_verbs_run(struct worker *worker);

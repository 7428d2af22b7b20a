/*
 * The floors on one host, where two processes do nothing else: one cache line that they pass back
 * and forth, and a bare ring in each direction. The first also gives the distance between the CPUs.
 */
#include <string.h>

#include "worker.h"

#define DISTANCE_ROUND_TRIPS 256
#define DISTANCE_SAMPLES 8
#define SMALLEST_RING (8 * KIB)

/* The client writes the odd numbers, and the server the even ones. */
struct rally {
	_Atomic uint64_t *line;
	uint64_t awaited;
};

struct bare_ring {
	alignas(CACHE_LINE) _Atomic uint64_t tail;
	alignas(CACHE_LINE) _Atomic uint64_t head;
	alignas(CACHE_LINE) uint8_t bytes[];
};

/* With one message in flight there is always room, and none is cut by the ring's end. */
struct ring_end {
	struct bare_ring *out, *in;
	uint64_t sent, received;
	uint8_t *message, *next_out, *next_in;
	size_t size, capacity;
};

static size_t ring_capacity(size_t size)
{
	return (SMALLEST_RING + size - 1) / size * size;
}

static size_t ring_span(size_t size)
{
	return (sizeof(struct bare_ring) + ring_capacity(size) + CACHE_LINE - 1) &
	       -(size_t)CACHE_LINE;
}

size_t floor_ring_memory(size_t size)
{
	return 2 * ring_span(size);
}

static inline void send_number(void *context)
{
	struct rally *rally = context;

	store_release(rally->line, rally->awaited + 1);
	rally->awaited += 2;
}

static inline bool await_number(void *context)
{
	const struct rally *rally = context;

	while (load_acquire(rally->line) != rally->awaited)
		continue;
	return true;
}

static inline uint8_t *step(const struct ring_end *end, struct bare_ring *ring, uint8_t *place)
{
	return place + end->size == ring->bytes + end->capacity ? ring->bytes : place + end->size;
}

static inline void put_message(void *context)
{
	struct ring_end *end = context;

	memcpy(end->next_out, end->message, end->size);
	store_release(&end->out->tail, end->sent += end->size);
	end->next_out = step(end, end->out, end->next_out);
}

static inline bool take_message(void *context)
{
	struct ring_end *end = context;

	while (load_acquire(&end->in->tail) == end->received)
		continue;
	memcpy(end->message, end->next_in, end->size);
	store_release(&end->in->head, end->received += end->size);
	end->next_in = step(end, end->in, end->next_in);
	return true;
}

static struct rally rally_of(const struct worker *worker)
{
	return (struct rally){ &worker->board->rally, worker->orders.is_server };
}

/* The quickest of several samples, since an interrupt only ever adds. */
void worker_measure_distance(struct worker *worker)
{
	uint64_t least = UINT64_MAX;
	struct rally rally;

	if (!worker->board || worker->orders.shares_cpu)
		return;
	rally = rally_of(worker);
	for (int sample = 0; sample < DISTANCE_SAMPLES; sample++) {
		const uint64_t start = clock_now();

		for (int trip = 0; trip < DISTANCE_ROUND_TRIPS; trip++) {
			if (!worker->orders.is_server)
				send_number(&rally);
			await_number(&rally);
			if (worker->orders.is_server)
				send_number(&rally);
		}
		least = min_u64(least, clock_now() - start);
	}
	worker->outcome.distance = least / (UINT64_C(2) * DISTANCE_ROUND_TRIPS);
}

/* A server never returns. */
static ALWAYS_INLINE void run(struct worker *worker, void *context, void (*send)(void *),
			      bool (*await)(void *))
{
	if (worker->orders.is_server)
		while (await(context))
			send(context);
	time_round_trips(&worker->histogram, worker_warm_up_time(worker), context, send, await);
	worker_begin(worker, -1);
	time_round_trips(&worker->histogram, worker->orders.trial.time, context, send, await);
	worker_end(worker, -1);
}

static void run_ring(struct worker *worker)
{
	const size_t size = worker->orders.trial.size;
	uint8_t *memory = worker->board->rings;
	struct bare_ring *rings[] = { (void *)memory, (void *)(memory + ring_span(size)) };
	struct ring_end end = { .out = rings[worker->orders.is_server],
				.in = rings[!worker->orders.is_server],
				.message = worker_allocate(size),
				.size = size,
				.capacity = ring_capacity(size) };

	end.next_out = end.out->bytes;
	end.next_in = end.in->bytes;
	worker_measure_distance(worker);
	run(worker, &end, put_message, take_message);
}

void floor_memory_run(struct worker *worker)
{
	struct rally rally = rally_of(worker);

	if (worker->orders.is_server)
		worker_report(worker, STAGE_READY);
	if (worker->orders.trial.side == SIDE_RING)
		run_ring(worker);
	else
		run(worker, &rally, send_number, await_number);
}

#include "udp/queue.h"

/* A writer can keep changing its ring, which must not hold the reader for ever. */
#define MAX_SKIPS (DGRAM_RING_MAX_SIZE / sizeof(struct dgram_ring_record))
/* What arrives between two paced looks must be far from filling the queue. */
#define PACED_CAPACITY (128 * 1024)
#define READ_AHEAD 1024
/* What the writers may be ahead by, of which the kernel's would not be. */
#define MAX_LAG (256 * 1024)

bool queue_add(struct queue *queue, struct dgram_ring *ring, uint32_t limit)
{
	const uint32_t count = load_relaxed(&queue->count);

	if (count >= limit || !ring)
		return count < limit;
	queue->rings[count] = ring;
	store_release(&queue->count, count + 1);
	return true;
}

static void pass_drops(struct queue *queue, struct dgram_ring *ring, uint32_t drops)
{
	if ((int32_t)(drops - ring->drops_passed) <= 0)
		return;
	queue->drops_passed += drops - ring->drops_passed;
	ring->drops_passed = drops;
}

static uint32_t take_ring_drops(struct dgram_ring *ring)
{
	const uint32_t before = ring->drops_counted;

	ring->drops_counted = load_relaxed(&ring->control->drops);
	return ring->inherited ? 0 : ring->drops_counted - before;
}

struct dgram_ring *queue_remove_spent(struct queue *queue, bool all)
{
	const uint32_t count = load_relaxed(&queue->count);

	for (uint32_t i = 0; i < count; i++) {
		struct dgram_ring *ring = queue->rings[i];

		if (!all && !ring->broken &&
		    (dgram_ring_is_open(ring) || !dgram_ring_is_empty(ring)))
			continue;
		queue->drops_uncounted += take_ring_drops(ring);
		pass_drops(queue, ring, ring->drops_counted);
		queue->retired_edges += dgram_ring_end(ring);
		queue->rings[i] = queue->rings[count - 1];
		store_relaxed(&queue->count, count - 1);
		return ring;
	}
	return NULL;
}

static NOINLINE void break_ring(struct dgram_ring *ring, uint64_t head)
{
	/* Otherwise another process is reading too, and the bytes had been used again. */
	if (load_acquire(&ring->control->head) != head)
		return;
	ring->broken = true;
	dgram_ring_close(ring);
}

static ALWAYS_INLINE bool read_record(struct queued *queued, struct dgram_ring *ring, uint64_t head,
				      uint64_t position)
{
	uint64_t left = ring->known_end - position;

	if (!left || left > ring->size) {
		dgram_ring_prefetch(ring, position);
		ring->known_end = dgram_ring_end(ring);
		left = ring->known_end - position;
		/* The writer moves an empty ring's head on, and the tail after it. */
		if (unlikely(-left <= ring->size || load_relaxed(&ring->control->head) != head))
			left = 0;
	}
	if (!left || unlikely(ring->broken))
		return false;
	if (left > READ_AHEAD + CACHE_LINE)
		dgram_ring_prefetch(ring, position + READ_AHEAD);
	queued->ring = ring;
	queued->position = position;
	if (likely(left <= ring->size && position % sizeof(queued->record) == 0)) {
		memcpy(&queued->record, ring->data + dgram_ring_offset(ring, position),
		       sizeof(queued->record));
		/* What is checked must be the copy. */
		atomic_signal_fence(memory_order_seq_cst);
		queued->end = position + dgram_ring_record_size(ring, queued->record.size);
		if (likely(queued->record.size <= DATAGRAM_MAX_SIZE &&
			   queued->end - position <= left))
			return true;
	}
	break_ring(ring, head);
	return false;
}

static ALWAYS_INLINE bool find_oldest(const struct queue *queue, struct queued *oldest,
				      bool unvetted)
{
	bool found = false;

	if (likely(load_acquire(&queue->count) == 1) && !unvetted) {
		const uint64_t head = load_acquire(&queue->rings[0]->control->head);

		return read_record(oldest, queue->rings[0], head, head);
	}
	queue_for_each(ring, queue) {
		const uint64_t head = load_acquire(&ring->control->head);
		struct queued first;

		/* Its writer may have started it from the first page again. */
		if (unvetted && (int64_t)(head - ring->vetted) > 0)
			ring->vetted = head;
		if (ring->stuck || dgram_ring_end(ring) == head ||
		    !read_record(&first, ring, head, unvetted ? ring->vetted : head))
			continue;
		if (!found || first.record.time < oldest->record.time)
			*oldest = first;
		found = true;
	}
	return found;
}

static NOINLINE void vet_one_by_one(const struct queue *queue, uint32_t capacity, uint64_t charged)
{
	struct queued next;

	for (size_t i = 0; i < MAX_SKIPS && find_oldest(queue, &next, true); i++) {
		struct dgram_ring *ring = next.ring;
		const uint32_t size = dgram_ring_record_size(ring, next.record.size);

		ring->vetted += size;
		if (charged <= capacity) {
			charged += size;
			continue;
		}
		ring->refused_bytes += size;
		next.record.flags |= DGRAM_RING_REFUSED;
		memcpy(ring->data + dgram_ring_offset(ring, next.position), &next.record,
		       sizeof(next.record));
	}
}

/*
 * Each writer keeps its own ring within the capacity. What came since the last look is held against
 * it here for all rings together, as if that had been done on arrival. False if all are empty.
 */
static bool vet(const struct queue *queue, uint32_t capacity)
{
	uint64_t ends[QUEUE_MAX_RINGS], charged = 0, fresh = 0;
	const uint32_t count = load_acquire(&queue->count);
	bool holds_any = false;

	for (uint32_t i = 0; i < count; i++) {
		struct dgram_ring *ring = queue->rings[i];
		uint64_t head;

		ends[i] = dgram_ring_end(ring);
		head = load_acquire(&ring->control->head);
		holds_any |= ends[i] != head;
		if (ring->broken || ends[i] - head > ring->size)
			ends[i] = head;
		if (ring->vetted - head - 1 >= ends[i] - head) {
			ring->vetted = head;
			ring->refused_bytes = 0;
		}
		charged += ring->vetted - head - min_u64(ring->refused_bytes, ring->vetted - head);
		fresh += ends[i] - ring->vetted;
	}
	if (unlikely(fresh && charged + fresh > capacity))
		vet_one_by_one(queue, capacity, charged);
	else if (fresh)
		for (uint32_t i = 0; i < count; i++)
			queue->rings[i]->vetted = ends[i];
	return holds_any;
}

bool queued_find_joined(const struct queued *first, struct queued *next)
{
	struct dgram_ring_prefix storage[2];

	return read_record(next, first->ring, first->position, first->end) &&
	       (next->record.flags & ~(DATAGRAM_NO_LOOP | DATAGRAM_TIMED)) == DATAGRAM_JOINED &&
	       next->record.size && next->record.size <= first->record.size &&
	       next->record.traffic_class == first->record.traffic_class &&
	       !memcmp(&queued_prefix(first, &storage[0])->arrival.flow,
		       &queued_prefix(next, &storage[1])->arrival.flow, sizeof(struct flow));
}

bool queued_pop(const struct queued *queued)
{
	uint64_t head = queued->position;

	return atomic_compare_exchange_strong(&queued->ring->control->head, &head, queued->end);
}

static ALWAYS_INLINE bool find_next(struct queue *queue, struct queued *next)
{
	for (size_t i = 0; i < MAX_SKIPS && find_oldest(queue, next, false); i++) {
		struct dgram_ring *ring = next->ring;

		if (likely(!(next->record.flags & DGRAM_RING_REFUSED)))
			return true;
		if (!queued_pop(next))
			continue;
		ring->refused_bytes -= (uint32_t)min_u64(
			ring->refused_bytes, dgram_ring_record_size(ring, next->record.size));
		queue->drops_passed++;
		queue->drops_uncounted++;
	}
	return false;
}

bool queue_peek(struct queue *queue, uint32_t capacity, struct queued *next)
{
	const uint32_t count = load_acquire(&queue->count);
	struct dgram_ring *ring = count == 1 ? queue->rings[0] : NULL;
	const bool paces = ring && !ring->prefix_size && capacity >= PACED_CAPACITY;
	bool found;

	if (count > 1 && !vet(queue, capacity))
		return false;
	if (paces && ring->known_end == load_relaxed(&ring->control->head))
		pace_wait(&ring->pace);
	found = find_next(queue, next);
	if (paces && !found)
		pace_reset(&ring->pace);
	else if (paces && ring->known_end != ring->pace.position)
		pace_note(&ring->pace, ring->known_end);
	return found;
}

bool queue_is_empty(const struct queue *queue)
{
	queue_for_each(ring, queue)
		if (!dgram_ring_is_empty(ring))
			return false;
	return true;
}

static bool precedes_kernel(const struct dgram_ring *ring)
{
	return (!dgram_ring_is_open(ring) || atomic_load(&ring->control->bypassed)) &&
	       !dgram_ring_is_empty(ring);
}

bool queue_precedes_kernel(const struct queue *queue)
{
	queue_for_each(ring, queue)
		if (precedes_kernel(ring))
			return true;
	return false;
}

bool queue_peek_preceding(const struct queue *queue, struct queued *next)
{
	queue_for_each(ring, queue) {
		const uint64_t head = load_acquire(&ring->control->head);
		struct queued first;

		if (precedes_kernel(ring) && read_record(&first, ring, head, head) &&
		    !(first.record.flags & (DATAGRAM_AFTER_KERNEL | DGRAM_RING_REFUSED))) {
			*next = first;
			return true;
		}
	}
	return false;
}

bool queue_peek_timed(const struct queue *queue, struct queued *oldest)
{
	bool found = false;

	queue_for_each(ring, queue) {
		const uint64_t head = load_acquire(&ring->control->head);
		struct queued first;

		if (!ring->prefix_size || !read_record(&first, ring, head, head) ||
		    (first.record.flags & (DATAGRAM_TIMED | DGRAM_RING_REFUSED)) != DATAGRAM_TIMED)
			continue;
		if (!found || first.record.time < oldest->record.time)
			*oldest = first;
		found = true;
	}
	return found;
}

bool queue_follows_kernel(const struct queue *queue)
{
	queue_for_each(ring, queue) {
		const uint64_t head = load_acquire(&ring->control->head);
		struct queued first;

		if (!ring->prefix_size && read_record(&first, ring, head, head) &&
		    first.record.flags & DATAGRAM_AFTER_KERNEL)
			return true;
	}
	return false;
}

void queue_postdate(const struct queue *queue, uint64_t time)
{
	queue_for_each(ring, queue) {
		const uint64_t head = load_acquire(&ring->control->head);
		struct queued next = { .end = head };

		while (ring->prefix_size && next.end - head < ring->size &&
		       read_record(&next, ring, head, next.end)) {
			if (!(next.record.flags & DATAGRAM_TIMED))
				continue;
			next.record.time = max_u64(next.record.time, time);
			memcpy(ring->data + dgram_ring_offset(ring, next.position), &next.record,
			       sizeof(next.record));
		}
	}
}

void queue_arm(const struct queue *queue)
{
	queue_for_each(ring, queue) {
		_Atomic uint64_t *tail = &ring->control->tail;

		if ((load_relaxed(tail) & (RING_OPEN | RING_ARMED)) == RING_OPEN &&
		    !ring->inherited)
			atomic_fetch_or(tail, RING_ARMED);
	}
}

void queue_advise(const struct queue *queue, uint32_t capacity, bool wants_times)
{
	const uint32_t count = load_relaxed(&queue->count), wanted = wants_times || count > 1;

	queue_for_each(ring, queue) {
		const uint32_t lag = (uint32_t)min_u64(capacity / 4, MAX_LAG) / count;

		if (ring->inherited)
			continue;
		if (load_relaxed(&ring->control->wants_times) != wanted)
			store_relaxed(&ring->control->wants_times, wanted);
		if (load_relaxed(&ring->control->lag) != lag)
			store_relaxed(&ring->control->lag, lag);
	}
}

uint64_t queue_edges(const struct queue *queue)
{
	uint64_t edges = queue->retired_edges;

	queue_for_each(ring, queue) {
		if (load_relaxed(&queue->count) == 1)
			dgram_ring_prefetch(ring, load_relaxed(&ring->control->head));
		ring->known_end = dgram_ring_end(ring);
		edges += ring->known_end;
	}
	return edges;
}

uint32_t queue_drops_before(struct queue *queue, const struct queued *queued)
{
	/* A ring with nothing left has no record that would tell of its last drops. */
	queue_for_each(ring, queue) {
		const uint32_t drops = load_relaxed(&ring->control->drops);

		if (dgram_ring_is_empty(ring) && (!queued || ring != queued->ring))
			pass_drops(queue, ring, drops);
	}
	if (queued)
		pass_drops(queue, queued->ring, queued->record.drops);
	return queue->drops_passed;
}

uint32_t queue_take_drops(struct queue *queue)
{
	uint32_t drops = queue->drops_uncounted;

	queue->drops_uncounted = 0;
	queue_for_each(ring, queue)
		drops += take_ring_drops(ring);
	return drops;
}

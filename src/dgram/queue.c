#include "dgram/queue.h"

/* A writer can keep changing its lane, which must not hold the reader for ever. */
#define MAX_SKIPS (LANE_MAX_SIZE / sizeof(struct lane_record))
/* What arrives between two paced looks must be far from filling the queue. */
#define PACED_CAPACITY (128 * 1024)
#define READ_AHEAD 1024
/* What the writers may be ahead by, of which the kernel's would not be. */
#define MAX_LAG (256 * 1024)

bool queue_add(struct queue *queue, struct lane *lane, uint32_t limit)
{
	const uint32_t count = load_relaxed(&queue->count);

	if (count >= limit || !lane)
		return count < limit;
	queue->lanes[count] = lane;
	store_release(&queue->count, count + 1);
	return true;
}

static void pass_drops(struct queue *queue, struct lane *lane, uint32_t drops)
{
	if ((int32_t)(drops - lane->drops_passed) <= 0)
		return;
	queue->drops_passed += drops - lane->drops_passed;
	lane->drops_passed = drops;
}

static uint32_t take_lane_drops(struct lane *lane)
{
	const uint32_t before = lane->drops_counted;

	lane->drops_counted = load_relaxed(&lane->control->drops);
	return lane->inherited ? 0 : lane->drops_counted - before;
}

struct lane *queue_remove_spent(struct queue *queue, bool all)
{
	const uint32_t count = load_relaxed(&queue->count);

	for (uint32_t i = 0; i < count; i++) {
		struct lane *lane = queue->lanes[i];

		if (!all && !lane->broken && (lane_is_open(lane) || !lane_is_empty(lane)))
			continue;
		queue->drops_uncounted += take_lane_drops(lane);
		pass_drops(queue, lane, lane->drops_counted);
		queue->retired_edges += lane_end(lane);
		queue->lanes[i] = queue->lanes[count - 1];
		store_relaxed(&queue->count, count - 1);
		return lane;
	}
	return NULL;
}

static NOINLINE void break_lane(struct lane *lane, uint64_t head)
{
	/* Otherwise another process is reading too, and the bytes had been used again. */
	if (load_acquire(&lane->control->head) != head)
		return;
	lane->broken = true;
	lane_close(lane);
}

static ALWAYS_INLINE bool read_record(struct queued *queued, struct lane *lane, uint64_t head,
				      uint64_t position)
{
	uint64_t left = lane->known_end - position;

	if (!left || left > lane->size) {
		lane_prefetch(lane, position);
		lane->known_end = lane_end(lane);
		left = lane->known_end - position;
	}
	if (!left || unlikely(lane->broken))
		return false;
	if (left > READ_AHEAD + CACHE_LINE)
		lane_prefetch(lane, position + READ_AHEAD);
	queued->lane = lane;
	queued->position = position;
	if (likely(left <= lane->size && position % sizeof(queued->record) == 0)) {
		memcpy(&queued->record, lane->data + lane_offset(lane, position),
		       sizeof(queued->record));
		/* What is checked must be the copy. */
		atomic_signal_fence(memory_order_seq_cst);
		if (likely(queued->record.size <= DATAGRAM_MAX_SIZE &&
			   lane_record_size(lane, queued->record.size) <= left))
			return true;
	}
	break_lane(lane, head);
	return false;
}

static ALWAYS_INLINE bool find_oldest(const struct queue *queue, struct queued *oldest,
				      bool unvetted)
{
	bool found = false;

	if (likely(load_acquire(&queue->count) == 1) && !unvetted) {
		const uint64_t head = load_acquire(&queue->lanes[0]->control->head);

		return read_record(oldest, queue->lanes[0], head, head);
	}
	queue_for_each(lane, queue) {
		const uint64_t head = load_acquire(&lane->control->head);
		struct queued first;

		if (lane->stuck || !read_record(&first, lane, head, unvetted ? lane->vetted : head))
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
		struct lane *lane = next.lane;
		const uint32_t size = lane_record_size(lane, next.record.size);

		lane->vetted += size;
		if (charged <= capacity) {
			charged += size;
			continue;
		}
		lane->refused_bytes += size;
		next.record.flags |= LANE_REFUSED;
		memcpy(lane->data + lane_offset(lane, next.position), &next.record,
		       sizeof(next.record));
	}
}

/*
 * Each writer keeps its own lane within the capacity. What came since the last look is held against
 * it here for all lanes together, as if that had been done on arrival.
 */
static void vet(const struct queue *queue, uint32_t capacity)
{
	uint64_t ends[QUEUE_MAX_LANES], charged = 0, fresh = 0;
	const uint32_t count = load_acquire(&queue->count);

	for (uint32_t i = 0; i < count; i++) {
		struct lane *lane = queue->lanes[i];
		const uint64_t head = load_acquire(&lane->control->head);

		ends[i] = lane_end(lane);
		if (lane->broken || ends[i] - head > lane->size)
			ends[i] = head;
		if (lane->vetted - head - 1 >= ends[i] - head) {
			lane->vetted = head;
			lane->refused_bytes = 0;
		}
		charged += lane->vetted - head - min_u64(lane->refused_bytes, lane->vetted - head);
		fresh += ends[i] - lane->vetted;
	}
	if (unlikely(fresh && charged + fresh > capacity)) {
		vet_one_by_one(queue, capacity, charged);
		return;
	}
	for (uint32_t i = 0; i < count; i++)
		queue->lanes[i]->vetted = ends[i];
}

bool queued_pop(const struct queued *queued)
{
	struct lane *lane = queued->lane;
	uint64_t head = queued->position;

	return atomic_compare_exchange_strong(&lane->control->head, &head,
					      head + lane_record_size(lane, queued->record.size));
}

static ALWAYS_INLINE bool find_next(struct queue *queue, struct queued *next)
{
	for (size_t i = 0; i < MAX_SKIPS && find_oldest(queue, next, false); i++) {
		struct lane *lane = next->lane;

		if (likely(!(next->record.flags & LANE_REFUSED)))
			return true;
		if (!queued_pop(next))
			continue;
		lane->refused_bytes -= (uint32_t)min_u64(lane->refused_bytes,
							 lane_record_size(lane, next->record.size));
		queue->drops_passed++;
		queue->drops_uncounted++;
	}
	return false;
}

bool queue_peek(struct queue *queue, uint32_t capacity, struct queued *next)
{
	const uint32_t count = load_acquire(&queue->count);
	struct lane *lane = count == 1 ? queue->lanes[0] : NULL;
	const bool paces = lane && !lane->prefix_size && capacity >= PACED_CAPACITY;
	bool found;

	if (count > 1)
		vet(queue, capacity);
	if (paces && lane->known_end == load_relaxed(&lane->control->head))
		pace_wait(&lane->pace);
	found = find_next(queue, next);
	if (paces && !found)
		pace_reset(&lane->pace);
	else if (paces && lane->known_end != lane->pace.position)
		pace_note(&lane->pace, lane->known_end);
	return found;
}

bool queue_is_empty(const struct queue *queue)
{
	queue_for_each(lane, queue)
		if (!lane_is_empty(lane))
			return false;
	return true;
}

static bool precedes_kernel(const struct lane *lane)
{
	return (!lane_is_open(lane) || atomic_load(&lane->control->bypassed)) &&
	       !lane_is_empty(lane);
}

bool queue_precedes_kernel(const struct queue *queue)
{
	queue_for_each(lane, queue)
		if (precedes_kernel(lane))
			return true;
	return false;
}

bool queue_peek_preceding(const struct queue *queue, struct queued *next)
{
	queue_for_each(lane, queue) {
		const uint64_t head = load_acquire(&lane->control->head);
		struct queued first;

		if (precedes_kernel(lane) && read_record(&first, lane, head, head) &&
		    !(first.record.flags & (DATAGRAM_AFTER_KERNEL | LANE_REFUSED))) {
			*next = first;
			return true;
		}
	}
	return false;
}

bool queue_follows_kernel(const struct queue *queue)
{
	queue_for_each(lane, queue) {
		const uint64_t head = load_acquire(&lane->control->head);
		struct queued first;

		if (!lane->prefix_size && read_record(&first, lane, head, head) &&
		    first.record.flags & DATAGRAM_AFTER_KERNEL)
			return true;
	}
	return false;
}

void queue_arm(const struct queue *queue)
{
	queue_for_each(lane, queue) {
		_Atomic uint64_t *tail = &lane->control->tail;

		if ((load_relaxed(tail) & (RING_OPEN | RING_ARMED)) == RING_OPEN &&
		    !lane->inherited)
			atomic_fetch_or(tail, RING_ARMED);
	}
}

void queue_advise(const struct queue *queue, uint32_t capacity, bool wants_times)
{
	const uint32_t count = load_relaxed(&queue->count), wanted = wants_times || count > 1;

	queue_for_each(lane, queue) {
		const uint32_t lag = (uint32_t)min_u64(capacity / 4, MAX_LAG) / count;

		if (lane->inherited)
			continue;
		if (load_relaxed(&lane->control->wants_times) != wanted)
			store_relaxed(&lane->control->wants_times, wanted);
		if (load_relaxed(&lane->control->lag) != lag)
			store_relaxed(&lane->control->lag, lag);
	}
}

uint64_t queue_edges(const struct queue *queue)
{
	uint64_t edges = queue->retired_edges;

	queue_for_each(lane, queue) {
		lane_prefetch(lane, load_relaxed(&lane->control->head));
		lane->known_end = lane_end(lane);
		edges += lane->known_end;
	}
	return edges;
}

uint32_t queue_drops_before(struct queue *queue, const struct queued *queued)
{
	/* A lane with nothing left has no record that would tell of its last drops. */
	queue_for_each(lane, queue) {
		const uint32_t drops = load_relaxed(&lane->control->drops);

		if (lane_is_empty(lane) && (!queued || lane != queued->lane))
			pass_drops(queue, lane, drops);
	}
	if (queued)
		pass_drops(queue, queued->lane, queued->record.drops);
	return queue->drops_passed;
}

uint32_t queue_take_drops(struct queue *queue)
{
	uint32_t drops = queue->drops_uncounted;

	queue->drops_uncounted = 0;
	queue_for_each(lane, queue)
		drops += take_lane_drops(lane);
	return drops;
}

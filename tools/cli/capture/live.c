#include "live.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cli.h"
#include "base/clock.h"
#include "base/kernel_compat.h"
#include "base/sys.h"
#include "reader.h"
#include "targets.h"

#define LOOK_INTERVAL (200 * MILLISECOND)
#define SHORTEST_NAP (200 * MICROSECOND)
#define LONGEST_NAP (5 * MILLISECOND)
/* A record is stamped a moment before it can be seen. */
#define SETTLING_TIME (200 * MICROSECOND)
/* Rings get their room back after so much of their records' time. */
#define SLICE MILLISECOND
#define MOST_AHEAD (2 * MIB)

struct ring {
	struct lane_reader reader;
	struct capture_header *header;
	int fd;
	size_t populated;
	struct capture_loss untold; /* by any record up to the reader's tail */
};

struct live {
	struct converter *converter;
	struct listeners listeners;
	struct targets targets;
	struct lane_reader **rings;
	size_t ring_count;
};

static struct ring *ring_of(struct lane_reader *reader)
{
	return container_of(reader, struct ring, reader);
}

/* Through a description of its own, so that the writer's lock goes with the writer. */
static const char *map_ring(struct ring *ring, int received, struct capture_header *copy)
{
	const int seals = fcntl(received, F_GET_SEALS);
	struct message path = { 0 };
	struct stat status = { 0 };
	const char *problem;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(received, &status) ||
	    pread(received, copy, sizeof(*copy), 0) != sizeof(*copy))
		return "its buffer is no sealed memory";
	problem = header_check(copy,
			       min_u64((uint64_t)status.st_size - sizeof(*copy), CAPTURE_MAX_RING));
	if (problem)
		return problem;
	message_add(&path, "/proc/self/fd/%d", received);
	ring->fd = open(path.text, O_RDWR | O_CLOEXEC);
	if (ring->fd < 0)
		return strerror(errno);
	ring->header = sys_map(sizeof(*copy) + copy->size, ring->fd);
	if (!ring->header)
		close(ring->fd);
	return ring->header ? NULL : strerror(ENOMEM);
}

static void add_ring(struct live *live, struct delivery delivery)
{
	struct ring *ring = cli_allocate(1, sizeof(*ring));
	struct capture_header copy;
	const char *problem = delivery.fd < 0 ? "it could not make a buffer, or pass it on"
					      : map_ring(ring, delivery.fd, &copy);

	if (delivery.fd >= 0)
		close(delivery.fd);
	if (problem) {
		convert_warn(live->converter, "process %d: missed calls: %s", delivery.pid,
			     problem);
		free(ring);
		return;
	}
	ring->reader.process = convert_hold_process(live->converter, &copy, delivery.pid);
	ring->reader.data = (const uint8_t *)(ring->header + 1);
	ring->reader.size = copy.size;
	*APPEND(live->rings, live->ring_count) = &ring->reader;
}

static void take_rings(struct live *live)
{
	size_t count;
	struct delivery *deliveries = callers_take(&live->listeners.callers, &count);

	for (size_t i = 0; i < count; i++)
		add_ring(live, deliveries[i]);
	free(deliveries);
}

/* In this order, since a writer clears its count after the record that tells of it. */
static bool look_for_record(struct ring *ring)
{
	const struct capture_header *header = ring->header;
	uint64_t lap_start;

	ring->untold = (struct capture_loss){ header->missed_calls, header->missed_bytes };
	ring->reader.tail = load_acquire(&header->tail);
	lap_start = load_acquire(&header->lap_start);
	if (lap_start > ring->reader.head && !ring->reader.has_next)
		ring->reader.head = lap_start & -CAPTURE_ALIGNMENT;
	/* The tail follows only with the lap's first record. */
	ring->reader.tail = max_u64(ring->reader.tail, lap_start);
	return reader_peek(&ring->reader);
}

/* Spares the writer the making of pages, and a ring that is little used the memory. */
static void populate_ahead(struct ring *ring)
{
	const size_t tail = ring->reader.tail % ring->reader.size;
	const size_t end =
		min_size(tail + min_size(4 * tail, MOST_AHEAD), ring->reader.size) & -SMALLEST_PAGE;

	if (end > ring->populated)
		madvise((char *)ring->header + ring->populated, end - ring->populated,
			MADV_POPULATE_WRITE);
	ring->populated = max_u64(ring->populated, end);
}

/* Moves the rings that have a record to the front, and returns how many they are. */
static size_t gather(struct live *live, uint64_t *earliest)
{
	const uint64_t future = clock_wall() + SECOND;
	size_t count = 0;

	*earliest = FOREVER;
	for (size_t i = 0; i < live->ring_count; i++) {
		struct lane_reader *reader = live->rings[i];

		if (!look_for_record(ring_of(reader)))
			continue;
		populate_ahead(ring_of(reader));
		/* The clock has been set back, and the ring would fill before it caught up. */
		if (reader->time > future)
			reader->time = 0;
		*earliest = min_u64(*earliest, reader->time);
		live->rings[i] = live->rings[count];
		live->rings[count++] = reader;
	}
	return count;
}

/* Returns whether there was anything. */
static bool drain(struct live *live, uint64_t until)
{
	bool has_worked = false;
	uint64_t earliest;

	for (size_t count; (count = gather(live, &earliest)) && earliest <= until &&
			   !live->converter->out.file.has_ended;
	     has_worked = true) {
		readers_merge(live->converter, live->rings, count,
			      min_u64(until, clock_add(earliest, SLICE)));
		for (size_t i = 0; i < count; i++)
			store_release(&ring_of(live->rings[i])->header->head, live->rings[i]->head);
	}
	return has_worked;
}

/* The writer keeps its mapping until its next call, but none of the pages. */
static void close_ring(struct live *live, struct ring *ring)
{
	struct capture_header *header = ring->header;
	struct process *process = ring->reader.process;

	header->is_closed = true;
	if (ring->reader.is_damaged)
		convert_warn(live->converter, "%s: its buffer is damaged, and the rest is left out",
			     process->interfaces.description);
	convert_note_loss(live->converter, process, ring->untold);
	convert_drop_process(live->converter, process);
	fallocate(ring->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, sizeof(*header),
		  (off_t)ring->reader.size);
	sys_unmap(header, sizeof(*header) + ring->reader.size);
	close(ring->fd);
	free(ring);
}

static void close_spent_rings(struct live *live)
{
	for (size_t i = 0; i < live->ring_count; i++) {
		struct ring *ring = ring_of(live->rings[i]);
		struct flock lock = { .l_type = F_WRLCK };

		if (fcntl(ring->fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK ||
		    look_for_record(ring))
			continue;
		close_ring(live, ring);
		live->rings[i--] = live->rings[--live->ring_count];
	}
}

static void run(struct live *live)
{
	struct converter *converter = live->converter;
	uint64_t nap = SHORTEST_NAP, next_look = clock_now() + LOOK_INTERVAL;

	while (!savefile_is_ending && !converter->out.file.has_ended) {
		/* Before the new rings are taken, since one may have a record from before this. */
		const uint64_t until = clock_wall() - SETTLING_TIME;
		const bool is_look_due = clock_now() >= next_look;

		if (is_look_due) {
			targets_look(&live->targets, converter);
			close_spent_rings(live);
			next_look = clock_now() + LOOK_INTERVAL;
		}
		take_rings(live);
		if (is_look_due && targets_have_ended(&live->targets) && !live->ring_count)
			return;
		nap = drain(live, until) ? SHORTEST_NAP : min_u64(2 * nap, LONGEST_NAP);
		converter->time = max_u64(converter->time, until);
		pcapng_tick(&converter->out, until);
		if (clock_wall() - until < SETTLING_TIME + nap)
			sys_sleep(nap);
	}
}

static void finish(struct live *live)
{
	targets_look(&live->targets, live->converter);
	if (callers_end(&live->listeners.callers))
		convert_warn(live->converter, "processes came faster than they were taken, and "
					      "some may have been turned away");
	take_rings(live);
	for (size_t i = 0; i < live->ring_count; i++)
		ring_of(live->rings[i])->header->is_closed = true;
	sys_sleep(SETTLING_TIME);
	drain(live, FOREVER);
	convert_finish(live->converter);
	targets_finish(&live->targets, live->converter);
	while (live->ring_count)
		close_ring(live, ring_of(live->rings[--live->ring_count]));
	free(live->rings);
	free(live->listeners.networks);
}

static void allow_many_descriptors(void)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_NOFILE, &limit))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max });
}

void live_capture(struct converter *converter, const int *pids, size_t count, uint32_t ring_size)
{
	struct live live = { .converter = converter, .targets.listeners = &live.listeners };
	struct capture_request *request = &live.listeners.request;
	const int error = sys_random(request, sizeof(*request));

	if (error)
		cli_fail(EXIT_PROBLEM, "no random numbers: %s", strerror(-error));
	request->id |= 1;
	request->ring_size = ring_size;
	/* A filter may look at any byte. */
	request->snap_length = converter->out.filter ? UINT32_MAX : converter->out.snap_length;
	allow_many_descriptors();
	callers_start(&live.listeners.callers, request->secret);
	targets_choose(&live.targets, pids, count);
	convert_start(converter);
	if (converter->out.file.has_ended)
		cli_exit(EXIT_PROBLEM);
	converter->time = clock_wall();
	targets_look(&live.targets, converter);
	cli_warn("capturing %zu process%s", live.targets.captured,
		 live.targets.captured == 1 ? "" : "es");
	run(&live);
	finish(&live);
}

#include "stats/stats.h"

#include <errno.h>
#include <string.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "stats/layout.h"

/* A free slot keeps its label, which spares readers a retry, until this many are free. */
#define SPARE_SLOTS 64
/* For TCP, UDP and groups that come when all others are taken. */
#define OVERFLOW_LABELS 3

struct socket_stats stats_unlisted;

/* Stands in for the header's word while there is no header. */
static _Atomic uint32_t inherited_switches;
const _Atomic uint32_t *_Atomic stats_switches = &inherited_switches;

/* Others can write to the memfd, so whatever decides an address is kept here or checked. */
static struct {
	struct lock lock;
	int fd;
	struct stats_header *_Atomic header;
	uint32_t slot_count, chunk_count, max_chunks, free_count;
	uint32_t last_label;
	/* By label: one more than the index of a free slot, or 0. */
	uint32_t first_free[STATS_MAX_LABELS];
	/* After a shortage, sockets cost no system call until this time. */
	uint64_t retry_time;
} table = { .fd = -1 };
static struct stats_slot *chunks[STATS_MAX_CHUNKS];

/* The file is sparse, so its full size costs nothing; but RLIMIT_FSIZE may not allow it. */
static int create_file(void)
{
	int fd = -EFBIG;

	for (uint32_t count = STATS_MAX_CHUNKS; count && fd == -EFBIG; count /= 4) {
		fd = sys_memfd(STATS_MEMFD_NAME, STATS_HEADER_SIZE + count * STATS_CHUNK_SIZE);
		table.max_chunks = count;
	}
	return fd;
}

static bool create_header(void)
{
	struct stats_header *header;

	if (ownfd_is_short() || ownfd_open(&table.fd, create_file()))
		return false;
	header = sys_map(STATS_HEADER_SIZE, table.fd);
	if (!header) {
		ownfd_close(&table.fd);
		return false;
	}
	header->version = STATS_VERSION;
	header->slot_size = sizeof(struct stats_slot);
	header->pid = sys_getpid();
	store_relaxed(&header->switches, load_relaxed(&inherited_switches));
	store_release(&header->magic, STATS_MAGIC);
	store_release(&stats_switches, &header->switches);
	table.header = header;
	return true;
}

static bool map_chunk(void)
{
	const off_t offset = (off_t)(STATS_HEADER_SIZE + table.chunk_count * STATS_CHUNK_SIZE);
	const int saved_errno = errno;
	void *chunk;

	if (table.chunk_count >= table.max_chunks)
		return false;
	chunk = mmap(NULL, STATS_CHUNK_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, table.fd, offset);
	errno = saved_errno;
	if (chunk == MAP_FAILED)
		return false;
	chunks[table.chunk_count++] = chunk;
	return true;
}

static void move_to_file(void *memory, size_t size, size_t offset)
{
	if (sys_call(SYS_pwrite64, table.fd, memory, size, offset) == (long)size)
		sys_call(SYS_mmap, memory, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
			 table.fd, offset);
}

/* A count that another thread makes in this moment may be missed. */
static void publish_again(void)
{
	const uint64_t now = clock_coarse();

	if (now < table.retry_time)
		return;
	if (ownfd_is_short() || ownfd_open(&table.fd, create_file())) {
		table.retry_time = now + SECOND;
		return;
	}
	for (size_t i = 0; i < min_size(table.chunk_count, table.max_chunks); i++)
		move_to_file(chunks[i], STATS_CHUNK_SIZE, STATS_HEADER_SIZE + i * STATS_CHUNK_SIZE);
	move_to_file(table.header, STATS_HEADER_SIZE, 0);
}

static bool grow(void)
{
	const uint64_t now = clock_coarse();

	if (now < table.retry_time)
		return false;
	if ((table.header || create_header()) && map_chunk())
		return true;
	table.retry_time = now + SECOND;
	return false;
}

void stats_publish(void)
{
	lock_take(&table.lock);
	if (!table.header)
		grow();
	lock_drop(&table.lock);
}

void stats_withdraw(void)
{
	lock_take(&table.lock);
	ownfd_close(&table.fd);
	lock_drop(&table.lock);
}

void stats_count_rejected(void)
{
	if (!table.header)
		stats_publish();
	if (table.header)
		table.header->rejected++;
}

void stats_count_unrecorded(void)
{
	if (table.header)
		table.header->unrecorded++;
}

uint64_t stats_rejected(void)
{
	return table.header ? load_relaxed(&table.header->rejected) : 0;
}

/* Needs the lock and the header, as do the next few. Adds it if it is new. */
static uint32_t find_label(struct stats_label label)
{
	struct stats_label *labels = table.header->labels;

	for (;;) {
		for (uint32_t i = 1; i <= table.last_label; i++)
			if (!memcmp(&labels[i], &label, sizeof(label)))
				return i;
		if (table.last_label + 1 + OVERFLOW_LABELS < STATS_MAX_LABELS ||
		    (!label.port && label.groups != LABEL_ONE_GROUP))
			break;
		label = (struct stats_label){ .protocol = label.protocol,
					      .groups = label.groups ? LABEL_OTHER_GROUPS
								     : LABEL_NO_GROUP };
	}
	if (table.last_label + 1 == STATS_MAX_LABELS)
		return 0;
	labels[++table.last_label] = label;
	store_release(&table.header->last_label, table.last_label);
	return table.last_label;
}

static void shift_count(_Atomic uint64_t *old, _Atomic uint64_t *new,
			const _Atomic uint64_t *counter)
{
	const uint64_t count = load_relaxed(counter);

	stats_add(old, count);
	stats_add(new, -count);
}

static void shift_retired(struct retired_stats *old, struct retired_stats *new,
			  const struct retired_stats *stats)
{
	for (enum path path = 0; path < PATH_COUNT; path++) {
		shift_count(&old->bytes[path], &new->bytes[path], &stats->bytes[path]);
		shift_count(&old->calls[path], &new->calls[path], &stats->calls[path]);
	}
	shift_count(&old->stalls, &new->stalls, &stats->stalls);
}

static void shift_live(struct retired_stats *old, struct retired_stats *new,
		       const struct direction_stats *live, enum path fast)
{
	shift_count(&old->bytes[PATH_KERNEL], &new->bytes[PATH_KERNEL], &live->kernel_bytes);
	shift_count(&old->calls[PATH_KERNEL], &new->calls[PATH_KERNEL], &live->kernel_calls);
	shift_count(&old->bytes[fast], &new->bytes[fast], &live->fast_bytes);
	shift_count(&old->calls[fast], &new->calls[fast], &live->fast_calls);
	shift_count(&old->stalls, &new->stalls, &live->stalls);
}

static uint32_t label_of(const struct stats_slot *slot)
{
	return load_relaxed(&slot->label) % STATS_MAX_LABELS;
}

/* Neither label's sum changes, except that a socket brings its counts to its first. */
static void move_slot(struct stats_slot *slot, uint32_t label)
{
	struct stats_header *header = table.header;
	const uint32_t sequence = load_relaxed(&header->label_sequence), old = label_of(slot);

	if (old == label)
		return;
	store_relaxed(&header->label_sequence, sequence + 1);
	stats_fence(memory_order_release);
	for (enum direction direction = RX; direction <= TX; direction++) {
		struct retired_stats *from = &header->label_offsets[old][direction];
		struct retired_stats *to = &header->label_offsets[label][direction];

		shift_retired(from, to, &slot->retired[direction]);
		if (old)
			shift_live(from, to, &slot->live.direction[direction],
				   stats_fast_path(&slot->live));
	}
	store_relaxed(&slot->label, label);
	store_release(&header->label_sequence, sequence + 2);
}

static struct stats_slot *slot_at(uint32_t index)
{
	struct stats_slot *slot = &chunks[index / STATS_CHUNK_SLOTS][index % STATS_CHUNK_SLOTS];

	slot->index = index;
	return slot;
}

static struct stats_slot *take_free(uint32_t label)
{
	const uint32_t index = table.first_free[label] - 1;
	struct stats_slot *slot = index < table.slot_count ? slot_at(index) : NULL;

	table.first_free[label] = slot ? slot->next_free : 0;
	table.free_count -= slot && table.free_count;
	return slot;
}

static struct stats_slot *take_slot(uint32_t label)
{
	const bool is_full = table.slot_count == table.chunk_count * STATS_CHUNK_SLOTS;
	struct stats_slot *slot = take_free(label);

	for (uint32_t i = 0;
	     !slot && (is_full || table.free_count > SPARE_SLOTS) && i <= table.last_label; i++)
		slot = take_free(i);
	if (slot) {
		move_slot(slot, label);
	} else if (!is_full || grow()) {
		slot = slot_at(table.slot_count);
		store_relaxed(&slot->label, label);
		store_release(&table.header->slot_count, ++table.slot_count);
	}
	return slot;
}

struct socket_stats *stats_try_open(int fd, int protocol, uint16_t port)
{
	const struct stats_label label = { .port = port, .protocol = (uint8_t)protocol };
	struct stats_slot *slot = NULL;

	lock_take(&table.lock);
	if (unlikely(table.fd < 0) && table.header)
		publish_again();
	if (table.header || grow())
		slot = take_slot(port ? find_label(label) : 0);
	lock_drop(&table.lock);
	if (!slot)
		return &stats_unlisted;
	store_relaxed(&slot->live.fd, fd);
	store_relaxed(&slot->live.reason, REASON_YOUNG);
	store_release(&slot->live.protocol, (uint8_t)protocol);
	return &slot->live;
}

struct socket_stats *stats_open(int fd, int protocol, uint16_t port)
{
	struct socket_stats *record = stats_try_open(fd, protocol, port);

	if (unlikely(record == &stats_unlisted) && table.header)
		table.header->unlisted++;
	return record;
}

void stats_relabel(struct socket_stats *record, const struct stats_label *label)
{
	if (record == &stats_unlisted)
		return;
	lock_take(&table.lock);
	move_slot(container_of(record, struct stats_slot, live), find_label(*label));
	lock_drop(&table.lock);
}

static void move_count(_Atomic uint64_t *total, _Atomic uint64_t *counter)
{
	stats_add(total, load_relaxed(counter));
	store_relaxed(counter, 0);
}

static void retire(struct retired_stats *total, struct direction_stats *live, enum path fast_path)
{
	move_count(&total->bytes[PATH_KERNEL], &live->kernel_bytes);
	move_count(&total->calls[PATH_KERNEL], &live->kernel_calls);
	move_count(&total->bytes[fast_path], &live->fast_bytes);
	move_count(&total->calls[fast_path], &live->fast_calls);
	move_count(&total->stalls, &live->stalls);
	move_count(&total->spins, &live->spins);
	move_count(&total->sleeps, &live->sleeps);
	store_relaxed(&live->path, PATH_KERNEL);
}

static void clear_history(struct socket_stats *record)
{
	for (size_t i = 0; i < min_size(load_relaxed(&record->change_count), STATS_HISTORY); i++)
		store_relaxed(&record->changes[i], 0);
	store_relaxed(&record->change_count, 0);
}

static void clear_delays(struct delay_stats *delays)
{
	if (!load_relaxed(&delays->longest) && !load_relaxed(&delays->untimed))
		return;
	for (size_t i = 0; i < DELAY_BUCKETS; i++)
		store_relaxed(&delays->reads[i], 0);
	store_relaxed(&delays->untimed, 0);
	store_relaxed(&delays->longest, 0);
}

void stats_close(struct socket_stats *record)
{
	struct stats_slot *slot = container_of(record, struct stats_slot, live);
	enum path fast_path;
	uint32_t sequence;

	if (record == &stats_unlisted)
		return;
	fast_path = stats_fast_path(record);
	sequence = load_relaxed(&slot->sequence);
	store_relaxed(&slot->sequence, sequence + 1);
	/* A reader that sees any of the changes below also sees the odd sequence. */
	stats_fence(memory_order_release);
	retire(&slot->retired[RX], &record->direction[RX], fast_path);
	retire(&slot->retired[TX], &record->direction[TX], fast_path);
	stats_add(&slot->retired_sockets, 1);
	stats_add(&slot->retired_upgrades, load_relaxed(&record->upgrades));
	store_relaxed(&record->upgrades, 0);
	store_relaxed(&slot->retired_longest_stall,
		      max_u64(load_relaxed(&slot->retired_longest_stall),
			      load_relaxed(&record->longest_stall)));
	store_relaxed(&record->longest_stall, 0);
	store_relaxed(&record->option, 0);
	clear_history(record);
	clear_delays(&record->delays);
	store_relaxed(&record->has_no_mirror, 0);
	store_relaxed(&record->is_polled, 0);
	store_relaxed(&record->fast_path, PATH_KERNEL);
	store_relaxed(&record->protocol, 0);
	store_release(&slot->sequence, sequence + 2);

	lock_take(&table.lock);
	slot->next_free = table.first_free[label_of(slot)];
	table.first_free[label_of(slot)] = slot->index + 1;
	table.free_count++;
	lock_drop(&table.lock);
}

void stats_set_path(struct socket_stats *record, enum direction direction, enum path path,
		    enum reason cause)
{
	struct path_change change = { 0, direction, path, path ? REASON_NONE : cause };

	if (load_relaxed(&record->direction[direction].path) == path)
		return;
	store_relaxed(&record->direction[direction].path, (uint8_t)path);
	change.time = clock_wall() / MICROSECOND;
	/* The other direction may be adding one too. */
	store_relaxed(&record->changes[record->change_count++ % STATS_HISTORY],
		      path_change_pack(change));
}

void stats_set_reason(struct socket_stats *record, enum reason reason)
{
	for (int direction = RX; direction <= TX; direction++) {
		const uint8_t path = load_relaxed(&record->direction[direction].path);

		if (path != PATH_KERNEL)
			store_relaxed(&record->fast_path, path);
	}
	if (load_relaxed(&record->reason) == reason)
		return;
	store_relaxed(&record->reason, (uint8_t)reason);
	if (record != &stats_unlisted)
		atomic_fetch_add_explicit(&table.header->reasons[(uint8_t)reason], 1,
					  memory_order_relaxed);
}

void stats_count_delay(struct socket_stats *record, uint64_t arrival)
{
	struct delay_stats *delays = &record->delays;
	const uint64_t now = clock_wall(), delay = now > arrival ? now - arrival : 1;
	size_t bucket = 0;

	if (!arrival) {
		stats_add(&delays->untimed, 1);
		return;
	}
	while (bucket < DELAY_BUCKETS - 1 && delay >= delay_bound(bucket))
		bucket++;
	stats_add(&delays->reads[bucket], 1);
	if (delay > load_relaxed(&delays->longest))
		store_relaxed(&delays->longest, delay);
}

void stats_count_wait(bool slept)
{
	static _Atomic uint32_t thread_count;
	static THREAD_LOCAL uint32_t thread_number;
	struct stats_header *header = load_acquire(&table.header);
	struct wait_stats *line;
	_Atomic uint64_t *counter;

	if (!header)
		return;
	if (unlikely(!thread_number))
		thread_number = ++thread_count;
	line = &header->waits[thread_number % STATS_WAIT_LINES];
	counter = slept ? &line->sleeps : &line->spins;
	if (likely(load_relaxed(&thread_count) <= STATS_WAIT_LINES))
		stats_add(counter, 1);
	else
		atomic_fetch_add_explicit(counter, 1, memory_order_relaxed);
}

void stats_forget(void)
{
	store_relaxed(&inherited_switches, load_relaxed(stats_switches));
	store_relaxed(&stats_switches, &inherited_switches);
	while (table.chunk_count)
		sys_unmap(chunks[--table.chunk_count], STATS_CHUNK_SIZE);
	if (table.header)
		sys_unmap(table.header, STATS_HEADER_SIZE);
	table = (__typeof__(table)){ .fd = -1 };
}
AT_FORK(stats_forget);

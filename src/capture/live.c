/* Rings for a running `shunt capture`, each of which is sent to its socket. No descriptor stays
 * open. */
#include "capture/live.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "base/unix.h"
#include "base/user_memory.h"
#include "capture/lane.h"

/* Not among SHUNT_*, which another version would take for a mistake in its settings. */
#define VARIABLE "_SHUNT_CAPTURE"
/* The copy is on the stack, because a vfork child must not allocate. */
#define MAX_VARIABLES 4096
#define FAULT_AROUND ((size_t)64 << 10)
/* While the reader keeps up, little more than this is used, and so no page is new or cold. */
#define SHORTEST_LAP ((size_t)128 << 10)

static struct live_lane {
	struct lane lane;
	struct capture_request request;
	size_t size, mapped; /* of its ring, and how much of that has been touched */
	uint64_t lap_start;  /* of the last early one */
	bool has_called;
} lanes[LANE_COUNT];

static void drop_ring(struct live_lane *live)
{
	struct capture_header *header = live->lane.header;

	lane_move(&live->lane, NULL);
	if (header)
		sys_unmap(header, sizeof(*header) + live->size);
}

/* What the lane has missed was the earlier capture's. */
static void start_afresh(struct live_lane *live, struct capture_request request)
{
	struct lane *lane = &live->lane;

	/* Not by lane_move(), since the ring's reader has yet to see the count. */
	if (lane->header)
		sys_unmap(lane->header, sizeof(*lane->header) + live->size);
	else
		capture_switch.untold_calls -= lane->missed.calls;
	lane->header = NULL;
	lane->is_live = true;
	lane->missed = (struct capture_loss){ 0 };
	lane->room = lane->retry_time = 0;
	live->request = request;
	live->has_called = false;
}

/* A new command may be writing its request just now, and sets the flag after that. */
static void switch_off(struct live_lane *live)
{
	const struct capture_request ended = live->request;
	struct capture_request present;

	capture_switch.is_live = false;
	present = capture_switch.request;
	if (memcmp(&present, &ended, sizeof(ended)) != 0)
		capture_switch.is_live = true;
	for (struct live_lane *other = lanes; other < lanes + LANE_COUNT; other++) {
		if (other != live && !lock_try(&other->lane.lock))
			continue;
		if (other->request.id == ended.id)
			start_afresh(other, (struct capture_request){ 0 });
		if (other != live)
			lock_drop(&other->lane.lock);
	}
}

/* Anyone can take the name once the command has ended. A listener outside the pid namespace is 0.
 */
static int call_command(const struct capture_request *request, int *connection)
{
	const struct name name = capture_name(request->id);
	struct ucred peer = { 0 };
	int error = ownfd_open(connection, unix_socket());

	if (!error)
		error = (int)sys_call(SYS_connect, ownfd_number(connection), &name.address,
				      name.size);
	if (!error)
		error = sys_getsockopt(ownfd_number(connection), SOL_SOCKET, SO_PEERCRED, &peer,
				       sizeof(peer));
	if (!error &&
	    (peer.uid != request->uid || (peer.pid && (uint32_t)peer.pid != request->pid)))
		error = -ECONNREFUSED;
	return error;
}

/* RLIMIT_FSIZE holds for memory files too. */
static int make_file(struct live_lane *live)
{
	size_t size = live->request.ring_size;
	int fd;

	do {
		live->size = size;
		fd = sys_memfd("shunt-capture", sizeof(struct capture_header) + size);
		size = size / 2 & -CAPTURE_ALIGNMENT;
	} while (fd == -EFBIG && size >= CAPTURE_MIN_RING);
	return fd;
}

/* A message without a ring says that there is none, as the process may end before the next try. */
static void send_ring(struct live_lane *live, const int *connection)
{
	struct capture_header *header = NULL;
	int fd;
	struct unix_message message = { .bytes = &live->request.secret,
					.size = sizeof(live->request.secret),
					.fds = &fd };

	if (!ownfd_open(&fd, make_file(live))) {
		lane_claim(ownfd_number(&fd));
		header = sys_map(sizeof(*header) + live->size, ownfd_number(&fd));
	}
	if (header) {
		lane_describe(header, live->size, (size_t)(live - lanes));
		lane_move(&live->lane, header);
		live->mapped = live->lap_start = 0;
		message.fd_count = 1;
	}
	if (header && unix_send(ownfd_number(connection), &message) < 0)
		drop_ring(live);
	message.fd_count = 0;
	if (!live->lane.header && !live->has_called)
		unix_send(ownfd_number(connection), &message);
	live->has_called = true;
	ownfd_close(&fd);
}

/* For a lane with a full ring too, whose reader may have been killed. */
static void look_for_command(struct live_lane *live)
{
	const uint64_t now = clock_coarse();
	const uint32_t size = live->request.ring_size;
	int connection = -1, error = -ECONNREFUSED;

	if (now < live->lane.retry_time)
		return;
	live->lane.retry_time = now + (live->lane.header ? SECOND : LANE_PAUSE);
	if (size >= CAPTURE_MIN_RING && size <= CAPTURE_MAX_RING && !(size % CAPTURE_ALIGNMENT))
		error = ownfd_is_short() ? -EMFILE : call_command(&live->request, &connection);
	if (!error && !live->lane.header)
		send_ring(live, &connection);
	ownfd_close(&connection);
	if (error == -ECONNREFUSED)
		switch_off(live);
}

/* The command makes the pages. A read maps sixteen of them, where a write would map one. */
static void map_ahead(struct live_lane *live, size_t room)
{
	struct lane *lane = &live->lane;
	const size_t offset = lane->tail % live->size;
	const size_t step = FAULT_AROUND - (uintptr_t)(lane->next + room) % FAULT_AROUND;

	if (offset + room > live->mapped && lane->room >= room) {
		(void)*(const volatile uint8_t *)(lane->next + room - 1);
		live->mapped = offset + room + step;
	}
	if (live->mapped > offset)
		lane->room = min_size(lane->room, live->mapped - offset);
}

static ALWAYS_INLINE bool may_rewind(const struct lane *lane)
{
	return lane->next >= (const uint8_t *)(lane->header + 1) + SHORTEST_LAP &&
	       load_acquire(&lane->header->head) == lane->tail;
}

static void rewind_ring(struct live_lane *live)
{
	struct lane *lane = &live->lane;

	live->lap_start = lane->tail += (live->size - lane->tail % live->size) % live->size;
	store_release(&lane->header->lap_start, live->lap_start);
	lane->room = 0;
}

static bool find_room(struct live_lane *live, size_t room)
{
	struct lane *lane = &live->lane;
	const size_t size = live->size;
	const uint64_t head = max_u64(load_acquire(&lane->header->head), live->lap_start);
	size_t to_end = size - lane->tail % size, spare = size - min_size(lane->tail - head, size);

	if (to_end < room && spare >= to_end + room) {
		*lane->next = CAPTURE_WRAP;
		lane->tail += to_end;
		spare -= to_end;
		to_end = size;
	}
	lane->next = (uint8_t *)(lane->header + 1) + (size - to_end);
	lane->room = min_size(spare, to_end);
	map_ahead(live, room);
	return lane->room >= room;
}

static bool make_room(struct lane *lane, size_t room)
{
	struct live_lane *live = container_of(lane, struct live_lane, lane);

	if (lane->header && find_room(live, room))
		return true;
	look_for_command(live);
	return lane->header && find_room(live, room);
}

void live_append(size_t lane, struct capture_record *record, const struct datagram *payload)
{
	struct live_lane *live = &lanes[lane];

	lock_take(&live->lane.lock);
	if (unlikely(live->request.id != capture_switch.request.id))
		start_afresh(live, capture_switch.request);
	if (unlikely(record->size > live->request.snap_length) &&
	    (record->kind == CAPTURE_STREAM ||
	     (record->kind == CAPTURE_DATAGRAM && !record->segment)))
		record->size = (uint16_t)live->request.snap_length;
	if (live->lane.header && may_rewind(&live->lane))
		rewind_ring(live);
	if (unlikely(live->lane.header && load_relaxed(&live->lane.header->is_closed)))
		switch_off(live);
	else
		lane_append(&live->lane, make_room, record, payload);
	/* The call that finds the capture gone is none of its losses. */
	if (unlikely(!live->request.id))
		start_afresh(live, live->request);
	lock_drop(&live->lane.lock);
}

bool live_append_quickly(const struct tap *tap, uint32_t start, uint64_t time, uint64_t offset,
			 const void *bytes, uint16_t size)
{
	struct live_lane *live = &lanes[tap->lane];
	struct lane *lane = &live->lane;
	const size_t room = capture_record_room(size);
	struct capture_record *record;
	bool is_done;

	if (unlikely(!lock_try(&lane->lock)))
		return false;
	record = (struct capture_record *)lane->next;
	is_done = likely(room <= lane->room && size <= live->request.snap_length &&
			 live->request.id == capture_switch.request.id &&
			 !load_relaxed(&lane->header->is_closed) && !may_rewind(lane) &&
			 user_copy(record + 1, bytes, size));
	if (likely(is_done)) {
		lane_write_ahead(lane);
		memcpy(record, &start, sizeof(start));
		record->size = record->length = size;
		record->time = time;
		record->socket = tap->socket;
		record->offset = offset;
		record->connection = tap->connection;
		record->flow = tap->flow;
		lane_advance(lane, room);
		store_release(&lane->header->tail, lane->tail);
	}
	lock_drop(&lane->lock);
	return is_done;
}

void live_forget(bool unmaps)
{
	for (struct live_lane *live = lanes; live < lanes + LANE_COUNT; live++) {
		if (unmaps && live->lane.header)
			sys_unmap(live->lane.header, sizeof(struct capture_header) + live->size);
		if (live->request.id || lock_is_held(&live->lane.lock))
			*live = (struct live_lane){ 0 };
	}
}

size_t live_environment_size(char *const *environment)
{
	size_t count = 0;

	if (likely(!load_relaxed(&capture_switch.is_live)) || !environment)
		return 0;
	for (; count < MAX_VARIABLES; count++) {
		if (!user_can_read(&environment[count], sizeof(*environment)))
			return 0;
		if (!environment[count])
			return count + 2;
		if (!user_can_read(environment[count], 1))
			return 0;
	}
	return 0;
}

char *const *live_pass_on(char *const *environment, char **copy, size_t places)
{
	const struct capture_request request = capture_switch.request;
	char *const entry = (char *)(copy + places);
	size_t count = 0;

	snprintf(entry, LIVE_ENTRY_SIZE, VARIABLE "=%" PRIx64 " %" PRIx64 " %x %x %x %x",
		 request.id, request.secret, request.pid, request.uid, request.ring_size,
		 request.snap_length);
	for (; count + 2 < places && *environment; environment++)
		if (strncmp(*environment, VARIABLE "=", sizeof(VARIABLE)) != 0)
			copy[count++] = *environment;
	copy[count++] = entry;
	copy[count] = NULL;
	return copy;
}

/* Before any socket, since a shell that has none must pass it on too. */
__attribute__((constructor)) static void take_over(void)
{
	char *text = secure_getenv(VARIABLE);
	const int saved_errno = errno;

	if (likely(!text) || capture_switch.request.id)
		return;
	capture_switch.request.id = strtoull(text, &text, 16);
	capture_switch.request.secret = strtoull(text, &text, 16);
	capture_switch.request.pid = (uint32_t)strtoul(text, &text, 16);
	capture_switch.request.uid = (uint32_t)strtoul(text, &text, 16);
	capture_switch.request.ring_size = (uint32_t)strtoul(text, &text, 16);
	capture_switch.request.snap_length = (uint32_t)strtoul(text, &text, 16);
	capture_switch.is_live = true;
	errno = saved_errno;
}

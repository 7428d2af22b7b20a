#include "capture/lane.h"

#include <errno.h>

#include "base/sys.h"
#include "base/user_memory.h"

static _Atomic uint64_t writer;

uint64_t lane_writer(void)
{
	uint64_t none = 0, fresh = clock_wall();

	if (!writer) {
		sys_unique(&fresh, sizeof(fresh));
		atomic_compare_exchange_strong(&writer, &none, fresh | 1);
	}
	return writer;
}

void lane_forget_writer(void)
{
	writer = 0;
}

void lane_claim(int fd)
{
	const struct flock in_use = { .l_type = F_RDLCK };

	sys_fcntl(fd, F_OFD_SETLK, (long)&in_use);
}

void lane_describe(struct capture_header *header, size_t size, size_t lane)
{
	*header = (struct capture_header){ .magic = CAPTURE_MAGIC,
					   .version = CAPTURE_VERSION,
					   .size = (uint32_t)size,
					   .writer = lane_writer(),
					   .network = sys_inode(AT_FDCWD, "/proc/self/ns/net"),
					   .pid = sys_getpid(),
					   .lane = (uint32_t)lane };
	memcpy(header->program, program_invocation_short_name,
	       strnlen(program_invocation_short_name, sizeof(header->program) - 1));
}

/* A file's pages can fault too, if it was cut short or its file system is full after all. */
static ALWAYS_INLINE void store(const struct lane *lane, const struct capture_record *record,
				const struct datagram *payload, size_t room)
{
	uint8_t *const to = lane->next + sizeof(*record);

	lane_write_ahead(lane);
	memcpy(lane->next, record, sizeof(*record));
	if (likely(record->size && record->size <= payload->parts->iov_len - payload->offset)) {
		memcpy(to, (const uint8_t *)payload->parts->iov_base + payload->offset,
		       record->size);
	} else {
		struct datagram rest = *payload;

		datagram_take(&rest, to, record->size);
	}
	store_release(&lane->header->tail, lane->tail + room);
}

static NOINLINE bool try_store(const struct lane *lane, const struct capture_record *record,
			       const struct datagram *payload, size_t room)
{
	USER_ACCESS(store(lane, record, payload, room));
}

static void store_loss(struct capture_header *header, struct capture_loss loss)
{
	store_release(&header->missed_calls, loss.calls);
	store_release(&header->missed_bytes, loss.bytes);
}

static NOINLINE bool show_loss(struct capture_header *header, struct capture_loss loss)
{
	USER_ACCESS(store_loss(header, loss));
}

/* The count of what is missed goes wherever the lane goes. */
static void count_loss(const struct lane *lane, struct capture_loss loss, uint64_t change)
{
	if (lane->header)
		show_loss(lane->header, loss);
	else if (lane->is_live)
		capture_switch.untold_calls += change;
}

void lane_move(struct lane *lane, struct capture_header *header)
{
	count_loss(lane, (struct capture_loss){ 0 }, -lane->missed.calls);
	lane->header = header;
	lane->next = header ? (uint8_t *)(header + 1) : NULL;
	lane->tail = lane->room = 0;
	count_loss(lane, lane->missed, lane->missed.calls);
}

static ALWAYS_INLINE bool put(struct lane *lane, const struct capture_record *record,
			      const struct datagram *payload)
{
	const size_t room = capture_record_room(record->size);

	if (unlikely(room > lane->room || !try_store(lane, record, payload, room)))
		return false;
	lane_advance(lane, room);
	return true;
}

static bool put_loss(struct lane *lane, uint64_t time)
{
	const struct capture_record record = { .kind = CAPTURE_MISSED,
					       .size = sizeof(lane->missed),
					       .time = time };
	const struct iovec part = { &lane->missed, sizeof(lane->missed) };

	if (!put(lane, &record, &(struct datagram){ .parts = &part, .size = part.iov_len }))
		return false;
	lane->missed = (struct capture_loss){ 0 };
	show_loss(lane->header, lane->missed);
	return true;
}

static NOINLINE bool append_slowly(struct lane *lane, room_maker *make_room,
				   const struct capture_record *record,
				   const struct datagram *payload)
{
	const size_t room =
		capture_record_room(record->size) + capture_record_room(sizeof(lane->missed));

	if (make_room(lane, room) && (!lane->missed.calls || put_loss(lane, record->time)) &&
	    put(lane, record, payload))
		return true;
	/* So that the loss is told before anything else. */
	lane->room = 0;
	if (record->kind != CAPTURE_STREAM && record->kind != CAPTURE_DATAGRAM)
		return true;
	lane->missed.calls++;
	lane->missed.bytes += record->length;
	count_loss(lane, lane->missed, 1);
	return false;
}

bool lane_append(struct lane *lane, room_maker *make_room, const struct capture_record *record,
		 const struct datagram *payload)
{
	return likely(put(lane, record, payload)) ||
	       append_slowly(lane, make_room, record, payload);
}

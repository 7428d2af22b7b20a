#include "transport/lane.h"

#include <errno.h>

#include "base/pool.h"
#include "base/sys.h"
#include "config/memory.h"

#define LANE_MIN_SIZE ((uint32_t)128 << 10)
/* The reader can keep changing the tail word, which must not hold the writer for ever. */
#define SWAP_ATTEMPTS 64

_Static_assert(sizeof(struct lane_control) <= LANE_HEADER_SIZE, "the header outgrew its page");
_Static_assert(sizeof(struct lane_record) == 16, "the record has padding");
_Static_assert(DATAGRAM_MAX_SIZE + sizeof(struct lane_prefix) + 2 * sizeof(struct lane_record) <=
		       LANE_MAX_RECORD,
	       "any record fits");

static struct pool lane_pool = POOL_INIT(struct lane);

uint32_t lane_size_for(uint32_t capacity)
{
	uint32_t size = LANE_MIN_SIZE;

	while (size < LANE_MAX_SIZE && size - LANE_MAX_RECORD < capacity)
		size *= 2;
	return size;
}

size_t lane_memory_size(uint32_t size)
{
	return LANE_HEADER_SIZE + size;
}

struct lane *lane_create(int memory_fd, uint32_t size)
{
	const size_t total = lane_memory_size(size);
	void *memory = memory_fd < 0 ? sys_map_shared(total) : sys_map(total, memory_fd);
	struct lane *lane = memory ? pool_alloc(&lane_pool) : NULL;

	if (!lane) {
		if (memory)
			sys_unmap(memory, total);
		return NULL;
	}
	memory_tune(memory, total);
	lane->control = memory;
	lane->data = (uint8_t *)memory + LANE_HEADER_SIZE;
	lane->size = size;
	return lane;
}

void lane_free(struct lane *lane)
{
	if (lane->release)
		lane->release(lane);
	sys_unmap(lane->control, lane_memory_size(lane->size));
	pool_free(&lane_pool, lane);
}

bool lane_set_capacity(const struct lane *lane, uint32_t capacity)
{
	store_relaxed(&lane->control->capacity, capacity);
	return lane->size >= lane_size_for(capacity);
}

void lane_open(struct lane *lane, uint32_t capacity)
{
	lane_set_capacity(lane, capacity);
	store_relaxed(&lane->control->wants_times, 1);
	store_relaxed(&lane->control->writer_cpu, RING_NO_CPU);
	store_relaxed(&lane->control->reader_cpu, RING_NO_CPU);
	store_release(&lane->control->tail, RING_OPEN);
}

static bool has_room(const struct lane *lane, uint32_t size)
{
	const uint64_t queued = lane->position - lane->known_head;

	return queued <= load_relaxed(&lane->control->capacity) && queued + size <= lane->size;
}

/* The reader's line is looked at only when the lane may be full. */
static NOINLINE bool has_room_after_all(struct lane *lane, uint32_t size)
{
	lane->known_head = load_acquire(&lane->control->head);
	return has_room(lane, size);
}

static ALWAYS_INLINE uint64_t write_bytes(const struct lane *lane, uint64_t position,
					  const void *from, size_t size)
{
	const size_t offset = lane_offset(lane, position);
	const size_t first = min_size(size, lane->size - offset);

	if (size)
		memcpy(lane->data + offset, from, first);
	if (unlikely(first < size))
		memcpy(lane->data, (const uint8_t *)from + first, size - first);
	return position + size;
}

void lane_put(struct lane *lane, const void *prefix, const struct datagram *datagram, uint64_t time)
{
	const uint32_t size = lane_record_size(lane, datagram->size);
	struct lane_record *record = (void *)(lane->data + lane_offset(lane, lane->position));
	uint64_t position = lane->position + sizeof(*record);

	if (unlikely(!has_room(lane, size)) && !has_room_after_all(lane, size)) {
		store_relaxed(&lane->control->drops, ++lane->drops);
		return;
	}
	record->size = (uint16_t)datagram->size;
	record->flags = (uint16_t)(datagram->flags & DATAGRAM_ALL_FLAGS);
	record->drops = lane->drops;
	record->time = time;
	if (lane->prefix_size)
		position = write_bytes(lane, position, prefix, lane->prefix_size);
	for (size_t i = 0; i < datagram->part_count; i++)
		position = write_bytes(lane, position, datagram->parts[i].iov_base,
				       datagram->parts[i].iov_len);
	lane->position += size;
}

int lane_publish(struct lane *lane)
{
	const uint64_t next = ring_advance(RING_OPEN, lane->position);
	/* A guess, since loading the word first would fetch its line twice. */
	uint64_t tail = ring_advance(RING_OPEN, lane->published);

	for (int attempt = 0; attempt < SWAP_ATTEMPTS && tail & RING_OPEN; attempt++) {
		if (likely(atomic_compare_exchange_strong(&lane->control->tail, &tail, next))) {
			lane->published = lane->position;
			return (tail & RING_ARMED) != 0;
		}
	}
	lane_close(lane);
	return -EPIPE;
}

long datagram_send_as(int fd, const struct endpoint *source, const struct endpoint *destination,
		      struct iovec *parts, size_t count)
{
	alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct in6_pktinfo))] = { 0 };
	const bool ipv4 = endpoint_is_ipv4(source);
	const struct cmsghdr header = {
		CMSG_LEN(ipv4 ? sizeof(struct in_pktinfo) : sizeof(struct in6_pktinfo)),
		ipv4 ? SOL_IP : SOL_IPV6, ipv4 ? IP_PKTINFO : IPV6_PKTINFO
	};
	struct sockaddr_storage name;
	const struct msghdr message = { .msg_name = &name,
					.msg_namelen = endpoint_to_sockaddr(destination, &name),
					.msg_iov = parts,
					.msg_iovlen = count,
					.msg_control = control,
					.msg_controllen = header.cmsg_len };

	memcpy(control, &header, sizeof(header));
	if (ipv4)
		memcpy(control + CMSG_LEN(offsetof(struct in_pktinfo, ipi_spec_dst)),
		       source->address + 12, sizeof(struct in_addr));
	else
		memcpy(control + CMSG_LEN(0), source->address, sizeof(source->address));
	return sys_call(SYS_sendmsg, fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

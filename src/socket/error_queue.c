#include "socket/error_queue.h"

#include <errno.h>
#include <poll.h>

#include "base/clock.h"
#include "base/scratch.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "socket/frame.h"

#define FIRST_SIZE ((size_t)4096)
/* A TCP socket's receive buffer, which the kernel charges, grows by itself. */
#define LEAST_LIMIT ((size_t)256 * 1024)
#define MAX_CONTROL 1024
#define MAX_PAYLOAD ((size_t)65 * 1024)
/* Stamps keep coming while the program sends, which must not hold a call for ever. */
#define MAX_TURNS 4096
/* Keys wrap, and no stamp comes this late. */
#define KEY_HORIZON (INT32_C(1) << 29)

/* Followed by the control data and the payload. */
struct entry {
	alignas(struct cmsghdr) struct sockaddr_in6 name;
	uint32_t name_size, control_size, payload_size;
	int flags;
};

static size_t size_of(const struct entry *entry)
{
	return CMSG_ALIGN(sizeof(*entry) + entry->control_size + entry->payload_size);
}

static void free_memory(struct error_queue *queue)
{
	uint8_t *memory = queue->memory;

	/* First, so that a child that is forked meanwhile does not unmap it again. */
	queue->memory = NULL;
	if (memory)
		sys_unmap(memory, queue->size);
	queue->size = queue->head = queue->tail = 0;
}

static bool make_room(struct error_queue *queue, size_t wanted)
{
	const size_t used = queue->tail - queue->head;
	size_t size = FIRST_SIZE;
	uint8_t *memory;

	if (queue->tail + wanted <= queue->size)
		return true;
	while (size < 2 * used + wanted)
		size *= 2;
	memory = sys_map(size, -1);
	if (!memory)
		return false;
	if (used)
		memcpy(memory, queue->memory + queue->head, used);
	free_memory(queue);
	queue->memory = memory;
	queue->size = size;
	queue->tail = used;
	return true;
}

/* Returns where the payload goes, or NULL. A program may wait for any entry but a stamp. */
static uint8_t *append(struct error_queue *queue, const struct entry *entry, const void *control,
		       bool is_stamp)
{
	uint8_t *start;

	if ((is_stamp && queue->tail - queue->head >= queue->limit) ||
	    !make_room(queue, size_of(entry)))
		return NULL;
	start = queue->memory + queue->tail;
	memcpy(start, entry, sizeof(*entry));
	memcpy(start + sizeof(*entry), control, entry->control_size);
	queue->tail += size_of(entry);
	queue->count++;
	queue->edges++;
	return start + sizeof(*entry) + entry->control_size;
}

void error_queue_use(struct error_queue *queue, int fd)
{
	const int buffer = sys_socket_option(fd, SOL_SOCKET, SO_RCVBUF);

	lock_take(&queue->lock);
	queue->limit = max_u64(buffer > 0 ? (size_t)buffer : 0, LEAST_LIMIT);
	queue->is_used = true;
	lock_drop(&queue->lock);
}

void error_queue_stamp(struct error_queue *queue, const struct stamped_send *send, uint32_t type,
		       uint64_t time)
{
	const uint32_t flags = send->stamping->flags;
	const struct {
		struct sock_extended_err error;
		struct sockaddr_in6 offender;
	} report = { .error = { .ee_errno = ENOMSG,
				.ee_origin = SO_EE_ORIGIN_TIMESTAMPING,
				.ee_info = type,
				.ee_data = flags & SOF_TIMESTAMPING_OPT_ID ? send->key : 0 } };
	alignas(struct cmsghdr) char bytes[256] = { 0 };
	struct control control = { &(struct msghdr){ .msg_control = bytes }, 0, sizeof(bytes) };
	struct stamping stamping = *send->stamping;
	struct datagram payload = send->payload;
	struct frame frame = { 0 };
	struct entry entry = { 0 };
	uint8_t *to;

	/* These are reported whatever the socket wants for its input. */
	stamping.flags |= SOF_TIMESTAMPING_RX_SOFTWARE;
	stamping_put(&stamping, &control, time, 0);
	control_put(&control, send->ipv6 ? SOL_IPV6 : SOL_IP,
		    send->ipv6 ? IPV6_RECVERR : IP_RECVERR, &report,
		    send->ipv6 ? sizeof(report)
			       : sizeof(report.error) + sizeof(struct sockaddr_in));
	if (flags & SOF_TIMESTAMPING_OPT_TSONLY)
		payload.size = 0;
	else if (type != SCM_TSTAMP_ACK)
		frame_init(&frame, send->flow, send->protocol, &payload);
	entry.control_size = (uint32_t)control.used;
	entry.payload_size = (uint32_t)(frame.size + payload.size);
	lock_take(&queue->lock);
	to = append(queue, &entry, bytes, true);
	if (to) {
		memcpy(to, frame.headers, frame.size);
		datagram_take(&payload, to + frame.size, payload.size);
	}
	lock_drop(&queue->lock);
}

static struct sock_extended_err *find_stamp(struct msghdr *message)
{
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR(message, header)) {
		struct sock_extended_err *error = (void *)CMSG_DATA(header);

		if (((header->cmsg_level == SOL_IP && header->cmsg_type == IP_RECVERR) ||
		     (header->cmsg_level == SOL_IPV6 && header->cmsg_type == IPV6_RECVERR)) &&
		    error->ee_origin == SO_EE_ORIGIN_TIMESTAMPING)
			return error;
	}
	return NULL;
}

/* Returns false for a stamp that the program is not to see. */
static bool translate_key(struct error_queue *queue, uint32_t *key)
{
	struct key_shift *shift = queue->shifts;

	if (queue->has_named_keys)
		return true;
	if ((int32_t)(*key - queue->keys_seen) >= 0)
		queue->keys_seen = *key + 1;
	if ((int32_t)(*key - shift->from) > KEY_HORIZON)
		for (size_t i = 1; i < ARRAY_SIZE(queue->shifts); i++)
			shift[i] = *shift;
	while ((int32_t)(*key - shift->from) < 0 &&
	       shift < &queue->shifts[ARRAY_SIZE(queue->shifts) - 1])
		shift++;
	*key += shift->offset;
	return !shift->hides;
}

/* Needs the lock. Returns 0, or the kernel's error. */
static int absorb_one(struct error_queue *queue, int fd)
{
	alignas(struct cmsghdr) char control[MAX_CONTROL] = { 0 };
	struct scratch scratch;
	struct entry entry = { 0 };
	struct iovec part = { scratch_take(&scratch, MAX_PAYLOAD), MAX_PAYLOAD };
	struct msghdr message = { &entry.name, sizeof(entry.name), &part, 1,
				  control,     sizeof(control),	   0 };
	const long size = part.iov_base
				  ? sys_call(SYS_recvmsg, fd, &message, MSG_ERRQUEUE | MSG_DONTWAIT)
				  : -ENOMEM;
	struct sock_extended_err *stamp = size < 0 ? NULL : find_stamp(&message);

	if (size >= 0 && (!stamp || translate_key(queue, &stamp->ee_data))) {
		uint8_t *to;

		entry.name_size = message.msg_namelen;
		entry.control_size = (uint32_t)message.msg_controllen;
		entry.payload_size = (uint32_t)size;
		entry.flags = message.msg_flags;
		to = append(queue, &entry, control, stamp);
		if (to)
			memcpy(to, part.iov_base, (size_t)size);
	}
	scratch_drop(&scratch);
	return size < 0 ? (int)size : 0;
}

static bool absorb_all(struct error_queue *queue, int fd)
{
	int turns = 0;

	while (turns < MAX_TURNS && !absorb_one(queue, fd))
		turns++;
	return turns;
}

void error_queue_absorb(struct error_queue *queue, int fd)
{
	lock_take(&queue->lock);
	absorb_all(queue, fd);
	lock_drop(&queue->lock);
}

uint32_t error_queue_poll(struct error_queue *queue, int fd, uint32_t events)
{
	uint32_t result;

	if (!error_queue_is_used(queue))
		return sys_poll_one(fd, events);
	lock_take(&queue->lock);
	do
		result = sys_poll_one(fd, events);
	while (result & POLLERR && absorb_all(queue, fd));
	lock_drop(&queue->lock);
	return result;
}

static ssize_t deliver(const struct entry *entry, struct msghdr *message, int flags)
{
	struct msghdr stored = { .msg_control = (void *)(entry + 1),
				 .msg_controllen = entry->control_size };
	const uint8_t *payload = (const uint8_t *)(entry + 1) + entry->control_size;
	struct control control = { message, 0, message->msg_controllen };
	size_t done = 0;

	for (size_t i = 0; i < message->msg_iovlen && done < entry->payload_size; i++) {
		const size_t run =
			min_size(message->msg_iov[i].iov_len, entry->payload_size - done);

		if (!user_copy(message->msg_iov[i].iov_base, payload + done, run))
			return -EFAULT;
		done += run;
	}
	message->msg_flags = entry->flags | MSG_ERRQUEUE | (flags & MSG_CMSG_CLOEXEC) |
			     (done < entry->payload_size ? MSG_TRUNC : 0);
	for (struct cmsghdr *header = CMSG_FIRSTHDR(&stored); header;
	     header = CMSG_NXTHDR(&stored, header))
		control_put(&control, header->cmsg_level, header->cmsg_type, CMSG_DATA(header),
			    header->cmsg_len - CMSG_LEN(0));
	message->msg_controllen = control.used;
	return message_set_name(message, &entry->name, entry->name_size) ? (ssize_t)done : -EFAULT;
}

ssize_t error_queue_read(struct error_queue *queue, int fd, struct msghdr *message, int flags)
{
	ssize_t result = 0;

	lock_take(&queue->lock);
	while (!queue->count && !result)
		result = absorb_one(queue, fd);
	if (queue->count) {
		const struct entry *entry = (const void *)(queue->memory + queue->head);

		result = deliver(entry, message, flags);
		queue->head += size_of(entry);
		if (!--queue->count)
			queue->head = queue->tail = 0;
		if (!queue->count && queue->size > 4 * FIRST_SIZE)
			free_memory(queue);
	}
	lock_drop(&queue->lock);
	return result;
}

void error_queue_shift_keys(struct error_queue *queue, struct key_shift shift)
{
	lock_take(&queue->lock);
	if (queue->shifts->from != shift.from)
		memmove(queue->shifts + 1, queue->shifts, sizeof(queue->shifts) - sizeof(shift));
	*queue->shifts = shift;
	lock_drop(&queue->lock);
}

void error_queue_restart_keys(struct error_queue *queue)
{
	lock_take(&queue->lock);
	memset(queue->shifts, 0, sizeof(queue->shifts));
	queue->keys_seen = 0;
	lock_drop(&queue->lock);
}

void error_queue_free(struct error_queue *queue)
{
	if (!error_queue_is_used(queue))
		return;
	lock_reset(&queue->lock);
	queue->count = 0;
	free_memory(queue);
}

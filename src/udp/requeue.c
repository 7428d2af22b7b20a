/*
 * Moves what fast paths have queued to the kernel socket, for readers that cannot see the queue:
 * another program, or a call that Shunt leaves to the kernel. A datagram has to arrive there from
 * its true source, which takes a socket that can send as that source.
 */
#include <linux/sock_diag.h>

#include "base/envelope.h"
#include "base/sys.h"
#include "session/owner.h"
#include "udp/internal.h"

/* A socket that sends one flow's datagrams. */
struct resender {
	struct flow flow;
	int fd;
	uint8_t hop_limit;
	bool raw, owned;
};

static bool sends_as_it_did(int fd, const struct dgram_ring *ring)
{
	uint64_t cookie = 0;

	/* A sender that has gone on through the kernel may have left a datagram unfinished. */
	return !sys_getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, sizeof(cookie)) &&
	       cookie == ring->source_cookie && !atomic_load(&ring->control->bypassed) &&
	       sys_socket_option(fd, SOL_UDP, UDP_CORK) <= 0;
}

static int keep_if(int fd, bool works)
{
	if (fd >= 0 && !works)
		sys_close(fd);
	return works ? fd : -1;
}

static int open_socket(const struct endpoint *source, int type)
{
	return (int)sys_call(SYS_socket, endpoint_is_ipv4(source) ? AF_INET : AF_INET6,
			     type | SOCK_CLOEXEC, IPPROTO_UDP);
}

/* Serves any source, but needs CAP_NET_RAW. */
static int open_raw(const struct endpoint *source)
{
	const int fd = open_socket(source, SOCK_RAW), on = 1;
	const int checksum = offsetof(struct udphdr, check);

	if (fd < 0)
		return fd;
	if (endpoint_is_ipv4(source))
		return keep_if(fd, !sys_setsockopt(fd, SOL_IP, IP_TRANSPARENT, &on, sizeof(on)));
	return keep_if(fd, !sys_setsockopt(fd, SOL_IPV6, IPV6_TRANSPARENT, &on, sizeof(on)) &&
				   !sys_setsockopt(fd, SOL_IPV6, IPV6_CHECKSUM, &checksum,
						   sizeof(checksum)));
}

/* The socket that the sender named, which the kernel lends to a process that may trace it. */
static int borrow(const struct dgram_ring *ring)
{
	const int process =
		ring->source_pid ? (int)sys_call(SYS_pidfd_open, ring->source_pid, 0) : -1;
	int fd;

	if (process < 0)
		return process;
	fd = (int)sys_call(SYS_pidfd_getfd, process, load_relaxed(&ring->control->source_fd), 0);
	sys_close(process);
	return keep_if(fd, fd >= 0 && sends_as_it_did(fd, ring));
}

/* For a sender on this host that has closed its socket. */
static int open_at(const struct endpoint *source)
{
	const int fd = open_socket(source, SOCK_DGRAM);
	struct sockaddr_storage name;
	const socklen_t size = endpoint_to_sockaddr(source, &name);

	return keep_if(fd, fd >= 0 && !sys_call(SYS_bind, fd, &name, size));
}

static void resender_close(struct resender *resender)
{
	if (resender->owned && resender->fd >= 0)
		sys_close(resender->fd);
	*resender = (struct resender){ .fd = -1 };
}

static void resender_open(struct resender *resender, const struct dgram *dgram,
			  const struct dgram_ring *ring, const struct arrival *arrival)
{
	const struct flow *flow = &arrival->flow;
	const int named = load_relaxed(&ring->control->source_fd);
	struct owner owner;

	resender_close(resender);
	resender->flow = *flow;
	resender->hop_limit = arrival->hop_limit;
	/* Other sockets would get a group's datagram too, or a flow that has moved to them. */
	if (endpoint_is_multicast(&flow->local) ||
	    owner_find_receiver(&owner, &flow->remote, &flow->local, arrival->interface) ||
	    owner.cookie != dgram->options.cookie)
		return;
	resender->owned = !sends_as_it_did(named, ring);
	resender->fd = resender->owned ? open_raw(&flow->remote) : named;
	resender->raw = resender->owned && resender->fd >= 0;
	if (resender->fd < 0)
		resender->fd = borrow(ring);
	if (resender->fd < 0)
		resender->fd = open_at(&flow->remote);
}

static bool resend(const struct resender *resender, const struct queued *queued)
{
	const struct flow *flow = &resender->flow;
	struct udphdr header = { .source = flow->remote.port,
				 .dest = flow->local.port,
				 .len = htons((uint16_t)(sizeof(header) + queued->record.size)) };
	struct iovec parts[3] = { { &header, resender->raw ? sizeof(header) : 0 } };
	struct envelope envelope = { .flow = { flow->remote, flow->local },
				     .traffic_class = queued->record.traffic_class,
				     .hop_limit = resender->hop_limit };

	if (resender->raw)
		envelope.flow.remote.port = 0;
	dgram_ring_locate(queued->ring, queued_payload(queued), queued->record.size, parts + 1);
	return envelope_send(&envelope, resender->fd, parts, 3) >= 0;
}

/* False if it stays where it is. Needs the sink lock, which keeps its bytes from being reused. */
static bool move(const struct resender *resender, const struct queued *queued, int fd)
{
	uint64_t head = queued->end;
	uint32_t drops;

	if (resender->fd < 0)
		return false;
	drops = dgram_kernel_memory(fd, SK_MEMINFO_DROPS, 0);
	if (!queued_pop(queued) ||
	    (resend(resender, queued) && dgram_kernel_memory(fd, SK_MEMINFO_DROPS, 0) == drops))
		return true;
	atomic_compare_exchange_strong(&queued->ring->control->head, &head, queued->position);
	return false;
}

/* What is left of the ring is to be read after what was moved. */
static void leave_behind(struct dgram *dgram, struct queued *queued, uint32_t moved)
{
	struct dgram_ring *ring = queued->ring;

	ring->stuck = true;
	if (!moved || !queued_is_current(queued))
		return;
	queued->record.flags |= DATAGRAM_AFTER_KERNEL;
	memcpy(ring->data + dgram_ring_offset(ring, queued->position), &queued->record,
	       sizeof(queued->record));
	ring->settled = queued->position + 1;
	dgram->receiver.kernel_owed = moved;
}

static void move_all(struct dgram *dgram, int fd, bool from_other_hosts)
{
	const uint32_t capacity = load_relaxed(&dgram->sink.capacity);
	const uint32_t before = dgram_kernel_memory(fd, SK_MEMINFO_RMEM_ALLOC, 0);
	struct resender resender = { .fd = -1 };
	struct queued next;
	uint32_t moved = 0;

	/* Bounded, since a writer can open its ring again. */
	while (moved < DGRAM_RING_MAX_SIZE && queue_peek(&dgram->queue, capacity, &next) &&
	       !next.ring->stuck) {
		struct dgram_ring_prefix storage;
		const struct arrival *arrival = &queued_prefix(&next, &storage)->arrival;
		const bool may_move = from_other_hosts || !next.ring->prefix_size;

		if (may_move && memcmp(&arrival->flow, &resender.flow, sizeof(resender.flow)) != 0)
			resender_open(&resender, dgram, next.ring, arrival);
		if (may_move && move(&resender, &next, fd))
			moved += next.record.size + KERNEL_OVERHEAD;
		else
			leave_behind(dgram, &next, moved ? before + moved : 0);
	}
	resender_close(&resender);
}

/* Moved now, they would come after what their senders have sent through the kernel since. */
static bool would_be_overtaken(const struct queue *queue, int fd)
{
	return queue_precedes_kernel(queue) && sys_poll_one(fd, POLLIN) & POLLIN;
}

void dgram_requeue(struct dgram *dgram, int fd, bool is_needed)
{
	struct queue *queue = &dgram->queue;
	bool moves;

	if (!load_relaxed(&queue->count))
		return;
	dgram_progress(dgram);
	lock_take(&dgram->sink_lock);
	/* First, so that a writer that turns to the kernel either waits or is seen to have turned.
	 */
	queue_for_each(ring, queue)
		atomic_store(&ring->control->requeuing, 1);
	moves = is_needed || !would_be_overtaken(queue, fd);
	queue_for_each(ring, queue)
		if (!ring->prefix_size)
			dgram_ring_close(ring);
	if (moves && !queue_is_empty(queue))
		move_all(dgram, fd, is_needed);
	queue_for_each(ring, queue) {
		ring->stuck = false;
		atomic_store(&ring->control->requeuing, 0);
	}
	lock_drop(&dgram->sink_lock);
	dgram->receiver.choice = CHOICE_NONE;
	socket_watch_doubt(&dgram->watch, POLLIN);
}

void dgram_keep_order(struct dgram *dgram)
{
	/* A new filter would judge them again. */
	if (!dgram->options.value[DGRAM_FILTER] && queue_follows_kernel(&dgram->queue) &&
	    sys_poll_one(dgram_fd(dgram), POLLIN) & POLLIN)
		dgram_requeue(dgram, dgram_fd(dgram), false);
}

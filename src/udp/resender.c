#include "udp/resender.h"

#include "base/datagram_socket.h"
#include "base/envelope.h"
#include "base/sys.h"
#include "session/owner.h"

static bool has_cookie(int fd, uint64_t wanted)
{
	return wanted && sys_socket_cookie(fd, SO_COOKIE) == wanted;
}

static bool sends_as_it_did(int fd, const struct dgram_ring *ring)
{
	/* A sender that has gone on through the kernel may have left a datagram unfinished. */
	return has_cookie(fd, ring->source_cookie) && !atomic_load(&ring->control->bypassed) &&
	       sys_socket_option(fd, SOL_UDP, UDP_CORK) <= 0;
}

static int keep_if(int fd, bool works)
{
	if (fd >= 0 && !works)
		sys_close(fd);
	return works ? fd : -1;
}

/* Serves any source, but needs CAP_NET_RAW. */
static int open_raw(const struct endpoint *source)
{
	const int fd = datagram_socket_open(source, SOCK_RAW);

	if (fd < 0)
		return fd;
	if (endpoint_is_ipv4(source))
		return keep_if(fd, !sys_set_socket_option(fd, SOL_IP, IP_TRANSPARENT, 1));
	return keep_if(fd, !sys_set_socket_option(fd, SOL_IPV6, IPV6_TRANSPARENT, 1) &&
				   !sys_set_socket_option(fd, SOL_IPV6, IPV6_CHECKSUM,
							  offsetof(struct udphdr, check)));
}

/* The kernel lends a descriptor to a process that may trace its holder. */
static int borrow(int pid, int number)
{
	const int process = pid ? (int)sys_call(SYS_pidfd_open, pid, 0) : -1;
	int fd;

	if (process < 0)
		return process;
	fd = (int)sys_call(SYS_pidfd_getfd, process, number, 0);
	sys_close(process);
	return fd;
}

static void open_for_socket(struct resender *resender, const struct dgram *dgram,
			    const struct dgram_ring *ring)
{
	const struct flow *flow = &resender->arrival.flow;
	const int named = load_relaxed(&ring->control->source_fd);
	struct owner owner;
	int fd;

	/* The flow may have moved to another socket. */
	if (owner_find_receiver(&owner, &flow->remote, &flow->local, resender->arrival.interface) ||
	    owner.cookie != dgram->options.cookie)
		return;
	resender->owned = !sends_as_it_did(named, ring);
	fd = resender->owned ? open_raw(&flow->remote) : named;
	resender->raw = resender->owned && fd >= 0;
	if (fd < 0) {
		fd = borrow(ring->source_pid, named);
		fd = keep_if(fd, fd >= 0 && sends_as_it_did(fd, ring));
	}
	/* The sender may have closed its socket. */
	if (fd < 0) {
		fd = datagram_socket_open(&flow->remote, SOCK_DGRAM);
		fd = keep_if(fd, fd >= 0 && !datagram_socket_aim(SYS_bind, fd, &flow->remote, 0));
	}
	resender->fd = fd;
}

struct audience {
	const struct arrival *arrival;
	uint64_t cookie;
	bool has_this, has_other;
};

static void count_hearer(const struct port_user *user, void *context)
{
	struct audience *audience = context;
	const struct arrival *arrival = audience->arrival;
	const struct flow sent = { arrival->flow.remote, arrival->flow.local };

	if (port_user_admits(user, &sent, arrival->interface))
		*(user->owner.cookie == audience->cookie ? &audience->has_this
							 : &audience->has_other) = true;
}

/* With no member on this host, a TTL of 0 does not keep a datagram off the link. */
static bool hears_alone(const struct dgram *dgram, const struct arrival *arrival)
{
	struct audience audience = { arrival, dgram->options.cookie, false, false };

	return groups_admit(dgram->receiver.groups, arrival) &&
	       !owner_visit_port(arrival->flow.local.port, count_hearer, &audience) &&
	       audience.has_this && !audience.has_other;
}

/* The sender's own socket cannot serve, since no control message gives a TTL of 0. */
static int open_beside_publisher(const struct dgram *dgram, const struct flow *flow)
{
	struct subscriber *subscriber = dgram->receiver.local.subscriber;
	const struct sending_socket sender =
		subscriber ? subscriber->ops->find_sender(subscriber, flow)
			   : (struct sending_socket){ 0 };
	/* Closing a borrowed copy of its own socket would cost the process its locks on that. */
	const bool is_own = has_cookie(sender.fd, sender.cookie);
	const int holder = is_own ? sender.fd : borrow(sender.pid, sender.fd);
	int fd = datagram_socket_open(&flow->remote, SOCK_DGRAM);

	fd = keep_if(fd, fd >= 0 && !datagram_socket_share_port(
					    fd, &flow->remote,
					    has_cookie(holder, sender.cookie) ? holder : -1));
	if (!is_own && holder >= 0)
		sys_close(holder);
	return fd;
}

/* The kernel cannot give a group's datagram to just one of several sockets. */
static void open_for_group(struct resender *resender, const struct dgram *dgram)
{
	const struct flow *flow = &resender->arrival.flow;
	const bool ipv4 = endpoint_is_ipv4(&flow->local);
	int fd;

	if (!hears_alone(dgram, &resender->arrival))
		return;
	fd = open_raw(&flow->remote);
	resender->owned = true;
	resender->raw = fd >= 0;
	if (fd < 0)
		fd = open_beside_publisher(dgram, flow);
	resender->fd = keep_if(
		fd, !sys_set_socket_option(fd, ipv4 ? SOL_IP : SOL_IPV6,
					   ipv4 ? IP_MULTICAST_TTL : IPV6_MULTICAST_HOPS, 0));
}

void resender_aim(struct resender *resender, const struct dgram *dgram,
		  const struct dgram_ring *ring, const struct arrival *arrival)
{
	if (!memcmp(&arrival->flow, &resender->arrival.flow, sizeof(arrival->flow)) &&
	    arrival->interface == resender->arrival.interface)
		return;
	resender_close(resender);
	resender->arrival = *arrival;
	if (endpoint_is_multicast(&arrival->flow.local))
		open_for_group(resender, dgram);
	else
		open_for_socket(resender, dgram, ring);
}

bool resender_send(const struct resender *resender, const struct queued *queued)
{
	const struct flow *flow = &resender->arrival.flow;
	struct udphdr header = { .source = flow->remote.port,
				 .dest = flow->local.port,
				 .len = htons((uint16_t)(sizeof(header) + queued->record.size)) };
	struct iovec parts[3] = { { &header, resender->raw ? sizeof(header) : 0 } };
	struct envelope envelope = { .flow = { flow->remote, flow->local },
				     .traffic_class = queued->record.traffic_class };

	if (endpoint_is_multicast(&flow->local))
		envelope.interface = resender->arrival.interface;
	else
		envelope.hop_limit = resender->arrival.hop_limit;
	if (resender->raw)
		envelope.flow.remote.port = 0;
	dgram_ring_locate(queued->ring, queued_payload(queued), queued->record.size, parts + 1);
	return envelope_send(&envelope, resender->fd, parts, 3) >= 0;
}

void resender_close(struct resender *resender)
{
	if (resender->owned && resender->fd >= 0)
		sys_close(resender->fd);
	*resender = (struct resender){ .fd = -1 };
}

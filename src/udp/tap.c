/* Shows a UDP socket's datagrams to the tap, with the addresses that their packets have. */
#include <linux/sockios.h>

#include "base/netlink.h"
#include "base/sys.h"
#include "udp/route.h"

/* A rule for either role covers both directions, since a request is little use without its reply.
 */
static bool is_recorded(const struct dgram *dgram, enum direction direction,
			const struct flow *flow)
{
	const enum role own = direction == TX ? ROLE_CLIENT : ROLE_SERVER;
	const enum role other = direction == TX ? ROLE_SERVER : ROLE_CLIENT;

	if (!config.records)
		return false;
	if (endpoint_is_wildcard(&flow->local) &&
	    config_may_record(flow, dgram->options.flow.remote.port))
		return true;
	return dgram_policy(dgram, own, flow).record != config.policy.record
		       ? !config.policy.record
		       : dgram_policy(dgram, other, flow).record;
}

/* `record` has its flags, path, segment and length. */
static ALWAYS_INLINE void show(struct dgram *dgram, enum direction direction,
			       const struct flow *flow, struct capture_record *record,
			       const struct datagram *bytes)
{
	struct tap *tap = &dgram->taps[direction];

	if (unlikely(!tap_takes_bytes()))
		return;
	if (unlikely(!tap->socket || memcmp(&tap->flow, flow, sizeof(*flow)) != 0))
		tap_aim(tap, dgram_fd(dgram), flow, is_recorded(dgram, direction, flow));
	if (!tap_is_wanted(tap))
		return;
	record->kind = CAPTURE_DATAGRAM;
	record->direction = (uint8_t)direction;
	record->size = (uint16_t)min_size(bytes->size, CAPTURE_MAX_PAYLOAD);
	record->time = clock_wall();
	record->age =
		(uint32_t)min_u64((record->time - dgram->birth) / MICROSECOND + 1, UINT32_MAX);
	tap_show(tap, record, bytes);
}

void dgram_tap_fast_send(struct dgram *dgram, const struct route *route,
			 const struct datagram *datagram)
{
	struct capture_record record = { .path = (uint8_t)route->transport->path,
					 .length = (uint16_t)datagram->size };

	show(dgram, TX, &route->flow, &record, datagram);
}

void dgram_tap_segments(struct dgram *dgram, const struct route *route, const struct datagram *rest,
			size_t segment)
{
	struct capture_record record = { .path = PATH_KERNEL,
					 .segment = (uint32_t)segment,
					 .length = (uint16_t)rest->size };

	show(dgram, TX, &route->flow, &record, rest);
}

/* The first send binds a socket, and the next upkeep is the first to know. */
static struct endpoint bound_address(const struct dgram *dgram)
{
	struct endpoint local = dgram->options.flow.local;

	if (!local.port)
		endpoint_of_socket(&local, dgram_fd(dgram), SYS_getsockname);
	return local;
}

static struct endpoint peer_of(const struct dgram *dgram, const struct msghdr *message)
{
	struct endpoint peer = dgram->options.flow.remote;

	if (!(message->msg_name &&
	      endpoint_from_sockaddr(&peer, message->msg_name, message->msg_namelen)) &&
	    !peer.port)
		endpoint_of_socket(&peer, dgram_fd(dgram), SYS_getpeername);
	return peer;
}

/* False if it stays the wildcard. */
static bool find_source(const struct dgram *dgram, const struct origin *origin, struct flow *flow)
{
	static const struct origin any;
	const struct tap *tap = &dgram->taps[TX];
	const struct endpoint bound = bound_address(dgram);
	struct hop hop;

	flow->local = bound;
	if (!endpoint_is_wildcard(&bound) && !endpoint_is_multicast(&bound))
		return true;
	/* A look-up costs more than the send did. */
	if (tap->socket && endpoint_same_address(&tap->flow.remote, &flow->remote) &&
	    clock_coarse() < tap->next_look && !memcmp(origin, &any, sizeof(any)))
		hop.source = tap->flow.local;
	else if (dgram_find_hop(dgram, &flow->remote, origin, &hop))
		return false;
	flow->local = hop.source;
	flow->local.port = bound.port;
	return true;
}

void dgram_tap_kernel_send(struct dgram *dgram, const struct mmsghdr *entry, int flags)
{
	const struct msghdr *message = &entry->msg_hdr;
	struct tap *tap = &dgram->taps[TX];
	struct flow flow = { .remote = peer_of(dgram, message) };
	const bool ipv4 = endpoint_is_ipv4(&flow.remote);
	struct outgoing outgoing = outgoing_by_options(&dgram->options, ipv4);
	struct capture_record record = { .path = PATH_KERNEL, .length = (uint16_t)entry->msg_len };
	const uint64_t now = clock_coarse();

	if (message->msg_controllen)
		outgoing_overlay(&outgoing, &dgram->options, message, ipv4);
	if (!find_source(dgram, &outgoing.origin, &flow) || message->msg_controllen)
		tap->next_look = 0;
	else if (now >= tap->next_look)
		tap->next_look = now + SECOND;
	if (flags & MSG_MORE || dgram->options.value[DGRAM_CORK])
		record.flags |= CAPTURE_MORE;
	tap->is_corked = record.flags & CAPTURE_MORE;
	record.segment = outgoing.segment;
	show(dgram, TX, &flow, &record,
	     &(struct datagram){ .parts = message->msg_iov, .size = entry->msg_len });
}

/* Some failures make the kernel throw away the start of the datagram. */
void dgram_tap_failed_send(struct dgram *dgram)
{
	struct tap *tap = &dgram->taps[TX];

	if (!tap->is_corked || !tap_is_wanted(tap) || sys_ioctl_count(dgram_fd(dgram), SIOCOUTQ))
		return;
	tap->is_corked = false;
	tap_note(tap, CAPTURE_UNCORK, TX, CAPTURE_CUT);
}

void dgram_tap_splice(struct dgram *dgram, enum direction direction, size_t size)
{
	const struct flow flow = { bound_address(dgram), peer_of(dgram, &(struct msghdr){ 0 }) };

	for (size_t left = size; left; left -= min_size(left, CAPTURE_MAX_PAYLOAD))
		show(dgram, direction, &flow,
		     &(struct capture_record){
			     .flags = CAPTURE_HIDDEN,
			     .path = PATH_KERNEL,
			     .length = (uint16_t)min_size(left, CAPTURE_MAX_PAYLOAD) },
		     &(struct datagram){ 0 });
}

void dgram_tap_uncork(struct dgram *dgram)
{
	struct tap *tap = &dgram->taps[TX];

	if (tap->socket && tap_is_wanted(tap) && !dgram->options.value[DGRAM_CORK])
		tap_note(tap, CAPTURE_UNCORK, TX, 0);
}

void dgram_tap_fast_read(struct dgram *dgram, const struct arrival *arrival, enum path path,
			 const struct datagram *copy, size_t size, size_t segment)
{
	struct capture_record record = { .flags = copy->size < size ? CAPTURE_CUT : 0,
					 .path = (uint8_t)path,
					 .segment = (uint32_t)segment,
					 .length = (uint16_t)size };

	show(dgram, RX, &arrival->flow, &record, copy);
}

void dgram_tap_direct_read(struct dgram *dgram, const struct arrival *arrival,
			   const struct iovec *part, size_t size)
{
	if (tap_times_reads())
		stats_count_delay(dgram->stats, FOREVER);
	dgram_tap_fast_read(dgram, arrival, PATH_RDMA,
			    &(struct datagram){ .parts = part, .size = size }, size, 0);
}

bool dgram_tap_needs_destination(const struct dgram *dgram)
{
	return dgram_tap_is_on() && dgram_may_peek(dgram) &&
	       endpoint_is_wildcard(&dgram->options.flow.local) && !process_is_sandboxed;
}

int dgram_tap_find_destination(struct dgram *dgram, unsigned int own_reads)
{
	struct arrival arrival = { 0 };
	int error;

	dgram->receiver.next_flow = (struct flow){ 0 };
	if (!is_single_threaded() && pollable_count_reads(&dgram->pollable) > own_reads)
		return 0;
	error = dgram_peek_arrival(dgram, &arrival);
	dgram->receiver.next_flow = arrival.flow;
	return error == -EAGAIN ? 0 : error;
}

static uint32_t gro_segment(const struct msghdr *message)
{
	struct control_item item;
	size_t offset = 0;

	while (control_next(message, &offset, &item) > 0)
		if (item.level == SOL_UDP && item.type == UDP_GRO && item.number > 0)
			return (uint32_t)item.number;
	return 0;
}

void dgram_tap_kernel_read(struct dgram *dgram, const struct msghdr *message, size_t size)
{
	const struct flow peeked = dgram->receiver.next_flow;
	struct flow flow = { bound_address(dgram), peer_of(dgram, message) };
	struct capture_record record = { .path = PATH_KERNEL, .length = (uint16_t)size };
	struct datagram copy = { .parts = message->msg_iov };

	dgram->receiver.next_flow = (struct flow){ 0 };
	for (size_t i = 0; i < message->msg_iovlen; i++)
		copy.size += min_size(message->msg_iov[i].iov_len, CAPTURE_MAX_PAYLOAD);
	record.flags = (uint8_t)(message->msg_flags & MSG_TRUNC ? CAPTURE_CUT : 0);
	copy.size = min_size(copy.size, size);
	if (endpoint_is_wildcard(&flow.local) && endpoint_equal(&peeked.remote, &flow.remote))
		memcpy(flow.local.address, peeked.local.address, sizeof(flow.local.address));
	record.segment = dgram->options.value[DGRAM_GRO] ? gro_segment(message) : 0;
	show(dgram, RX, &flow, &record, &copy);
}

#include "transport/shm/kernel_copy.h"

#include <errno.h>
#include <linux/filter.h>
#include <netinet/udp.h>

#include "base/datagram_socket.h"
#include "base/envelope.h"
#include "base/netlink.h"
#include "base/ownfd.h"
#include "base/scratch.h"
#include "base/sys.h"

#define PROBE_WAIT (20 * MILLISECOND)
/* Where the last four bytes of the source lie in each IP header. */
#define SOURCE_OFFSET_IPV4 12
#define SOURCE_OFFSET_IPV6 20

#define LOAD_ANCILLARY(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)SKF_AD_OFF + (field))
#define UNLESS_EQUAL_SKIP(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, count)
#define STEPS_PER_FLOW 9

static int attach(int fd, struct sock_filter *steps, size_t count)
{
	const struct sock_fprog program = { (unsigned short)count, steps };

	return sys_setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program));
}

static void take_option(int to, int from, int level, int name)
{
	const int value = sys_socket_option(from, level, name);

	/* The kernel doubles a buffer's size. */
	if (value >= 0)
		sys_set_socket_option(to, level, name,
				      level == SOL_SOCKET && name == SO_SNDBUF ? value / 2 : value);
}

void kernel_copy_follow(const struct kernel_copy *copy, const struct tx_channel_request *request)
{
	take_option(ownfd_number(&copy->fd), *request->fd, SOL_SOCKET, SO_PRIORITY);
	take_option(ownfd_number(&copy->fd), *request->fd, SOL_SOCKET, SO_SNDBUF);
}

static int take_options(int fd, const struct tx_channel_request *request)
{
	const struct ip_mreqn way = { .imr_ifindex = request->interface };

	take_option(fd, *request->fd, SOL_SOCKET, SO_BINDTOIFINDEX);
	take_option(fd, *request->fd, SOL_SOCKET, SO_NO_CHECK);
	if (endpoint_is_ipv4(&request->flow.remote)) {
		take_option(fd, *request->fd, SOL_IP, IP_MTU_DISCOVER);
		return sys_set_socket_option(fd, SOL_IP, IP_TOS, request->traffic_class) ||
		       sys_set_socket_option(fd, SOL_IP, IP_MULTICAST_TTL, request->hop_limit) ||
		       sys_setsockopt(fd, SOL_IP, IP_MULTICAST_IF, &way, sizeof(way));
	}
	take_option(fd, *request->fd, SOL_IPV6, IPV6_MTU_DISCOVER);
	take_option(fd, *request->fd, SOL_IPV6, IPV6_DONTFRAG);
	return sys_set_socket_option(fd, SOL_IPV6, IPV6_TCLASS, request->traffic_class) ||
	       sys_set_socket_option(fd, SOL_IPV6, IPV6_MULTICAST_HOPS, request->hop_limit) ||
	       sys_set_socket_option(fd, SOL_IPV6, IPV6_MULTICAST_IF, request->interface);
}

/* No call tells a socket's hash. So a filter cuts each of four probes to one byte's worth of it. */
static uint32_t read_mark(const struct kernel_copy *copy, int probe, struct envelope envelope)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_B | BPF_ABS, sizeof(struct udphdr)),
		BPF_STMT(BPF_MISC | BPF_TAX, 0),
		LOAD_ANCILLARY(SKF_AD_RXHASH),
		BPF_STMT(BPF_ALU | BPF_RSH | BPF_X, 0),
		BPF_STMT(BPF_ALU | BPF_AND | BPF_K, UINT8_MAX),
		BPF_STMT(BPF_ALU | BPF_ADD | BPF_K, sizeof(struct udphdr)),
		BPF_STMT(BPF_RET | BPF_A, 0),
	};
	uint8_t bytes[UINT8_MAX] = { 0 };
	uint32_t mark = 0;

	if (endpoint_is_wildcard(&envelope.flow.local))
		endpoint_set_address(&envelope.flow.local, &(in_addr_t){ htonl(INADDR_LOOPBACK) },
				     sizeof(in_addr_t));
	envelope.flow.remote = envelope.flow.local;
	envelope.flow.remote.port = 0;
	if (attach(probe, steps, ARRAY_SIZE(steps)) ||
	    datagram_socket_aim(SYS_bind, probe, &envelope.flow.remote, envelope.interface) ||
	    datagram_socket_aim(SYS_connect, probe, &envelope.flow.local, envelope.interface) ||
	    endpoint_of_socket(&envelope.flow.remote, probe, SYS_getsockname))
		return 0;
	for (; bytes[0] < 32; bytes[0] += 8) {
		struct pollfd arrival = { .fd = probe, .events = POLLIN };
		struct timespec wait = clock_to_timespec(PROBE_WAIT);
		long size = envelope_send(&envelope, ownfd_number(&copy->fd),
					  &(struct iovec){ bytes, sizeof(bytes) }, 1);

		if (size > 0 && sys_call(SYS_ppoll, &arrival, 1, &wait, NULL, SYS_SIGSET_SIZE) >= 0)
			size = sys_call(SYS_recvfrom, probe, NULL, 0, MSG_TRUNC, NULL, NULL);
		if (size < 0)
			return 0;
		mark |= (uint32_t)size << bytes[0];
	}
	return mark;
}

static int set_up(struct kernel_copy *copy, const struct tx_channel_request *request)
{
	const int fd = ownfd_number(&copy->fd);
	struct hop usual;
	int probe, error = take_options(fd, request) ? -EINVAL : 0;

	if (!error)
		error = datagram_socket_share_port(fd, &request->flow.local, *request->fd);
	if (!error)
		error = datagram_socket_aim(SYS_connect, fd, &request->flow.remote,
					    request->interface);
	if (!error)
		error = ownfd_open(&probe, datagram_socket_open(&request->flow.remote, SOCK_DGRAM));
	if (error)
		return error;
	copy->mark = read_mark(
		copy, ownfd_number(&probe),
		(struct envelope){
			.flow = request->flow,
			.interface =
				endpoint_is_link_local(&request->flow.local) ? request->interface : 0 });
	ownfd_close(&probe);
	copy->traffic_class = request->traffic_class;
	copy->room.left = 0;
	copy->has_source = !hop_find(&usual, &(struct flow){ .remote = request->flow.remote },
				     request->interface) &&
			   endpoint_same_address(&usual.source, &request->flow.local);
	kernel_copy_follow(copy, request);
	return copy->mark ? 0 : -EOPNOTSUPP;
}

int kernel_copy_open(struct kernel_copy *copy, const struct tx_channel_request *request)
{
	int error = ownfd_open(&copy->fd, datagram_socket_open(&request->flow.remote, SOCK_DGRAM));

	if (!error)
		error = set_up(copy, request);
	if (error)
		ownfd_close(&copy->fd);
	return error;
}

size_t kernel_copy_reserve(struct kernel_copy *copy, const struct tx_channel_request *request,
			   const struct datagram *datagrams, size_t count)
{
	size_t taken = 0;

	if (!send_room_find(&copy->room, ownfd_number(&copy->fd), *request->fd))
		return 0;
	while (taken < count && (copy->room.left > 0 || datagrams[taken].flags & DATAGRAM_JOINED))
		send_room_charge(&copy->room, datagrams[taken++].size);
	return taken;
}

size_t kernel_copy_send(struct kernel_copy *copy, const struct tx_channel_request *request,
			const struct datagram *datagrams, size_t count)
{
	for (size_t next = 0; next < count;) {
		const struct datagram *first = &datagrams[next++];
		struct envelope envelope = { .flow = request->flow,
					     .interface = request->interface,
					     .traffic_class = first->traffic_class };
		struct msghdr message = { .msg_iov = (struct iovec *)first->parts };
		struct envelope_space space;
		size_t size = first->size;

		for (; next < count && datagrams[next].flags & DATAGRAM_JOINED; next++) {
			envelope.segment = (uint16_t)first->size;
			size += datagrams[next].size;
		}
		for (size_t covered = 0; covered < size;)
			covered += first->parts[message.msg_iovlen++].iov_len;
		/* Without one, the kernel has the route at hand. */
		if (envelope.segment || !copy->has_source ||
		    first->traffic_class != copy->traffic_class)
			envelope_fill(&envelope, &message, &space);
		if (sys_call(SYS_sendmsg, ownfd_number(&copy->fd), &message, MSG_NOSIGNAL) < 0)
			return (size_t)(first - datagrams);
	}
	/* Now, so that the next datagram's members do not wait for it. */
	send_room_find(&copy->room, ownfd_number(&copy->fd), *request->fd);
	return count;
}

/* The source counts too, or a sender could have another's datagrams dropped. */
static void write_steps(struct sock_filter *steps, const struct marked_flow *flow)
{
	const struct endpoint *source = &flow->arrival->flow.remote;
	const uint32_t offset = endpoint_is_ipv4(source) ? SOURCE_OFFSET_IPV4 : SOURCE_OFFSET_IPV6;
	uint32_t address;

	memcpy(&address, source->address + 12, sizeof(address));
	memcpy(steps,
	       (const struct sock_filter[STEPS_PER_FLOW]){
		       LOAD_ANCILLARY(SKF_AD_RXHASH),
		       UNLESS_EQUAL_SKIP(flow->mark, 7),
		       LOAD_ANCILLARY(SKF_AD_IFINDEX),
		       UNLESS_EQUAL_SKIP((uint32_t)flow->arrival->interface, 5),
		       BPF_STMT(BPF_LD | BPF_H | BPF_ABS, offsetof(struct udphdr, source)),
		       UNLESS_EQUAL_SKIP(ntohs(source->port), 3),
		       BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)SKF_NET_OFF + offset),
		       UNLESS_EQUAL_SKIP(ntohl(address), 1),
		       BPF_STMT(BPF_RET | BPF_K, 0),
	       },
	       STEPS_PER_FLOW * sizeof(*steps));
}

int kernel_copy_filter(int fd, const struct marked_flow *flows, size_t count)
{
	const size_t length = count * STEPS_PER_FLOW + 1;
	struct scratch scratch;
	struct sock_filter *steps;
	int error;

	if (!count)
		return sys_set_socket_option(fd, SOL_SOCKET, SO_DETACH_FILTER, 0);
	steps = scratch_take(&scratch, length * sizeof(*steps));
	if (!steps)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		write_steps(steps + i * STEPS_PER_FLOW, &flows[i]);
	steps[length - 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, UINT32_MAX);
	error = attach(fd, steps, length);
	scratch_drop(&scratch);
	return error;
}

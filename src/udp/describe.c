/* A received datagram's source and control messages, laid out as the kernel does. */
#include "base/user_memory.h"
#include "udp/internal.h"

struct control {
	struct msghdr *message;
	size_t used, room;
};

bool message_set_name(struct msghdr *message, const void *name, socklen_t size)
{
	if (!message->msg_name)
		return true;
	if (unlikely(!user_copy(message->msg_name, name, min_size(size, message->msg_namelen))))
		return false;
	message->msg_namelen = size;
	return true;
}

static NOINLINE bool describe_any_source(const struct dgram *dgram, struct msghdr *message,
					 const struct arrival *arrival)
{
	const struct endpoint *source = &arrival->flow.remote;
	struct sockaddr_in6 v6 = { .sin6_family = AF_INET6, .sin6_port = source->port };
	struct sockaddr_in v4 = { .sin_family = AF_INET, .sin_port = source->port };

	if (!dgram->options.ipv6) {
		memcpy(&v4.sin_addr, source->address + 12, sizeof(v4.sin_addr));
		return message_set_name(message, &v4, sizeof(v4));
	}
	memcpy(&v6.sin6_addr, source->address, sizeof(v6.sin6_addr));
	if (endpoint_is_link_local(source))
		v6.sin6_scope_id = (uint32_t)arrival->interface;
	return message_set_name(message, &v6, sizeof(v6));
}

bool describe_source(const struct dgram *dgram, struct msghdr *message,
		     const struct arrival *arrival)
{
	const struct endpoint *source = &arrival->flow.remote;
	struct sockaddr_in *v4 = message->msg_name;

	if (dgram->options.ipv6 || unlikely(message->msg_namelen < sizeof(*v4) ||
					    (uintptr_t)v4 % alignof(struct sockaddr_in)))
		return describe_any_source(dgram, message, arrival);
	/* In place, since a copy would have to wait for the stores of its fields. */
	if (unlikely(!user_can_write(v4, sizeof(*v4))))
		return false;
	v4->sin_family = AF_INET;
	v4->sin_port = source->port;
	memcpy(&v4->sin_addr, source->address + 12, sizeof(v4->sin_addr));
	memset(v4->sin_zero, 0, sizeof(v4->sin_zero));
	message->msg_namelen = sizeof(*v4);
	return true;
}

/* One that does not fit is cut short, as long as its header does. */
static void put(struct control *control, int level, int type, const void *value, size_t size)
{
	struct msghdr *message = control->message;
	const size_t left = message->msg_control ? control->room - control->used : 0;
	const struct cmsghdr header = { min_size(CMSG_LEN(size), left), level, type };
	char *start;

	if (left < CMSG_LEN(size))
		message->msg_flags |= MSG_CTRUNC;
	if (left < sizeof(header))
		return;
	start = (char *)message->msg_control + control->used;
	/* The kernel leaves it out too, with no error. */
	if (!user_copy(start, &header, sizeof(header)) ||
	    !user_copy(start + CMSG_LEN(0), value, header.cmsg_len - CMSG_LEN(0)))
		return;
	control->used += min_size(CMSG_SPACE(size), left);
}

static void put_times(struct control *control, const int *option, uint64_t time,
		      uint64_t device_time)
{
	const int stamping = option[DGRAM_TIMESTAMPING];
	const struct timespec precise = clock_to_timespec(time);
	const struct timeval rough = { precise.tv_sec, precise.tv_nsec / 1000 };
	struct timespec stamps[3] = { 0 };

	if (option[DGRAM_TIMESTAMPNS])
		put(control, SOL_SOCKET, SO_TIMESTAMPNS_OLD, &precise, sizeof(precise));
	else if (option[DGRAM_TIMESTAMP])
		put(control, SOL_SOCKET, SO_TIMESTAMP_OLD, &rough, sizeof(rough));
	if (stamping & SOF_TIMESTAMPING_SOFTWARE &&
	    (stamping & SOF_TIMESTAMPING_RX_SOFTWARE || option[DGRAM_TIMESTAMP] ||
	     option[DGRAM_TIMESTAMPNS]))
		stamps[0] = precise;
	if (stamping & SOF_TIMESTAMPING_RAW_HARDWARE)
		stamps[2] = clock_to_timespec(device_time);
	if (stamps[0].tv_sec || stamps[2].tv_sec || stamps[2].tv_nsec)
		put(control, SOL_SOCKET, SO_TIMESTAMPING_OLD, stamps, sizeof(stamps));
}

void describe_arrival(const struct dgram *dgram, struct msghdr *message,
		      const struct dgram_ring_prefix *prefix, uint64_t time, uint32_t drops)
{
	const int *option = dgram->options.value;
	const struct arrival *arrival = &prefix->arrival;
	struct control control = { message, 0, message->msg_controllen };
	struct in6_pktinfo v6 = { .ipi6_ifindex = (unsigned int)arrival->interface };
	struct in_pktinfo v4 = { .ipi_ifindex = arrival->interface };

	put_times(&control, option, time, arrival->device_time);
	if (option[DGRAM_RXQ_OVFL] && drops)
		put(&control, SOL_SOCKET, SO_RXQ_OVFL, &drops, sizeof(drops));
	if (option[DGRAM_PKTINFO6]) {
		memcpy(&v6.ipi6_addr, arrival->flow.local.address, sizeof(v6.ipi6_addr));
		put(&control, SOL_IPV6, IPV6_PKTINFO, &v6, sizeof(v6));
	}
	if (option[DGRAM_PKTINFO] && endpoint_is_ipv4(&arrival->flow.local)) {
		memcpy(&v4.ipi_spec_dst, prefix->answerer.address + 12, sizeof(v4.ipi_spec_dst));
		memcpy(&v4.ipi_addr, arrival->flow.local.address + 12, sizeof(v4.ipi_addr));
		put(&control, SOL_IP, IP_PKTINFO, &v4, sizeof(v4));
	}
	message->msg_controllen = control.used;
}

void describe_drops(struct dgram *dgram, struct msghdr *message, size_t room)
{
	struct control control = { message, message->msg_controllen, room };
	uint32_t drops = queue_drops_before(&dgram->queue, NULL), told;

	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR(message, header)) {
		if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SO_RXQ_OVFL ||
		    header->cmsg_len < CMSG_LEN(sizeof(drops)))
			continue;
		memcpy(&told, CMSG_DATA(header), sizeof(told));
		if ((int32_t)(told - dgram->receiver.kernel_drops) > 0)
			dgram->receiver.kernel_drops = told;
		drops += dgram->receiver.kernel_drops;
		memcpy(CMSG_DATA(header), &drops, sizeof(drops));
		return;
	}
	if (drops && !(message->msg_flags & MSG_CTRUNC)) {
		put(&control, SOL_SOCKET, SO_RXQ_OVFL, &drops, sizeof(drops));
		message->msg_controllen = control.used;
	}
}

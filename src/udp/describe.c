/* A received datagram's source and control messages, laid out as the kernel does. */
#include "base/user_memory.h"
#include "udp/internal.h"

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

static void put_number(struct control *control, int level, int type, int value)
{
	control_put(control, level, type, &value, sizeof(value));
}

static void put_ipv4(struct control *control, const int *option,
		     const struct dgram_ring_prefix *prefix, uint8_t traffic_class)
{
	const struct arrival *arrival = &prefix->arrival;
	struct in_pktinfo info = { .ipi_ifindex = arrival->interface };

	memcpy(&info.ipi_spec_dst, prefix->answerer.address + 12, sizeof(info.ipi_spec_dst));
	memcpy(&info.ipi_addr, arrival->flow.local.address + 12, sizeof(info.ipi_addr));
	if (option[DGRAM_PKTINFO])
		control_put(control, SOL_IP, IP_PKTINFO, &info, sizeof(info));
	if (option[DGRAM_RECVTTL])
		put_number(control, SOL_IP, IP_TTL, arrival->hop_limit);
	if (option[DGRAM_RECVTOS])
		control_put(control, SOL_IP, IP_TOS, &traffic_class, sizeof(traffic_class));
}

void describe_arrival(const struct dgram *dgram, struct msghdr *message,
		      const struct dgram_ring_prefix *prefix,
		      const struct dgram_ring_record *record, uint32_t drops, bool is_batch)
{
	const int *option = dgram->options.value;
	const struct arrival *arrival = &prefix->arrival;
	const bool ipv4 = endpoint_is_ipv4(&arrival->flow.local);
	struct control control = { message, 0, message->msg_controllen };
	struct in6_pktinfo info = { .ipi6_ifindex = (unsigned int)arrival->interface };

	if (dgram->options.wants_times)
		stamping_put(&dgram->options.stamping, &control, record->time,
			     arrival->device_time);
	if (option[DGRAM_RXQ_OVFL] && drops)
		control_put(&control, SOL_SOCKET, SO_RXQ_OVFL, &drops, sizeof(drops));
	if (is_batch)
		put_number(&control, SOL_UDP, UDP_GRO, record->size);
	if (option[DGRAM_PKTINFO6]) {
		memcpy(&info.ipi6_addr, arrival->flow.local.address, sizeof(info.ipi6_addr));
		control_put(&control, SOL_IPV6, IPV6_PKTINFO, &info, sizeof(info));
	}
	if (ipv4)
		put_ipv4(&control, option, prefix, record->traffic_class);
	if (!ipv4 && option[DGRAM_RECVHOPLIMIT])
		put_number(&control, SOL_IPV6, IPV6_HOPLIMIT, arrival->hop_limit);
	if (!ipv4 && option[DGRAM_RECVTCLASS])
		put_number(&control, SOL_IPV6, IPV6_TCLASS, record->traffic_class);
	message->msg_controllen = control.used;
}

void arrival_read(struct arrival *arrival, struct datagram *datagram, struct msghdr *message)
{
	struct control_item item;
	struct arrival_time time = { 0 };
	size_t offset = 0;

	arrival_time_read(&time, message);
	arrival->time = max_u64(arrival->time, time.software);
	arrival->device_time = time.device;
	endpoint_from_sockaddr(&arrival->flow.remote, message->msg_name, message->msg_namelen);
	while (control_next(message, &offset, &item) > 0) {
		const bool is_ip = item.level == SOL_IP, is_ipv6 = item.level == SOL_IPV6;

		if (is_ip && item.type == IP_PKTINFO) {
			endpoint_set_address(&arrival->flow.local, &item.v4.ipi_addr,
					     sizeof(item.v4.ipi_addr));
			arrival->interface = item.v4.ipi_ifindex;
		} else if (is_ipv6 && item.type == IPV6_PKTINFO) {
			endpoint_set_address(&arrival->flow.local, &item.v6.ipi6_addr,
					     sizeof(item.v6.ipi6_addr));
			arrival->interface = (int)item.v6.ipi6_ifindex;
		} else if ((is_ip && item.type == IP_TTL) ||
			   (is_ipv6 && item.type == IPV6_HOPLIMIT)) {
			arrival->hop_limit = (uint8_t)item.number;
		} else if (datagram && is_ip && item.type == IP_TOS) {
			datagram->traffic_class = item.byte;
		} else if (datagram && is_ipv6 && item.type == IPV6_TCLASS) {
			datagram->traffic_class = (uint8_t)item.number;
		}
	}
}

static void remove_control(struct msghdr *message, struct cmsghdr *header)
{
	const size_t left =
		message->msg_controllen - (size_t)((char *)header - (char *)message->msg_control);
	const size_t size = min_size(CMSG_ALIGN(header->cmsg_len), left);

	memmove(header, (char *)header + size, left - size);
	memset((char *)header + left - size, 0, size);
	message->msg_controllen -= size;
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
		dgram_note_drops(dgram, told);
		drops += dgram->receiver.kernel_drops;
		memcpy(CMSG_DATA(header), &drops, sizeof(drops));
		/* The kernel's were all copies that the socket's filter left out. */
		if (!drops)
			remove_control(message, header);
		return;
	}
	if (drops && !(message->msg_flags & MSG_CTRUNC)) {
		control_put(&control, SOL_SOCKET, SO_RXQ_OVFL, &drops, sizeof(drops));
		message->msg_controllen = control.used;
	}
}

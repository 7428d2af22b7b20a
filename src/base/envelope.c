#include "base/envelope.h"

#include <netinet/udp.h>

#include "base/sys.h"

static void append(struct msghdr *message, int level, int type, const void *value, size_t size)
{
	char *end = (char *)message->msg_control + message->msg_controllen;

	memcpy(end, &(struct cmsghdr){ CMSG_LEN(size), level, type }, sizeof(struct cmsghdr));
	memcpy(end + CMSG_LEN(0), value, size);
	message->msg_controllen += CMSG_SPACE(size);
}

static void append_number(struct msghdr *message, int level, int type, int value)
{
	append(message, level, type, &value, sizeof(value));
}

void envelope_fill(const struct envelope *envelope, struct msghdr *message,
		   struct envelope_space *space)
{
	const uint8_t *source = envelope->flow.local.address;
	const bool ipv4 = endpoint_is_ipv4(&envelope->flow.remote);
	const int level = ipv4 ? SOL_IP : SOL_IPV6;
	struct in6_pktinfo v6 = { .ipi6_ifindex = (unsigned int)envelope->interface };
	struct in_pktinfo v4 = { .ipi_ifindex = envelope->interface };
	struct sockaddr_storage name;

	*space = (struct envelope_space){ 0 };
	message->msg_namelen = endpoint_to_sockaddr(&envelope->flow.remote, &name);
	message->msg_name = memcpy(&space->name, &name, message->msg_namelen);
	message->msg_control = space->control;
	message->msg_controllen = 0;
	memcpy(&v4.ipi_spec_dst, source + 12, sizeof(v4.ipi_spec_dst));
	memcpy(&v6.ipi6_addr, source, sizeof(v6.ipi6_addr));
	if (ipv4)
		append(message, level, IP_PKTINFO, &v4, sizeof(v4));
	else
		append(message, level, IPV6_PKTINFO, &v6, sizeof(v6));
	append_number(message, level, ipv4 ? IP_TOS : IPV6_TCLASS, envelope->traffic_class);
	if (envelope->hop_limit)
		append_number(message, level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, envelope->hop_limit);
	append(message, SOL_UDP, UDP_SEGMENT, &envelope->segment, sizeof(envelope->segment));
	append_number(message, SOL_SOCKET, SO_TIMESTAMPING_OLD, 0);
}

long envelope_send(const struct envelope *envelope, int fd, struct iovec *parts, size_t count)
{
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = count };
	struct envelope_space space;

	envelope_fill(envelope, &message, &space);
	return sys_call(SYS_sendmsg, fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

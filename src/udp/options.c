#include "udp/options.h"

#include <errno.h>

#include "base/sys.h"
#include "ring/dgram_ring.h"

/* Some socket of this process has told the kernel how to choose within a SO_REUSEPORT group. */
static _Atomic bool ports_are_steered;

static const struct option_row {
	int level, name, neutral;
	unsigned int effects;
} rows[] = {
#define X(label, level, name, neutral, effects) { level, name, neutral, effects },
	DGRAM_OPTIONS(X)
#undef X
};

/* An option that this kernel or family lacks has its neutral value. */
static int read_value(const struct dgram_options *options, int fd, const struct option_row *row)
{
	const bool is_filter = row->level == SOL_SOCKET && row->name == SO_GET_FILTER;
	socklen_t size = is_filter ? 0 : sizeof(int);
	int value = 0;
	long error;

	if (is_filter && options->has_own_filter)
		return row->neutral;
	if (!options->ipv6 && (row->level == SOL_IPV6 || row == &rows[DGRAM_NO_CHECKSUM6]))
		return row->neutral;
	error = sys_call(SYS_getsockopt, fd, row->level, row->name, &value, &size);
	/* The kernel will not show an eBPF program. */
	if (error)
		return is_filter && error == -EACCES ? 1 : row->neutral;
	return row->effects & BY_SIZE ? (int)size : value;
}

static bool read_row(struct dgram_options *options, int fd, size_t index)
{
	const int old = options->value[index];

	options->value[index] = read_value(options, fd, &rows[index]);
	return options->value[index] != old && rows[index].effects & SHAPES_TX;
}

static void conclude(struct dgram_options *options)
{
	const int *value = options->value;
	const uint32_t stamps = options->stamping.flags;

	options->keeps[RX] = (uint32_t)value[DGRAM_RCVBUF] > DGRAM_RING_MAX_CAPACITY
				     ? SOCKET_OPTION_ID(SOL_SOCKET, SO_RCVBUF)
				     : 0;
	options->keeps[TX] = stamping_needs_kernel(&options->stamping) ? SOCKET_OPTION_STAMPING : 0;
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
		if (value[i] != rows[i].neutral && rows[i].effects & (KEEPS_RX | KEEPS_TX))
			options->keeps[rows[i].effects & KEEPS_RX ? RX : TX] =
				SOCKET_OPTION_ID(rows[i].level, rows[i].name);
	options->wants_times = stamping_is_on(&options->stamping);
	options->wants_control = options->wants_times || value[DGRAM_RXQ_OVFL] ||
				 value[DGRAM_PKTINFO] || value[DGRAM_PKTINFO6] ||
				 value[DGRAM_GRO] || value[DGRAM_RECVTTL] || value[DGRAM_RECVTOS] ||
				 value[DGRAM_RECVHOPLIMIT] || value[DGRAM_RECVTCLASS];
	options->queues_errors = value[DGRAM_RECVERR] || value[DGRAM_RECVERR6];
	options->has_plain_sends = !value[DGRAM_SEGMENT] && !(stamps & STAMPING_TX_DATAGRAM);
}

bool options_read_addresses(struct dgram_options *options, int fd)
{
	const struct flow old = options->flow;

	options->flow = (struct flow){ 0 };
	endpoint_of_socket(&options->flow.local, fd, SYS_getsockname);
	endpoint_of_socket(&options->flow.remote, fd, SYS_getpeername);
	return memcmp(&old, &options->flow, sizeof(old)) != 0;
}

bool options_read(struct dgram_options *options, int fd)
{
	bool changed = options_read_addresses(options, fd);

	options->ipv6 = sys_socket_option(fd, SOL_SOCKET, SO_DOMAIN) == AF_INET6;
	options->cookie = sys_socket_cookie(fd, SO_COOKIE);
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
		changed |= read_row(options, fd, i);
	stamping_read(&options->stamping, fd, 0);
	conclude(options);
	return changed;
}

/* These change a row that has another name. */
static bool has_side_effects(int level, int name)
{
	return level == SOL_SOCKET && (name == SO_RCVBUFFORCE || name == SO_BINDTODEVICE ||
				       name == SO_ATTACH_BPF || name == SO_DETACH_FILTER);
}

static bool steers(int level, int name)
{
	return level == SOL_SOCKET &&
	       (name == SO_INCOMING_CPU || name == SO_ATTACH_REUSEPORT_CBPF ||
		name == SO_ATTACH_REUSEPORT_EBPF);
}

void options_note(struct dgram_options *options, int fd, int level, int name)
{
	if (steers(level, name))
		ports_are_steered = true;
	if (stamping_is_option(level, name))
		stamping_read(&options->stamping, fd, name);
	options->may_reuse |= level == SOL_SOCKET && (name == SO_REUSEADDR || name == SO_REUSEPORT);
}

static size_t find_row(int level, int name)
{
	size_t index = 0;

	while (index < ARRAY_SIZE(rows) && (rows[index].level != level || rows[index].name != name))
		index++;
	return index;
}

bool option_matters(int level, int name)
{
	return has_side_effects(level, name) || steers(level, name) ||
	       stamping_is_option(level, name) || find_row(level, name) < ARRAY_SIZE(rows);
}

bool options_update(struct dgram_options *options, int fd, int level, int name)
{
	const size_t index = find_row(level, name);
	bool changed;

	if (has_side_effects(level, name))
		return options_read(options, fd);
	changed = index < ARRAY_SIZE(rows) && read_row(options, fd, index);
	conclude(options);
	return changed;
}

static bool is_listed(const uint8_t *names, size_t count, int name)
{
	return name > 0 && name <= UINT8_MAX && memchr(names, name, count);
}

/* Numbers stand for the names that some libc's headers lack. */
bool option_is_harmless(int level, int name)
{
	static const uint8_t of_socket[] = {
		/* Nothing that a UDP socket's datagrams depend on. */
		SO_DEBUG, SO_KEEPALIVE, SO_OOBINLINE, SO_LINGER, SO_BSDCOMPAT, SO_PASSCRED,
		SO_PASSSEC, SO_RCVLOWAT, SO_NOFCS, 74 /* SO_TXREHASH */, 76 /* SO_PASSPIDFD */,
		/* Honoured where a call waits. */
		SO_RCVTIMEO_OLD, SO_RCVTIMEO_NEW, SO_SNDTIMEO_OLD, SO_SNDTIMEO_NEW,
		/* They tune the kernel's own path. */
		SO_SNDBUF, SO_SNDBUFFORCE, SO_PRIORITY, SO_BUSY_POLL, SO_CNX_ADVICE,
		69 /* SO_PREFER_BUSY_POLL */, 70 /* SO_BUSY_POLL_BUDGET */, 72 /* SO_BUF_LOCK */,
		73 /* SO_RESERVE_MEM */,
		/* For sends and ports that stay on the kernel anyway. */
		SO_BROADCAST, SO_ZEROCOPY, SO_TXTIME, SO_DETACH_REUSEPORT_BPF
	};
	static const uint8_t of_ip[] = {
		/* A fast datagram has no header options, and causes no ICMP error. */
		IP_RECVOPTS, IP_RETOPTS, 26 /* IP_RECVERR_RFC4884 */,
		/* For bind, for TCP, or for the kernel's copy of a group's datagram. */
		IP_FREEBIND, IP_TRANSPARENT, IP_BIND_ADDRESS_NO_PORT, 51 /* IP_LOCAL_PORT_RANGE */,
		IP_MINTTL, IP_MULTICAST_ALL
	};
	static const uint8_t of_ipv6[] = {
		IPV6_2292HOPOPTS,
		IPV6_2292DSTOPTS,
		IPV6_2292RTHDR,
		IPV6_RECVHOPOPTS,
		IPV6_RECVDSTOPTS,
		IPV6_RECVRTHDR,
		31 /* IPV6_RECVERR_RFC4884 */,
		IPV6_FREEBIND,
		IPV6_TRANSPARENT,
		IPV6_MINHOPCOUNT,
		IPV6_MULTICAST_ALL,
		IPV6_JOIN_ANYCAST,
		IPV6_LEAVE_ANYCAST,
		IPV6_AUTOFLOWLABEL,
		30 /* IPV6_ROUTER_ALERT_ISOLATE */,
		32 /* IPV6_FLOWLABEL_MGR */
	};

	switch (level) {
	case SOL_SOCKET:
		return is_listed(of_socket, sizeof(of_socket), name);
	case SOL_IP:
		return is_listed(of_ip, sizeof(of_ip), name);
	case SOL_IPV6:
		return is_listed(of_ipv6, sizeof(of_ipv6), name);
	default:
		return level == SOL_UDP && name == UDP_NO_CHECK6_RX;
	}
}

/* No later bind outranks a connected socket, but any may outrank one that is not. */
bool options_share_port(const struct dgram_options *options)
{
	return !options->flow.remote.port &&
	       (options->value[DGRAM_REUSEADDR] || options->value[DGRAM_REUSEPORT]);
}

enum reason options_refuse_unicast(const struct dgram_options *options)
{
	if (endpoint_is_multicast(&options->flow.local))
		return REASON_MULTICAST;
	/* sock_diag answers by the flow's hash, whatever a program or the CPU would say. */
	return options_share_port(options) && options->value[DGRAM_REUSEPORT] && ports_are_steered
		       ? REASON_PORT_SHARED
		       : REASON_NONE;
}

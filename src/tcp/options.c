#include "tcp/options.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <string.h>

#include "base/sys.h"

/* Any kernel receive buffer takes this much, and a send buffer so small must be meant to hold back.
 */
#define SMALL_BACKLOG (64 * 1024)
/* Newer than some systems' headers. */
#define LOCAL_PORT_RANGE 51
#define RTO_MAX_MS 44
#define RTO_MIN_US 45
#define DELACK_MAX_US 46

/* These govern the connection's set-up and end, its packets or its waits, and not its bytes. */
/* clang-format off */
static const uint8_t honoured_socket[] = {
	SO_DEBUG, SO_REUSEADDR, SO_REUSEPORT, SO_DONTROUTE, SO_BROADCAST, SO_KEEPALIVE, SO_OOBINLINE,
	SO_NO_CHECK, SO_PRIORITY, SO_LINGER, SO_BSDCOMPAT, SO_PASSCRED, SO_PASSSEC,
	SO_SNDBUF, SO_RCVBUF, SO_SNDBUFFORCE, SO_RCVBUFFORCE, SO_BUF_LOCK, SO_RESERVE_MEM, SO_RCVLOWAT,
	SO_RCVTIMEO_OLD, SO_SNDTIMEO_OLD, SO_RCVTIMEO_NEW, SO_SNDTIMEO_NEW,
	SO_DETACH_FILTER, SO_LOCK_FILTER, SO_SELECT_ERR_QUEUE, SO_INCOMING_CPU, SO_CNX_ADVICE, SO_TXREHASH,
	SO_BUSY_POLL, SO_PREFER_BUSY_POLL, SO_BUSY_POLL_BUDGET,
	SO_ATTACH_REUSEPORT_CBPF, SO_ATTACH_REUSEPORT_EBPF, SO_DETACH_REUSEPORT_BPF,
};
static const uint8_t honoured_tcp[] = {
	TCP_NODELAY, TCP_CORK, TCP_QUICKACK, TCP_MAXSEG, TCP_WINDOW_CLAMP, TCP_CONGESTION,
	TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_USER_TIMEOUT, TCP_NOTSENT_LOWAT,
	TCP_SYNCNT, TCP_LINGER2, TCP_DEFER_ACCEPT, TCP_SAVE_SYN,
	TCP_FASTOPEN, TCP_FASTOPEN_CONNECT, TCP_FASTOPEN_KEY, TCP_FASTOPEN_NO_COOKIE,
	TCP_THIN_LINEAR_TIMEOUTS, TCP_THIN_DUPACK, RTO_MAX_MS, RTO_MIN_US, DELACK_MAX_US,
};
static const uint8_t honoured_ip[] = {
	IP_TOS, IP_TTL, IP_MINTTL, IP_MTU_DISCOVER, IP_RECVERR, IP_PKTINFO, IP_RECVTOS, IP_RECVTTL,
	IP_FREEBIND, IP_TRANSPARENT, IP_BIND_ADDRESS_NO_PORT, LOCAL_PORT_RANGE,
};
static const uint8_t honoured_ipv6[] = {
	IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_MINHOPCOUNT, IPV6_MTU, IPV6_MTU_DISCOVER,
	IPV6_RECVERR, IPV6_RECVPKTINFO, IPV6_RECVTCLASS, IPV6_RECVHOPLIMIT,
	IPV6_V6ONLY, IPV6_ADDRFORM, IPV6_FREEBIND, IPV6_TRANSPARENT, IPV6_ADDR_PREFERENCES,
	IPV6_AUTOFLOWLABEL,
};
/* clang-format on */

/* These need the kernel only while they are on, and it can be asked whether they are. */
static const struct switchable {
	int level, name;
	/* The value that is off, or with `is_text` none at all. */
	int off;
	bool is_text;
	/* One plain call on a ring could already send plain text, or leave its caller waiting. */
	bool is_vital;
} switchables[] = {
	/* They transform the bytes, or choose their way. */
	{ IPPROTO_TCP, TCP_ULP, .is_text = true, .is_vital = true },
	{ IPPROTO_TCP, TCP_REPAIR, .off = 0 },
	{ IPPROTO_IP, IP_OPTIONS, .is_text = true },
	{ SOL_SOCKET, SO_BINDTODEVICE, .is_text = true },
	{ SOL_SOCKET, SO_MARK, .off = 0 },
	/* They hold packets back. */
	{ SOL_SOCKET, SO_MAX_PACING_RATE, .off = -1 },
	{ IPPROTO_TCP, TCP_TX_DELAY, .off = 0 },
	/* They change what the calls report. */
	{ IPPROTO_TCP, TCP_INQ, .off = 0 },
	{ SOL_SOCKET, SO_PEEK_OFF, .off = -1 },
	{ SOL_SOCKET, SO_ZEROCOPY, .off = 0 },
};

static bool is_on(int fd, const struct switchable *option)
{
	int value[16] = { 0 };
	socklen_t size = option->is_text ? sizeof(value) : sizeof(value[0]);
	const long error = sys_call(SYS_getsockopt, fd, option->level, option->name, value, &size);

	/* Any other error is a kernel or a family that has no such option. */
	if (error)
		return error == -EPERM || error == -EACCES;
	return option->is_text ? size != 0 : value[0] != option->off;
}

static bool is_honoured(int level, int name)
{
#define IS_IN(names) (name == (uint8_t)name && memchr(names, name, sizeof(names)))
	return (level == SOL_SOCKET && IS_IN(honoured_socket)) ||
	       (level == IPPROTO_TCP && IS_IN(honoured_tcp)) ||
	       (level == IPPROTO_IP && IS_IN(honoured_ip)) ||
	       (level == IPPROTO_IPV6 && IS_IN(honoured_ipv6));
}

bool options_need_kernel(int fd, int level, int name)
{
	if (is_honoured(level, name))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(switchables); i++)
		if (switchables[i].level == level && switchables[i].name == name)
			return is_on(fd, &switchables[i]);
	return true;
}

/* With no room for it, the kernel gives a classic filter's length, and refuses to show another. */
static bool has_filter(int fd)
{
	socklen_t length = 0;

	return sys_call(SYS_getsockopt, fd, SOL_SOCKET, SO_GET_FILTER, NULL, &length) == -EACCES ||
	       length;
}

uint32_t options_find_obstacle(int fd, bool only_vital)
{
	for (size_t i = 0; i < ARRAY_SIZE(switchables); i++)
		if ((!only_vital || switchables[i].is_vital) && is_on(fd, &switchables[i]))
			return SOCKET_OPTION_ID(switchables[i].level, switchables[i].name);
	if (!only_vital && has_filter(fd))
		return SOCKET_OPTION_ID(SOL_SOCKET, SO_ATTACH_FILTER);
	return sys_fcntl(fd, F_GETFL, 0) & O_ASYNC ? SOCKET_OPTION_ASYNC : 0;
}

unsigned int options_backlog_limit(int fd, bool chose_send_buffer)
{
	const int locks = sys_socket_option(fd, SOL_SOCKET, SO_BUF_LOCK);
	const int size = chose_send_buffer || (locks > 0 && locks & SOCK_SNDBUF_LOCK)
				 ? sys_socket_option(fd, SOL_SOCKET, SO_SNDBUF)
				 : 0;

	if (size > 0 && size <= SMALL_BACKLOG)
		return (unsigned int)size;
	/* Only the kernel can time out a reader that has stopped, once its window has closed. */
	return sys_socket_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT) > 0 ? SMALL_BACKLOG : 0;
}

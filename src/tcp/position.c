#include "tcp/position.h"

#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>

#include "base/sys.h"

#define ATTEMPTS 4

static int read_info(int fd, struct tcp_info *info)
{
	socklen_t size = sizeof(*info);
	int error;

	*info = (struct tcp_info){ 0 };
	error = (int)sys_call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, info, &size);
	if (error)
		return error;
	/* Linux 4.19 brought the last field that is needed. */
	return size >= offsetof(struct tcp_info, tcpi_dsack_dups) ? 0 : -EOPNOTSUPP;
}

/* Reads a queue's length together with counters that did not move meanwhile. */
static int read_queue(int fd, unsigned long request, struct tcp_info *info)
{
	int error = read_info(fd, info);

	if (!error && request == SIOCOUTQ && !info->tcpi_unacked && !info->tcpi_notsent_bytes)
		return 0;
	for (int attempt = 0; !error && attempt < ATTEMPTS; attempt++) {
		const uint64_t before =
			request == SIOCINQ ? info->tcpi_bytes_received : info->tcpi_bytes_acked;
		const int length = sys_ioctl_count(fd, request);

		error = length < 0 ? length : read_info(fd, info);
		if (!error && before == (request == SIOCINQ ? info->tcpi_bytes_received
							    : info->tcpi_bytes_acked))
			return length;
	}
	return error ? error : -EAGAIN;
}

/*
 * There are two counts, and each can run high: bytes_sent counts again a packet that this host
 * dropped on the way out, and bytes_acked counts the SYN of the end that connected. The first runs
 * low, for good, once a retransmission has found no memory.
 */
int position_written(int fd, enum role role, uint64_t *position)
{
	struct tcp_info info;
	const int queued = read_queue(fd, SIOCOUTQ, &info);
	uint64_t by_sent, by_acked;

	if (queued < 0)
		return queued;
	if (info.tcpi_state != STATE_ESTABLISHED && info.tcpi_state != STATE_CLOSE_WAIT)
		return -ENOTCONN;
	by_sent = info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
	by_acked = info.tcpi_bytes_acked + (uint32_t)queued - (role == ROLE_CLIENT);
	if (role == ROLE_UNKNOWN ? by_acked - by_sent > 1 : by_acked > by_sent)
		return -ENOTCONN;
	*position = min_u64(by_sent, by_acked);
	return info.tcpi_notsent_bytes != 0;
}

int position_read(int fd, uint64_t *position)
{
	struct tcp_info info;
	const int queued = read_queue(fd, SIOCINQ, &info);

	if (queued < 0)
		return queued;
	if (info.tcpi_state != STATE_ESTABLISHED && info.tcpi_state != STATE_FIN_WAIT1 &&
	    info.tcpi_state != STATE_FIN_WAIT2)
		return -ENOTCONN;
	*position = info.tcpi_bytes_received - (uint32_t)queued;
	return 0;
}

bool position_at_least(int fd, enum direction direction, enum role role, uint64_t *position)
{
	struct tcp_info info;
	const int queued = read_queue(fd, direction == RX ? SIOCINQ : SIOCOUTQ, &info);
	const uint8_t state = info.tcpi_state;
	uint64_t count, flags;

	/* A reset throws the queues away. */
	if (queued < 0 || state == STATE_SYN_SENT || state == STATE_SYN_RECV ||
	    (state == STATE_CLOSE && direction == RX))
		return false;
	if (direction == RX) {
		count = info.tcpi_bytes_received - (uint32_t)queued;
		flags = state != STATE_ESTABLISHED && state != STATE_FIN_WAIT1 &&
			state != STATE_FIN_WAIT2;
	} else {
		count = info.tcpi_bytes_acked + (state == STATE_CLOSE ? 0 : (uint32_t)queued);
		flags = (uint64_t)(role != ROLE_SERVER) +
			(state != STATE_ESTABLISHED && state != STATE_CLOSE_WAIT);
	}
	/* A SYN and a FIN each count as a byte. */
	*position = count - min_u64(count, flags);
	return true;
}

bool position_is_settled(int fd, uint64_t read)
{
	struct tcp_info info;

	return !read_info(fd, &info) && info.tcpi_state == STATE_ESTABLISHED &&
	       info.tcpi_bytes_received == read;
}

uint64_t position_arrived(int fd)
{
	struct tcp_info info;

	return read_info(fd, &info) ? 0 : info.tcpi_bytes_received;
}

int tcp_state(int fd)
{
	struct tcp_info info;
	const int error = read_info(fd, &info);

	return error ? error : info.tcpi_state;
}

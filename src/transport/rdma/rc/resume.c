#include <linux/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include "base/clock.h"
#include "base/sys.h"
#include "transport/rdma/rc/rc.h"

#define HEADER_SIZE sizeof(struct wire_resume)
/* So many bytes of the nonce are not the application's by chance. */
#define CONVINCING_SIZE 8
#define HEADER_DELAY SECOND

static uint64_t tail_of(const struct link *link)
{
	return ring_position(load_acquire(&link->rx.control->tail));
}

static long receive(int fd, void *buffer, size_t size, int flags)
{
	return sys_call(SYS_recvfrom, fd, buffer, size, flags | MSG_DONTWAIT, NULL, NULL);
}

/* How many bytes wait that could start the header; -ENOMSG if they cannot; else as recv does. */
static long peek_nonce(const struct link *link, int fd)
{
	uint8_t bytes[WIRE_NONCE_SIZE] = { 0 };
	const long count = receive(fd, bytes, sizeof(bytes), MSG_PEEK);

	return count > 0 && memcmp(bytes, rc_resume_in(link)->nonce, (size_t)count) ? -ENOMSG
										    : count;
}

/* Looking at a socket that has been reset would take the error that is due to the application. */
static bool has_bytes(int fd)
{
	return sys_ioctl_count(fd, FIONREAD) > 0;
}

bool rc_resume_has_arrived(const struct link *link, int fd)
{
	return has_bytes(fd) && peek_nonce(link, fd) >= CONVINCING_SIZE;
}

static bool has_ended(int fd)
{
	return sys_poll_one(fd, POLLRDHUP) & (POLLRDHUP | POLLHUP | POLLNVAL);
}

/* As recv does, but leaves a pending error in place and gives 0 for any end. */
static long take(int fd, void *buffer, size_t size, int flags)
{
	const bool ended = has_ended(fd);

	if (has_bytes(fd))
		return receive(fd, buffer, size, flags);
	return ended ? 0 : -EAGAIN;
}

/* Returns 1 if a header is coming, 0 if none is, or a negative errno. */
static int find_header(const struct link *link, int fd)
{
	struct rc_resume_in *in = rc_resume_in(link);
	const bool ended = has_ended(fd);
	long count;

	if (!has_bytes(fd))
		return !ended ? -EAGAIN : in->complete ? 0 : -ECONNRESET;
	count = peek_nonce(link, fd);
	if (count <= 0)
		return in->optional ? 0 : -ECONNRESET;
	if (count >= CONVINCING_SIZE || !in->optional)
		return 1;
	/* A short message that happens to start like the nonce, or a header that TCP has split. */
	if (!in->doubt_since)
		in->doubt_since = clock_now();
	return ended || clock_now() - in->doubt_since > rdma_timeout() ? 0 : -EAGAIN;
}

static bool header_is_valid(const struct link *link)
{
	const struct wire_resume *header = &rc_resume_in(link)->header;

	return !memcmp(header->nonce, rc_resume_in(link)->nonce, WIRE_NONCE_SIZE) &&
	       header->start <= tail_of(link) && tail_of(link) <= header->end &&
	       header->end - header->start <= link->rx.size &&
	       header->end - load_relaxed(&link->rx.control->head) <= link->rx.size;
}

/* Skips what the ring got before the failure, and appends the rest to it. As take() returns. */
static long take_resent(const struct link *link, int fd, uint64_t position)
{
	const struct ring *ring = &link->rx;
	const uint32_t offset = (uint32_t)position & (ring->size - 1);
	long count;

	if (position < tail_of(link))
		return take(fd, NULL, tail_of(link) - position, MSG_TRUNC);
	count = take(fd, ring->data + offset,
		     min_u64(ring->size - offset, rc_resume_in(link)->header.end - position), 0);
	/* Nobody need be woken: whoever waits was woken by these bytes' reaching the socket. */
	if (count > 0)
		atomic_fetch_add(&ring->control->tail, ring_advance(0, (size_t)count));
	return count;
}

/* Returns 0 when all is taken, or a negative errno. */
static int take_resumption(const struct link *link, int fd)
{
	struct rc_resume_in *in = rc_resume_in(link);

	for (;;) {
		const uint64_t position = in->header.start + in->done - HEADER_SIZE;
		long count;

		if (in->done < HEADER_SIZE) {
			count = take(fd, (uint8_t *)&in->header + in->done, HEADER_SIZE - in->done,
				     0);
		} else if (!header_is_valid(link)) {
			return -ECONNRESET;
		} else if (position == in->header.end) {
			return 0;
		} else {
			in->complete = tail_of(link) == in->header.end;
			count = take_resent(link, fd, position);
		}
		if (count == -EAGAIN)
			return -EAGAIN;
		if (count <= 0)
			return in->complete ? 0 : -ECONNRESET;
		in->done += (uint64_t)count;
	}
}

/* Uses nothing but the mapping, so that a forked child can call it too. */
ssize_t rc_settle_rx(struct link *link, int fd)
{
	struct rc_resume_in *in = rc_resume_in(link);
	const uint64_t tail = tail_of(link);
	int result;

	if (in->lost)
		return -ECONNRESET;
	/* By another process that shares the socket. */
	if (in->settled) {
		atomic_store(&link->rx_unsettled, false);
		return 0;
	}
	result = in->done ? 1 : find_header(link, fd);
	if (result > 0)
		result = take_resumption(link, fd);
	/* The reader gets what did arrive before it gets the error. */
	if (result == -EAGAIN || (result < 0 && tail_of(link) != tail))
		return -EAGAIN;
	/* A loss stays, so that no later read mistakes the end of the socket for a clean one. */
	in->lost = result < 0;
	if (result < 0)
		return result;
	in->settled = true;
	atomic_store(&link->rx_unsettled, false);
	return (ssize_t)in->done;
}

static long send_rest(const struct rc *rc, int fd)
{
	const struct rc_resume_out *out = &rc->resume_out;
	const struct ring *ring = &rc->link.tx;
	const size_t header_done = min_size(out->done, HEADER_SIZE);
	const uint64_t position = out->header.start + out->done - header_done;
	const uint32_t offset = (uint32_t)position & (ring->size - 1);
	const size_t first = min_u64(ring->size - offset, out->header.end - position);
	struct iovec pieces[] = { { (uint8_t *)&out->header + header_done,
				    HEADER_SIZE - header_done },
				  { ring->data + offset, first },
				  { ring->data, out->header.end - position - first } };
	const struct msghdr message = { .msg_iov = pieces, .msg_iovlen = ARRAY_SIZE(pieces) };

	return sys_call(SYS_sendmsg, fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool rc_has_fin(const struct rc *rc, int fd)
{
	return sys_has_fin(fd, rc->own.shut_down);
}

/*
 * A peer whose QP merely failed disconnects too. But a death ends the TCP connection at about the
 * same moment, with no byte sent after it and none of the resend taken.
 */
void rc_judge_end(struct rc *rc, int fd)
{
	const uint64_t resend_start = rc->tx.resend_start;
	struct tcp_info info = { 0 };
	bool has_fin, is_silent;
	uint64_t age;

	if (!rc->tx.left_unread)
		return;
	has_fin = rc_has_fin(rc, fd);
	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	age = clock_now() - load_acquire(&rc->end_time);
	is_silent = info.tcpi_last_data_recv * MILLISECOND >= age &&
		    (!resend_start || info.tcpi_bytes_acked <= resend_start);
	/* A resend that crosses the FIN draws a reset, which no read would report. */
	has_fin |= resend_start && sys_poll_one(fd, 0) & POLLHUP;
	if (is_silent && !has_fin && age <= rdma_timeout())
		return;
	if (is_silent && has_fin && info.tcpi_last_ack_recv * MILLISECOND + rdma_timeout() >= age)
		rc->link.abandoned = true;
	/* Only now, or a reader would miss the verdict while the worker is reaching it. */
	rc->tx.left_unread = false;
}

/* Too small, if anything, since bytes move from the second count to the first. */
static uint64_t find_resend_start(int fd)
{
	struct tcp_info info = { 0 };

	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	return max_u64(info.tcpi_bytes_acked + (unsigned int)sys_ioctl_count(fd, TIOCOUTQ), 1);
}

int rc_settle_tx(struct link *link, int fd)
{
	struct rc *rc = container_of(link, struct rc, link);
	struct rc_resume_out *out = &rc->resume_out;

	rc_judge_end(rc, fd);
	if (rc->tx.left_unread && !out->done)
		rc->tx.resend_start = find_resend_start(fd);
	/* On a dead connection there is nobody to tell, and its error is the application's. */
	while (out->done < out->size && !(sys_poll_one(fd, 0) & POLLHUP)) {
		const long count = send_rest(rc, fd);

		if (count == -EAGAIN || count == -ENOBUFS || count == -ENOMEM)
			return -EAGAIN;
		if (count <= 0)
			break;
		out->done += (uint64_t)count;
	}
	atomic_store(&link->tx_unsettled, false);
	return 0;
}

/*
 * A header that brings no new bytes is put off, since it would reset a peer that has closed with
 * bytes still on their way here. But no new link can start before it is sent, so choose a moment
 * when the peer is neither gone nor held up by our window.
 */
void rc_tend_resume(struct link *link, int fd)
{
	struct rc *rc = container_of(link, struct rc, link);

	rc_judge_end(rc, fd);
	link->awaits_reader = rc->tx.left_unread;
	if (!link->tx_unsettled)
		return;
	if (max_u64(rc->tx.head, rc->tx.delivered) >= rc->tx.committed && !rc->resume_out.done) {
		if (clock_now() - rc->end_time <= HEADER_DELAY)
			return;
		rc->header_is_moot = has_ended(fd);
		if (rc->header_is_moot || has_bytes(fd))
			return;
	}
	rc_settle_tx(link, fd);
}

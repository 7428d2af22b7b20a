/* Moves bytes between the real socket and the borrower's connection. */
#include <linux/sockios.h>

#include "process/relay/internal.h"
#include "tcp/courier.h"
#include "tcp/loan.h"
#include "tcp/position.h"

/* So that a sender that never stops leaves time for the other work. */
#define MAX_ROUNDS 16
/* More than the kernel queues, since the borrower must find all that had arrived. */
#define MAX_INPUT_ROUNDS 256

long relay_read_stream(struct relay *relay, void *bytes, size_t size, int flags)
{
	const struct iovec part = { bytes, size };
	struct transfer transfer = transfer_of_parts(&part, size, flags);
	const int result = stream_receive(relay->stream, &transfer);

	return transfer.done ? (long)transfer.done : result;
}

void relay_end_input(struct relay *relay, bool reset)
{
	relay->in.done = true;
	relay->reset |= reset;
	if (reset)
		relay->out.done = true;
	else
		sys_call(SYS_shutdown, relay->near, SHUT_WR);
}

/* Returns whether the buffer is empty. */
static bool flush(struct flow_buffer *buffer, int fd, bool *failed)
{
	while (buffer->start < buffer->end) {
		const long sent = sys_call(
			SYS_sendto, fd, buffer->bytes + buffer->start, buffer->end - buffer->start,
			MSG_DONTWAIT | MSG_NOSIGNAL | (buffer->is_urgent ? MSG_OOB : 0), NULL, 0);

		if (sent == -EAGAIN)
			return false;
		*failed |= sent < 0;
		buffer->total += sent < 0 ? 0 : (size_t)sent;
		buffer->start = sent < 0 ? buffer->end : buffer->start + (size_t)sent;
	}
	buffer->start = buffer->end = 0;
	buffer->is_urgent = false;
	return true;
}

/* How much to read, or 0 for nothing yet. A read stops at the urgent mark unless it starts there.
 */
static size_t next_size(struct flow_buffer *buffer, int fd)
{
	if (!sys_poll_one(fd, POLLIN))
		return 0;
	buffer->is_urgent = sys_ioctl_count(fd, SIOCATMARK) > 0;
	return buffer->is_urgent ? 1 : BUFFER_SIZE;
}

static long read_output(struct relay *relay)
{
	const size_t size = next_size(&relay->out, relay->near);

	return size ? receive_now(relay->near, relay->out.bytes, size) : -EAGAIN;
}

static long read_input(struct relay *relay)
{
	const size_t size = stream_needs_wrappers(relay->stream)
				    ? BUFFER_SIZE
				    : next_size(&relay->in, relay->real);

	return size ? relay_read_stream(relay, relay->in.bytes, size, 0) : -EAGAIN;
}

static void send_fin(struct relay *relay)
{
	atomic_fetch_or(&relay->stream->link->rx.control->reader_state, RING_READER_HALF_CLOSED);
	sys_call(SYS_shutdown, relay->real, SHUT_WR);
}

bool relay_is_asked_for_fin(const struct relay *relay)
{
	return socket_lock(relay->real, F_GETLK, F_WRLCK, SOCKET_LOCK_FIN_WANTED) > 0;
}

void relay_send_deferred_fin(struct relay *relay)
{
	if (relay->out.done && relay_is_asked_for_fin(relay) &&
	    !loan_is_flushing(relay->real, &ALL_RELAYS))
		send_fin(relay);
}

bool relay_forward_output(struct relay *relay)
{
	struct flow_buffer *out = &relay->out;

	relay->awaits_turn =
		loan_is_flushing(relay->real, &relay->earlier) || courier_is_busy(relay->stream);
	for (int round = 0;
	     !relay->awaits_turn && flush(out, relay->real, &relay->reset) && round < MAX_ROUNDS;
	     round++) {
		const long got = out->done || relay->reset ? 0 : read_output(relay);

		if (got == -EAGAIN)
			return true;
		if (got > 0) {
			out->end = (size_t)got;
			if (tap_is_on())
				stream_tap_buffer(relay->stream, TX, false, out->bytes, out->end);
			continue;
		}
		/*
		 * When the borrower merely closes, the connection is for the other holders to end.
		 */
		if (!out->done && !got && (relay->mode == LENDING || relay->was_shut_down))
			send_fin(relay);
		else
			relay->owes_fin |= !out->done && !got && relay->mode == FORWARDING;
		relay->reset |= got < 0;
		relay->in.done |= got < 0 || relay->mode == WAITING;
		out->done = true;
		return true;
	}
	return false;
}

/* Like the kernel, it sends what the peer has room for, and does not wait to send the rest. */
static void pass_reset(struct relay *relay)
{
	while (!relay_forward_output(relay) && !relay->out.end && !relay->awaits_turn)
		continue;
	relay->out.start = relay->out.end = 0;
	relay_end_input(relay, true);
}

/* A stand-in that was closed answers input with a reset, which no FIN may come before. */
static void pass_fin(struct relay *relay)
{
	const int near = relay->near;

	if (tcp_state(near) != STATE_CLOSE &&
	    sys_ioctl_count(near, SIOCOUTQ) > sys_ioctl_count(near, SIOCOUTQNSD))
		return;
	if (sys_socket_option(near, SOL_SOCKET, SO_ERROR) > 0)
		relay_end_input(relay, true);
	else
		send_fin(relay);
	relay->owes_fin = false;
}

bool relay_forward_input(struct relay *relay)
{
	struct flow_buffer *in = &relay->in;
	bool failed = !in->done && sys_poll_one(relay->near, 0);

	for (int round = 0; flush(in, relay->near, &failed) && !failed && !in->done; round++) {
		long got;

		if (round == MAX_INPUT_ROUNDS)
			return false;
		got = read_input(relay);
		if (got == -EAGAIN)
			break;
		if (got > 0)
			in->end = (size_t)got;
		else
			relay_end_input(relay, got < 0);
	}
	if (failed)
		pass_reset(relay);
	else if (relay->owes_fin && !relay->reset)
		pass_fin(relay);
	return true;
}

bool relay_forward_rest(struct relay *relay)
{
	struct flow_buffer *in = &relay->in;

	while (flush(in, relay->near, &relay->reset) && !relay->reset) {
		long got;

		if (!stream_ring_unread(relay->stream))
			return true;
		got = relay_read_stream(relay, in->bytes, BUFFER_SIZE, 0);
		if (got == -EAGAIN)
			break;
		in->end = got > 0 ? (size_t)got : 0;
		relay->reset = got <= 0;
	}
	return relay->reset;
}

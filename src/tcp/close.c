/* The end of a connection, with the reset that the kernel would give for unread bytes. */
#include "base/sys.h"
#include "tcp/courier.h"
#include "tcp/internal.h"

void stream_replace_linger(struct stream *stream)
{
	const int fd = stream_fd(stream);

	atomic_fetch_or(&stream->link->rx.control->reader_state, RING_READER_RESETS);
	if (!stream->linger_replaced &&
	    !sys_getsockopt(fd, SOL_SOCKET, SO_LINGER, &stream->linger, sizeof(stream->linger)))
		stream->linger_replaced = !sys_reset_at_close(fd);
}

void stream_restore_linger(struct stream *stream)
{
	const int fd = stream_fd(stream);
	struct linger present = { .l_onoff = 1 };

	/* See stream_end_transplant(). */
	if (stream->link == &stream->remnant && !stream->remnant.former_ops &&
	    stream_ring_unread(stream))
		return;
	if (stream->linger_replaced) {
		sys_getsockopt(fd, SOL_SOCKET, SO_LINGER, &present, sizeof(present));
		/* Any other value is the application's, and newer. */
		if (present.l_onoff && !present.l_linger)
			sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &stream->linger,
				       sizeof(stream->linger));
	}
	stream->linger_replaced = false;
}

static bool is_last_holder(const struct stream *stream)
{
	return !stream->eligibility.holders.shared || !holders_have_lock(stream_fd(stream));
}

static bool lingers_for_no_time(struct stream *stream)
{
	struct linger linger = { 0 };

	stream_restore_linger(stream);
	sys_getsockopt(stream_fd(stream), SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
	return linger.l_onoff && !linger.l_linger;
}

static bool owes_resend(const struct stream *stream)
{
	return stream->link->tx_unsettled || stream->side[TX].courier;
}

static void expect_close(struct stream *stream, bool certain)
{
	courier_cancel_close(stream);
	stream_seal_tx(stream, REASON_SHUTDOWN);
	if (certain && stream->link && owes_resend(stream) && lingers_for_no_time(stream) &&
	    is_last_holder(stream))
		courier_give_up(stream);
	stream_bar(stream, BLOCKER_SHUTDOWN);
	if (!stream->link)
		return;
	stream_restore_linger(stream);
	if ((stream->side[TX].courier || stream->link->rx_unsettled) && is_last_holder(stream) &&
	    !lingers_for_no_time(stream))
		courier_expect_close(stream, certain);
	/* The link's own bytes in the kernel socket would turn the close into a reset. */
	if (stream->link->rx_unsettled && !rx_look(stream->link).before)
		stream_settle_rx(stream);
	/* The kernel resets a connection that is closed with bytes unread. */
	if (stream_ring_unread(stream) && is_last_holder(stream))
		stream_replace_linger(stream);
}

void stream_expect_close(struct stream *stream)
{
	/* An exec may fail. */
	expect_close(stream, process_blockers() & BLOCKER_EXIT);
}

static void end_connection(struct stream *stream, bool closes)
{
	if (stream->state != STREAM_UNCONNECTED)
		youth_note_end(stream);
	if (tap_is_on() && stream->state != STREAM_UNCONNECTED)
		stream_tap_close(stream, is_last_holder(stream));
	courier_cancel_close(stream);
	if (stream->link) {
		expect_close(stream, closes);
		stream_drop_link(stream);
	}
	stream_withdraw_offer(stream);
	socket_watch_stop(&stream->watch);
	if (stream->stats != &stats_unlisted)
		stats_close(stream->stats);
	stream->stats = &stats_unlisted;
	stream_advance(stream, EVENT_DISCONNECT);
	stream->next_upkeep = FOREVER;
}

void stream_close(struct stream *stream)
{
	stream_lock(stream);
	end_connection(stream, true);
	window_close(&stream->side[RX].window);
	window_close(&stream->side[TX].window);
	stream_unlock(stream);
}

void stream_disconnect(struct stream *stream)
{
	stream_lock(stream);
	stream_seal_tx(stream, REASON_SHUTDOWN);
	/* A courier would go on with the socket's next connection. */
	if (stream->link && owes_resend(stream))
		courier_give_up(stream);
	end_connection(stream, false);
	socket_lock(stream_fd(stream), F_OFD_SETLK, F_UNLCK, SOCKET_LOCK_FIN_WANTED);
	socket_lock(stream_fd(stream), F_OFD_SETLK, F_UNLCK, SOCKET_LOCK_RESET_GIVEN);
	stream_restore_linger(stream);
	courier_cancel_close(stream);
	for (enum direction direction = RX; direction <= TX; direction++) {
		struct stream_side *side = &stream->side[direction];

		stream->eligibility.kept[direction] &= BLOCKER_SOCKET_OPTION | BLOCKER_NO_MEMORY;
		stream_restart_count(side);
		side->earlier_bytes = side->position = side->last_active = 0;
		side->stall = (struct stall){ 0 };
	}
	stream_reset_taps(stream, false);
	stream->stall_timing.began = 0;
	stream->reset_owed = stream->stamps.has_base = false;
	stream->stamps.caught_up_at = 0;
	stream->eligibility.barred = 0;
	stream->reason = REASON_NOT_ESTABLISHED;
	store_relaxed(&stream->pollable.managed, false);
	stream_unlock(stream);
}

/* The way back to the kernel: sealing the rings, and letting go of a link. */
#include <errno.h>
#include <fcntl.h>

#include "base/thread.h"
#include "tcp/courier.h"
#include "tcp/internal.h"
#include "tcp/loan.h"

/* After these, something may write to the kernel socket that the stream does not see. */
#define BLOCKERS_BYPASSING \
	(BLOCKER_KERNEL_CALL | BLOCKER_STDIO | BLOCKER_URGENT_DATA | BLOCKER_NO_MEMORY)

void stream_seal_rx(struct stream *stream, enum reason cause)
{
	struct link *link = stream->link;

	rx_skip_lent(stream);
	if (load_acquire(&link->rx.control->tail) & (RING_OPEN | RING_WELCOME)) {
		link->ops->seal_rx(link);
		wait_queue_wake(&stream->pollable.waiters);
	}
	stream_set_closed(stream, RX, cause);
}

static void leave_tx(struct stream *stream, bool is_brief, enum reason cause)
{
	struct link *link = stream->link;

	if (!stream->side[TX].open)
		return;
	(is_brief && link->ops->pause_tx ? link->ops->pause_tx : link->ops->seal_tx)(link);
	stream_set_closed(stream, TX, cause);
	wait_queue_wake(&stream->pollable.waiters);
}

void stream_seal_tx(struct stream *stream, enum reason cause)
{
	leave_tx(stream, false, cause);
}

void stream_yield_rx(struct stream *stream)
{
	struct link *link = stream->link;

	if (link->ops->kernel_readable && load_acquire(&link->rx.control->tail) & RING_OPEN)
		link->ops->kernel_readable(link, stream_fd(stream));
	stream_seal_rx(stream, REASON_NONE);
	/* Whoever wrote behind the wrappers is likely to do it again. */
	eligibility_hold(&stream->eligibility, POLLIN, BLOCKER_UNSEEN_CALLS, 100 * MILLISECOND);
}

int stream_settle_tx(struct stream *stream)
{
	struct link *link = stream->link;
	int error = 0;

	if (link && link->tx_unsettled)
		stamps_follow_resend(stream, false);
	if (courier_is_busy(stream))
		error = -EAGAIN;
	else if (link && link->tx_unsettled)
		error = link->ops->settle_tx(link, stream_fd(stream));
	stream->side[TX].settling = error == -EAGAIN;
	if (!error)
		stamps_follow_resend(stream, true);
	if (!error && link && stream->eligibility.holders.shared)
		error = loan_flush(stream);
	return error == -EAGAIN ? error : 0;
}

/* Someone else is about to write to the socket or end it. */
static void settle_tx_now(struct stream *stream)
{
	stream_settle_tx(stream);
	/* Bytes that can be neither delivered nor kept must not go missing in silence. */
	if (stream->side[TX].settling && !courier_take_over(stream))
		courier_give_up(stream);
}

static void note_bypass(struct stream *stream)
{
	struct stream_side *side = &stream->side[TX];

	if (!side->bypassed)
		side->bypass_reports = socket_watch_reports(&stream->watch);
	side->bypassed = true;
}

static void stream_seal(struct stream *stream, uint32_t directions, uint32_t blockers)
{
	const enum reason reason = blockers_reason(blockers);

	if (directions & POLLOUT && blockers & BLOCKERS_BYPASSING)
		note_bypass(stream);
	for (enum direction direction = RX; direction <= TX; direction++)
		stream->side[direction].recount |= (directions & direction_events(direction)) != 0;
	if (stream->link && directions & POLLOUT) {
		leave_tx(stream, !(blockers & ~BLOCKERS_HOLDERS), reason);
		settle_tx_now(stream);
	}
	if (stream->link && directions & POLLIN) {
		stream_seal_rx(stream, reason);
		/* The writer may have closed the ring, and still has to hear of this. */
		stream->link->ops->seal_rx(stream->link);
	}
	stream_set_reason(stream, reason);
}

void stream_hold_locked(struct stream *stream, uint32_t directions, enum blocker blocker,
			uint64_t duration)
{
	eligibility_hold(&stream->eligibility, directions, blocker, duration);
	if (blocker == BLOCKER_SOCKET_OPTION && stream->eligibility.holders.shared)
		socket_lock(stream_fd(stream), F_OFD_SETLK, F_RDLCK, SOCKET_LOCK_OPTION);
	if (blocker == BLOCKER_SHUTDOWN && directions & POLLOUT && stream->link &&
	    stream->link->ops->shut_down)
		stream->link->ops->shut_down(stream->link);
	if (blocker == BLOCKER_SHUTDOWN && directions & POLLOUT && tap_is_on() &&
	    stream->state != STREAM_UNCONNECTED)
		stream_tap_end(stream, TX, 0);
	stream_seal(stream, directions, blocker);
	/* Every shutdown wakes edge-triggered waiters, even one that changes nothing. */
	if (blocker == BLOCKER_SHUTDOWN) {
		if (stream->link && directions & POLLOUT)
			atomic_fetch_or(&stream->link->rx.control->reader_state,
					RING_READER_HALF_CLOSED);
		stream->state_edges++;
		wait_queue_wake(&stream->pollable.waiters);
	}
}

void stream_hold(struct stream *stream, uint32_t directions, enum blocker blocker,
		 uint64_t duration)
{
	const bool real_send_follows = directions & POLLOUT && (blocker == BLOCKER_KERNEL_CALL ||
								blocker == BLOCKER_URGENT_DATA ||
								blocker == BLOCKER_REQUESTED);

	/* It would not wait its turn behind a borrower's bytes, or a courier's. */
	if (real_send_follows)
		loan_drain(stream);
	stream_lock(stream);
	stream_hold_locked(stream, directions, blocker, duration);
	while (real_send_follows && courier_is_busy(stream)) {
		stream_unlock(stream);
		courier_pause();
		stream_lock(stream);
		stream_hold_locked(stream, directions, blocker, duration);
	}
	stream_unlock(stream);
	this_thread.touched_kernel = true;
}

void stream_hold_for_option(struct stream *stream, uint32_t option)
{
	stream_lock(stream);
	eligibility_blame(&stream->eligibility, option);
	stream_hold_locked(stream, BOTH_DIRECTIONS, BLOCKER_SOCKET_OPTION, FOREVER);
	stream_unlock(stream);
	this_thread.touched_kernel = true;
}

bool stream_admits_kernel_send(struct stream *stream)
{
	bool busy;

	stream_lock(stream);
	stream_seal(stream, POLLOUT, BLOCKER_KERNEL_CALL);
	busy = stream_settle_tx(stream);
	/* An edge-triggered waiter is owed an edge now, and has to arm for it. */
	if (busy && !stream->side[TX].blocked) {
		stream->side[TX].blocked = true;
		wait_queue_wake(&stream->pollable.waiters);
	}
	stream_unlock(stream);
	return !busy;
}

void stream_count_stdio(struct stream *stream, uint32_t directions, int change)
{
	stream_lock(stream);
	eligibility_count_stdio(&stream->eligibility, directions, change);
	if (change > 0)
		stream_seal(stream, directions, BLOCKER_STDIO);
	stream_unlock(stream);
}

void stream_withdraw_offer(struct stream *stream)
{
	if (!stream->offer)
		return;
	stream->transport->withdraw(stream->offer);
	stream->offer = NULL;
	stream_advance(stream, EVENT_LAPSE);
}

void stream_bar(struct stream *stream, uint32_t blockers)
{
	stream_seal(stream, BOTH_DIRECTIONS, blockers);
	stream->eligibility.barred = blockers;
	if (stream->state != STREAM_UNCONNECTED)
		stream->next_upkeep = 0;
	/* A vfork child has other descriptors than the offer knows; the next upkeep sees to it. */
	if (stream->offer && !process_is_vfork_child())
		stream_withdraw_offer(stream);
}

bool stream_link_is_spent(struct stream *stream)
{
	const struct link *link = stream->link;

	return !rx_look(link).unread && !link->rx_unsettled && !link->tx_unsettled &&
	       !courier_is_busy(stream) &&
	       !(stream->eligibility.holders.shared && loan_is_running(stream));
}

void stream_drop_link(struct stream *stream)
{
	struct link *link = stream->link;

	stream_seal_tx(stream, REASON_NONE);
	stream_seal_rx(stream, REASON_NONE);
	stream->reset_owed |= link->abandoned && !link->reset_given;
	stream->side[RX].earlier_bytes = stream_ring_arrivals(stream);
	/* A link that fails resends through the kernel. */
	stream->side[RX].recount = stream->side[TX].recount = true;
	link->is_outlived |= stream->eligibility.holders.shared || stream->side[TX].courier ||
			     load_relaxed(&link->rx.control->recall) & LOAN_LENT ||
			     stream->side[RX].window.lent || stream->side[TX].window.lent;
	courier_forget(stream);
	timer_stop(&stream->idle_timer);
	/* In this order, since a fork that has let go of the locks may copy the stream in between.
	 */
	stream->link = NULL;
	link->ops->close(link);
	stream_advance(stream, EVENT_LAPSE);
	stream->side[TX].settling = false;
	window_lose_link(&stream->side[RX].window);
	window_lose_link(&stream->side[TX].window);
}

void stream_retire(struct stream *stream, uint32_t blockers)
{
	const enum reason reason = blockers_reason(blockers);
	struct link *link;

	stream_bar(stream, blockers);
	link = stream->link;
	if (!link)
		return;
	if (link->rx_unsettled && !rx_look(link).before)
		stream_prepare_kernel_read(stream);
	if (stream_link_is_spent(stream))
		stream_drop_link(stream);
	else if (!remnant_replace(stream, reason) && !link->ended)
		link->ended = (uint8_t)reason;
}

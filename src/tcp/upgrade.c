/* A stream's upkeep: when to offer, taking the link, and noticing that it has ended. */
#include "base/netlink.h"
#include "base/sys.h"
#include "session/owner.h"
#include "tcp/courier.h"
#include "tcp/internal.h"
#include "tcp/options.h"
#include "tcp/position.h"

/* A stream in use is looked after this often, or once a tick of the coarse clock. */
#define UPKEEP_INTERVAL MILLISECOND
/* With nothing on offer, only an operator's command or another holder's leaving can matter. */
#define IDLE_UPKEEP_INTERVAL (50 * MILLISECOND)
/* Progress shows that the peer lives, and spares a look at the kernel, if it is this recent. */
#define PROGRESS_VALIDITY (10 * MILLISECOND)
#define KERNEL_LOOK_INTERVAL (100 * MILLISECOND)
/* The first calls after an offer each look for its answer. */
#define EAGER_LOOKS 32
/* Shorter than an offer lives, so that a peer that turns up late is found. */
#define RETRY_INTERVAL (250 * MILLISECOND)
#define FULL_OFFERS 2
/* To read every option costs as much as several calls on the kernel, so traffic has to repay it. */
#define UPKEEPS_TO_ALL_OPTIONS 16

static void attend(struct wait_queue *waiters)
{
	struct stream *stream = container_of(waiters, struct stream, pollable.waiters);

	if (!lock_try(&stream->side[TX].lock))
		return;
	if (stream->link && stream->link->tx_unsettled && stream->link->ops->tend) {
		stream->link->ops->tend(stream->link, stream_fd(stream));
		if (stream->side[TX].settling && !stream->link->tx_unsettled)
			wait_queue_wake(waiters);
	}
	lock_drop(&stream->side[TX].lock);
}

/* A direction that is kept by itself leaves the link to the other. */
static uint32_t find_blockers(struct stream *stream, uint64_t now)
{
	const uint32_t rx = eligibility_kept(&stream->eligibility, RX),
		       tx = eligibility_kept(&stream->eligibility, TX);
	const bool did_control = this_thread.does_control;
	uint32_t blockers;

	if (rx && tx)
		return rx | tx | process_blockers();
	/* The very next read may have to show an option that another holder has set. */
	this_thread.does_control |= stream->asks_for_reports;
	blockers = eligibility_review(&stream->eligibility, &stream->pollable, now);
	this_thread.does_control = did_control;
	return blockers;
}

/* Returns the id of an option that needs the kernel, or 0. */
static uint32_t find_option(const struct stream *stream, bool only_vital)
{
	const bool is_marked = stream->eligibility.holders.set_option;
	uint32_t option;

	if (stamps_need_kernel(stream, stream_uses_device(stream)))
		return SOCKET_OPTION_STAMPING;
	option = options_find_obstacle(stream_fd(stream), only_vital && !is_marked);
	return !option && is_marked ? SOCKET_OPTION_ELSEWHERE : option;
}

/* Options may come from a listener, from another holder, or from before an exec. */
static enum blocker read_options(struct stream *stream)
{
	const bool reads_all = !stream->options_known ||
			       (stream->upkeeps_to_options &&
				(!stream->link || stream->asks_for_reports ||
				 this_thread.is_control || !--stream->upkeeps_to_options));
	uint32_t option;

	if (!reads_all && !stream->options_doubted)
		return BLOCKER_NONE;
	if (reads_all)
		stamps_read(stream, 0);
	else
		stamps_check(stream);
	option = find_option(stream, !reads_all);
	if (option) {
		eligibility_blame(&stream->eligibility, option);
		eligibility_hold(&stream->eligibility, BOTH_DIRECTIONS, BLOCKER_SOCKET_OPTION,
				 FOREVER);
		return BLOCKER_SOCKET_OPTION;
	}
	stream->options_doubted = false;
	if (reads_all) {
		stream->options_known = true;
		stream->upkeeps_to_options = 0;
		stream_read_backlog_limit(stream);
	}
	return BLOCKER_NONE;
}

bool stream_expect_reports(struct stream *stream)
{
	bool has_unread_options;

	stream_lock(stream);
	stream->asks_for_reports = true;
	has_unread_options = stream->link && stream->upkeeps_to_options;
	stream_unlock(stream);
	return has_unread_options;
}

/* Another holder may move bytes and set options. */
static void doubt_kernel_socket(struct stream *stream)
{
	stream->side[RX].recount = stream->side[TX].recount = true;
	stream->options_doubted = true;
	if (load_relaxed(&stream->pollable.managed))
		stream_update_low_water(stream);
	if (!stream->upkeeps_to_options)
		stream->upkeeps_to_options = UPKEEPS_TO_ALL_OPTIONS;
}

static enum reason ask_transport(struct stream *stream, const struct offer_request *request)
{
	enum reason reason;

	if (!stream->peer_is_remote && !request->only_look && request->policy.path != ALLOW_RDMA) {
		const int error = owner_find_local(&request->flow);

		if (error && error != -ENOENT)
			return reason_of_shortage(error);
		if (error && owner_lacks_diag(IPPROTO_TCP) &&
		    address_is_local(&request->flow.remote, 0))
			return REASON_NO_TCP_DIAG;
		stream->peer_is_remote = error;
	}
	reason = eligibility_choose(&request->policy, &request->flow.remote,
				    !stream->peer_is_remote, &stream->transport);
	if (!reason && stamps_need_kernel(stream, stream->transport->uses_device)) {
		eligibility_blame(&stream->eligibility, SOCKET_OPTION_STAMPING);
		return REASON_SOCKET_OPTION;
	}
	return reason ? reason : stream->transport->offer(request, &stream->offer);
}

static enum reason make_offer(struct stream *stream)
{
	const uint32_t failures = stream->failed_offers;
	struct offer_request request = {
		.fd = stream_fd(stream),
		.role = stream->role,
		.home = pollable_home(&stream->pollable),
		.waiters = &stream->pollable.waiters,
		.only_look =
			failures >= FULL_OFFERS && !(failures >= 16 && is_power_of_two(failures)),
		.is_expected = stream_hurries(stream),
		.needs_attention = attend,
	};
	const int state = tcp_state(request.fd);
	enum reason reason;

	stream->only_looked = request.only_look;
	if (state == -EOPNOTSUPP)
		return REASON_NO_TCP_COUNTS;
	if (state == STATE_SYN_SENT || state == STATE_SYN_RECV)
		return REASON_NOT_ESTABLISHED;
	/* A half-closed connection may still have much to carry the other way. */
	if ((state != STATE_ESTABLISHED && state != STATE_FIN_WAIT1 && state != STATE_FIN_WAIT2 &&
	     state != STATE_CLOSE_WAIT) ||
	    flow_of_socket(&request.flow, request.fd))
		return REASON_SHUTDOWN;
	if (!stream->port)
		stream_label_late(stream, &request.flow);
	stream->policy = request.policy =
		config_policy(IPPROTO_TCP, stream->role, &request.flow, true);
	reason = stream->policy.path == ALLOW_KERNEL ? REASON_RULE
						     : blockers_reason(read_options(stream));
	/* Most peers never answer, so a socket is vetted with its link, unless it failed before. */
	if (!reason && (stream->reason == REASON_UNSEEN_CALLS || stream->reason == REASON_IO_URING))
		reason = eligibility_vet(&stream->eligibility, &stream->pollable);
	return reason ? reason : ask_transport(stream, &request);
}

static void unmanage(struct stream *stream)
{
	/* The kernel knows of neither. */
	if (stream->reset_owed || error_queue_has_entries(&stream->stamps.errors))
		return;
	store_relaxed(&stream->pollable.managed, false);
	socket_watch_stop(&stream->watch);
}

static void note_failure(struct stream *stream, enum reason reason, uint64_t now)
{
	switch (reason) {
	case REASON_NOT_ESTABLISHED:
	case REASON_TOO_MANY_OFFERS:
	case REASON_PEER_LEFT:
		stream->next_offer = now + 1;
		break;
	case REASON_SHUTDOWN:
		/* It stays managed: its epoll sets would report their last events once more. */
		stream_advance(stream, EVENT_DECLINE);
		if (stream->reason == REASON_PEER_LEFT)
			return;
		break;
	case REASON_RULE:
	case REASON_NOT_RDMA_PEER:
	case REASON_NO_RDMA_LIBRARY:
	case REASON_NO_TCP_COUNTS:
		stream_advance(stream, EVENT_DECLINE);
		unmanage(stream);
		break;
	default:
		stream->next_offer = now + (stream->failed_offers++ ? RETRY_INTERVAL : 1);
		unmanage(stream);
	}
	stream_set_reason(stream, verdict_on_offer(stream, reason, now));
}

void stream_update_low_water(struct stream *stream)
{
	const int option = sys_socket_option(stream_fd(stream), SOL_SOCKET, SO_RCVLOWAT);
	const int low_water = option > 0 ? option : 1;

	/* What the kernel said of its input was by the old mark. */
	if (atomic_exchange(&stream->low_water, low_water) != low_water)
		socket_watch_doubt(&stream->watch, POLLIN);
}

void stream_read_low_water(struct stream *stream)
{
	lock_take(&stream->side[RX].lock);
	stream_update_low_water(stream);
	lock_drop(&stream->side[RX].lock);
	wait_queue_wake(&stream->pollable.waiters);
}

static enum reason manage(struct stream *stream)
{
	const int error = socket_watch_start(&stream->watch);

	if (error)
		return reason_of_shortage(error);
	stream_update_low_water(stream);
	/* A vfork child that hands the socket on could not take the lock for this process. */
	holders_lock(&stream->eligibility.holders, stream_fd(stream));
	holders_identify(&stream->eligibility.holders, stream_fd(stream));
	stream->side[RX].polled_until = clock_coarse() + POLLING_MEMORY;
	atomic_store(&stream->pollable.managed, true);
	if (stream->pollable.kernel_spin)
		wait_queue_wake(&stream->pollable.waiters);
	return REASON_NONE;
}

static void offer(struct stream *stream, uint64_t now)
{
	const enum reason reason = make_offer(stream);

	stream->offer_looks = 0;
	verdict_note_offer(stream, now);
	if (reason != REASON_OFFERED) {
		note_failure(stream, reason, now);
		return;
	}
	stream_advance(stream, EVENT_OFFER);
	if (stream->failed_offers)
		return;
	stream_set_reason(stream, reason);
	/*
	 * A waiter on a managed stream hears of the answer, where one in a real call could not. One
	 * that polls hears of it from the control thread.
	 */
	if ((!config.upgrade.after_calls || stream_hurries(stream)) &&
	    !load_relaxed(&stream->pollable.managed) &&
	    !(stream->policy.kernel_spin && control_is_alive(now)))
		manage(stream);
}

/* One look a tick serves every stream. */
static void poll_reactor_once_a_tick(uint64_t now)
{
	static _Atomic uint64_t last_look;

	if (load_relaxed(&last_look) == now || control_watches(now))
		return;
	store_relaxed(&last_look, now);
	reactor_poll();
}

static bool is_eager(const struct stream *stream)
{
	return stream->offer_looks < EAGER_LOOKS && !stream->failed_offers;
}

static void collect_offer(struct stream *stream, uint64_t now, bool runs_reactor)
{
	const struct transport *transport = stream->transport;
	enum reason reason = transport->collect(stream->offer, &stream->link);

	if (reason == REASON_OFFERED && runs_reactor && !this_thread.is_control) {
		if (is_eager(stream))
			reactor_poll();
		else
			poll_reactor_once_a_tick(now);
		reason = transport->collect(stream->offer, &stream->link);
	}
	stream->offer_looks += runs_reactor;
	if (reason == REASON_OFFERED)
		return;
	stream->offer = NULL;
	stream_advance(stream, reason ? EVENT_LAPSE : EVENT_LINK);
	if (reason == REASON_NONE) {
		/* Only now is it known whether the device has a clock. */
		if (stream->stamps.stamping.flags & STAMPING_HARDWARE) {
			stream->options_doubted = true;
			reason = blockers_reason(read_options(stream));
		}
		if (!reason)
			reason = eligibility_vet(&stream->eligibility, &stream->pollable);
		if (!reason)
			reason = manage(stream);
		if (reason)
			stream_drop_link(stream);
	} else {
		stream->link = NULL;
	}
	if (reason) {
		note_failure(stream, reason, now);
		return;
	}
	if (stream->eligibility.kept[TX] & BLOCKER_SHUTDOWN && stream->link->ops->shut_down)
		stream->link->ops->shut_down(stream->link);
	stream->failed_offers = 0;
	stream->last_kernel_look = now;
	stream_watch_idleness(stream);
	stream_set_reason(stream, REASON_SWITCHING);
	/* A waiter that has left the answer to the control thread has yet to welcome the ring. */
	if (this_thread.is_control)
		wait_queue_wake(&stream->pollable.waiters);
}

/* A stream that never has to wait would not otherwise learn that its peer has died. */
static void look_at_kernel(struct stream *stream, uint64_t now)
{
	const struct link *link = stream->link;
	const uint64_t progress = ring_position(load_relaxed(&link->rx.control->tail)) +
				  load_relaxed(&link->tx.control->head);
	const bool peer_lives =
		progress != stream->last_progress && now - stream->last_upkeep <= PROGRESS_VALIDITY;

	stream->last_progress = progress;
	if (peer_lives && now - stream->last_kernel_look < KERNEL_LOOK_INTERVAL)
		return;
	stream->last_kernel_look = now;
	poll_reactor_once_a_tick(now);
}

static void tend_link(struct stream *stream, uint64_t now)
{
	struct link *link = stream->link;

	if (!this_thread.is_control)
		link_publish_cpu(link);
	stream_watch_idleness(stream);
	stamps_ask_writer(stream);
	if (!link->ended)
		look_at_kernel(stream, now);
	link->home = pollable_home(&stream->pollable);
	if (link->ops->tend)
		link->ops->tend(link, stream_fd(stream));
	if (stream->side[TX].settling)
		stream_settle_tx(stream);
	if (stream->side[TX].open)
		stall_watch_reader(stream);
	if (!link->ended)
		return;
	stream_seal_tx(stream, link->ended);
	stream_seal_rx(stream, link->ended);
	/* A socket that only sends would otherwise never be rid of the link. */
	if (link->rx_unsettled && !rx_look(link).before && !rx_look(link).unread)
		stream_prepare_kernel_read(stream);
	if (!stream->eligibility.barred)
		stream_set_reason(stream, link->ended);
	if (stream_link_is_spent(stream) && !link->awaits_reader) {
		const bool broke_protocol = link->ended == REASON_PROTOCOL;

		stream->next_offer = now;
		stream_drop_link(stream);
		if (broke_protocol)
			stream_advance(stream, EVENT_DECLINE);
	}
}

/* It stays managed then, as after a failed offer. */
static bool has_ended(uint32_t blockers)
{
	return blockers & BLOCKERS_ENDING &&
	       !(blockers & ~(BLOCKERS_ENDING | BLOCKER_URGENT_DATA | BLOCKER_KERNEL_CALL));
}

static void apply_blockers(struct stream *stream, uint32_t blockers)
{
	if (blockers & ~BLOCKERS_HOLDERS) {
		stream_retire(stream, blockers);
		/* The reactor may not run then. */
		if (blockers & (BLOCKER_SANDBOX | BLOCKER_NO_DESCRIPTORS))
			socket_watch_stop(&stream->watch);
	} else if (blockers) {
		/* Other holders soon leave, and the link is worth keeping until then. */
		if (blockers != stream->eligibility.barred || stream->offer)
			stream_bar(stream, blockers);
	} else if (stream->eligibility.barred) {
		stream->eligibility.barred = 0;
		stream->next_offer = stream->failed_offers = 0;
		stream_advance(stream, EVENT_RECONSIDER);
		if (stream->link)
			stream_set_reason(stream, REASON_SWITCHING);
	}
	if (blockers && !has_ended(blockers) && !stream->link)
		unmanage(stream);
}

static uint64_t next_upkeep(const struct stream *stream, uint64_t now)
{
	const struct holders *holders = &stream->eligibility.holders;

	if (stream->offer && is_eager(stream))
		return 0;
	/* These want the link gone as soon as its ring is empty. */
	if (stream->link && stream->eligibility.barred & (BLOCKER_SOCKET_OPTION | BLOCKER_SANDBOX))
		return 0;
	if (stream->offer || stream->link)
		return now + UPKEEP_INTERVAL;
	if (stream->eligibility.barred && holders->shared)
		return max_u64(min_u64(holders->next_check, now + IDLE_UPKEEP_INTERVAL), now + 1);
	if (stream->eligibility.barred)
		return now + IDLE_UPKEEP_INTERVAL;
	if (stream->state == STREAM_DECLINED)
		return now + RETRY_INTERVAL;
	/* A connect in progress finishes within no particular tick. */
	if (stream->reason == REASON_NOT_ESTABLISHED)
		return 0;
	return min_u64(stream->next_offer, now + RETRY_INTERVAL);
}

static void review(struct stream *stream, uint64_t now)
{
	struct control_job *job = &stream->pollable.job;
	const bool is_urgent = stream->failed_offers < FULL_OFFERS;
	uint32_t blockers;

	stream_advance(stream, EVENT_MATURE);
	tap_follow_stats();
	if (stream->stats == &stats_unlisted && !process_blockers())
		stream_list_late(stream);
	stream_restore_linger(stream);
	if (!stream->link || !stream->link->rx_unsettled)
		courier_cancel_close(stream);
	if (stream->eligibility.holders.shared)
		doubt_kernel_socket(stream);
	blockers = find_blockers(stream, now);
	apply_blockers(stream, !blockers && stream->link ? read_options(stream) : blockers);
	if (stream->state == STREAM_LINKED)
		tend_link(stream, now);
	else if (stream->state == STREAM_OFFERED && !control_defers(job, is_urgent))
		collect_offer(stream, now, true);
	if (stream->state == STREAM_KERNEL && !stream->eligibility.barred &&
	    now >= stream->next_offer && !control_defers(job, is_urgent)) {
		offer(stream, now);
		/* The peer's offer may have been waiting for this one. */
		if (stream->offer && stream_hurries(stream))
			collect_offer(stream, now, false);
	}
	stream->last_upkeep = now;
	stream->next_upkeep = next_upkeep(stream, now);
	if (!stream->link && control_is_alive(now))
		stream->next_upkeep = max_u64(stream->next_upkeep, now + UPKEEP_INTERVAL);
}

/* Otherwise the next read does it, and the bytes that it waits for come through the kernel. */
static void welcome_early(struct stream *stream)
{
	const struct rx_view view = rx_look(stream->link);

	if (!(view.tail & (RING_OPEN | RING_WELCOME)) && !view.unread && !view.before)
		stream_prepare_kernel_read(stream);
}

bool stream_upkeep(struct stream *stream)
{
	const uint64_t now = clock_coarse();
	bool was_managed, came_back, has_new_spin = false;

	stream_lock(stream);
	was_managed = load_relaxed(&stream->pollable.managed);
	came_back = stream->eligibility.holders.shared;
	if (stream->state != STREAM_UNCONNECTED) {
		review(stream, now);
		has_new_spin = stream_review_polling(stream);
	}
	came_back &= !stream->eligibility.holders.shared;
	if ((came_back || this_thread.is_control) && stream->link)
		welcome_early(stream);
	stream_unlock(stream);
	return has_new_spin ||
	       ((!was_managed || came_back) && load_relaxed(&stream->pollable.managed));
}

bool stream_is_settling(struct stream *stream)
{
	bool is_settling;

	stream_lock(stream);
	is_settling =
		stream->eligibility.barred
			? holders_may_leave_soon(&stream->eligibility.holders)
			: stream->state == STREAM_OFFERED || (stream->state == STREAM_KERNEL &&
							      stream->failed_offers < FULL_OFFERS);
	stream_unlock(stream);
	return is_settling;
}

void stream_collect_answer(struct stream *stream)
{
	if (control_defers(&stream->pollable.job, true))
		return;
	stream_lock(stream);
	if (stream->offer && !stream->eligibility.barred)
		collect_offer(stream, clock_coarse(), false);
	stream_unlock(stream);
}

void stream_offer_soon(struct stream *stream)
{
	stream_lock(stream);
	/* Not sooner, or a loop of short waits would never learn that nobody answers. */
	if (stream->failed_offers >= FULL_OFFERS)
		stream->failed_offers = 0;
	stream->next_offer = 0;
	stream_unlock(stream);
}

static bool may_yet_switch(const struct stream *stream)
{
	if (eligibility_kept(&stream->eligibility, TX) || stream->failed)
		return false;
	if (stream->eligibility.barred)
		return !(stream->eligibility.barred & ~BLOCKERS_HOLDERS);
	return stream->link || stream->offer ||
	       (stream->state != STREAM_DECLINED && stream->failed_offers < FULL_OFFERS);
}

int stream_switch_now(struct stream *stream)
{
	int result = -ENOTCONN;

	/* A program that asks for the fast path knows of it. */
	pollable_note_wait(&stream->pollable);
	stream_lock(stream);
	if (stream->link)
		welcome_early(stream);
	if (stream->side[TX].open || stream_open_tx(stream))
		result = 0;
	else if (stream->state != STREAM_UNCONNECTED)
		result = may_yet_switch(stream) ? -EAGAIN : -EOPNOTSUPP;
	stream_unlock(stream);
	return result;
}

void stream_manage(struct stream *stream)
{
	stream_lock(stream);
	if (!stream->eligibility.barred)
		manage(stream);
	stream_unlock(stream);
}

bool stream_manage_offer(struct stream *stream)
{
	bool turned = false;

	stream_lock(stream);
	if (stream->offer && !stream->failed_offers && !load_relaxed(&stream->pollable.managed))
		turned = manage(stream) == REASON_NONE;
	/* Each step of the long call is worth a look for the answer. */
	stream->offer_looks = 0;
	if (stream->offer)
		stream->next_upkeep = 0;
	stream_unlock(stream);
	return turned;
}

/* The relay's loop. */
#include <sys/signalfd.h>

#include "process/reclaim.h"
#include "process/relay/internal.h"
#include "tcp/loan.h"

enum watched {
	WATCHED_REAL,
	WATCHED_NEAR,
	WATCHED_RECLAIM,
	WATCHED_SHARE,
	WATCHED_COUNT
};

static void grant(struct relay *relay)
{
	const bool ready = relay->mode == FORWARDING && !relay->in.done && !relay->in.is_urgent &&
			   relay_forward_output(relay) && !relay->out.done;

	relay->reclaimer = reclaim_grant(relay->listener, relay->stand_in_inode,
					 ready ? relay->near : -1, relay->real);
	if (relay->reclaimer >= 0)
		relay->mode = GRANTING;
}

/* It never waits, since a borrower that is stopped just now must not hold up the other sockets. */
static void give_back(struct relay *relay, uint64_t now)
{
	if (relay->mode == GRANTING && sys_poll_one(relay->reclaimer, POLLIN))
		relay->mode = reclaim_is_committed(relay->reclaimer) ? RETURNING : FORWARDING;
	relay->next_look = relay->mode == GRANTING ? FOREVER : now + FIRST_LOOK;
	if (relay->mode == FORWARDING)
		sys_close(relay->reclaimer);
	if (relay->mode != RETURNING || !relay_forward_rest(relay))
		return;
	if (!relay->reset) {
		set_linger(relay->near, LINGER_OFF);
		reclaim_finish(relay->reclaimer, relay->near);
	}
	sys_close(relay->reclaimer);
	relay_close(relay);
}

static void choose_events(const struct relay *relay, struct pollfd fds[WATCHED_COUNT], uint64_t now)
{
	const bool in_waits = relay->in.end != 0, out_waits = relay->out.end != 0;
	const bool reads = !relay->in.done && !in_waits &&
			   (relay->mode == FORWARDING ||
			    (relay->mode == LENDING && !relay->lent && now >= relay->quiet_until));

	fds[WATCHED_REAL] =
		(struct pollfd){ relay->real,
				 (short)((reads ? POLLIN : 0) | (out_waits ? POLLOUT : 0)), 0 };
	fds[WATCHED_NEAR] = (struct pollfd){
		relay->near,
		(short)((relay->out.done || out_waits || relay->awaits_turn ? 0 : POLLIN) |
			(in_waits ? POLLOUT : 0)),
		0
	};
	fds[WATCHED_RECLAIM] = (struct pollfd){ relay->listener, POLLIN, 0 };
	fds[WATCHED_SHARE] = (struct pollfd){ relay->share_listener, POLLIN, 0 };
	if (relay->mode == FORWARDING && !relay->in.done)
		fds[WATCHED_NEAR].events |= POLLHUP;
	if (relay->mode >= GRANTING) {
		memset(fds, 0, WATCHED_COUNT * sizeof(*fds));
		if (relay->mode == GRANTING)
			fds[WATCHED_RECLAIM] = (struct pollfd){ relay->reclaimer, POLLIN, 0 };
	}
	/* A hang-up would be reported without end while nothing is wanted of the socket. */
	for (size_t i = 0; i < WATCHED_COUNT; i++)
		if (!fds[i].events || !relay->is_served)
			fds[i].fd = -1;
}

static bool is_finished(const struct relay *relay)
{
	return relay->in.done && relay->out.done && !relay->out.end &&
	       ((!relay->in.end && !relay->owes_fin) || relay->reset);
}

/* After SIGTERM it does not wait for the peer to close, if the borrower has. */
static bool may_end_early(struct relay *relay)
{
	enum procfs_verdict verdict;

	if (!relay->is_told_to_end || relay->mode != FORWARDING || !relay->out.done ||
	    relay->owes_fin || relay->reset)
		return false;
	relay->borrowers.query.inode = relay->stand_in_inode;
	verdict = procfs_find_holder(&relay->borrowers.query);
	return verdict == PROCFS_NONE || verdict == PROCFS_UNKNOWN;
}

static void finish(struct relay *relay)
{
	relay_recall(relay);
	/* A holder that still saw this relay counts on it for the FIN. */
	socket_lock(relay->real, F_SETLK, F_UNLCK, SOCKET_LOCK_RELAY + relay->slot);
	relay_send_deferred_fin(relay);
	if (relay->reset)
		return;
	if (relay->in.done && !relay->in.end)
		set_linger(relay->near, LINGER_OFF);
	/* A close that lingers would hold up the other sockets, and the kernel sends on anyway. */
	if (relay->mode == FORWARDING)
		set_linger(relay->real, relay->linger.l_linger ? LINGER_OFF : relay->linger);
	else if (stream_ring_unread(relay->stream) && !holders_have_lock(relay->real))
		set_linger(relay->real, LINGER_RESET);
}

void relay_close(struct relay *relay)
{
	const int fds[] = { relay->listener, relay->share_listener, relay->real, relay->near,
			    relay->stand_in };

	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		sys_close(fds[i]);
	relay->is_served = false;
	relay->next_look = FOREVER;
}

void relay_step(struct relay *relay, bool is_called)
{
	const uint64_t now = clock_now();
	bool has_more = false;

	/* Stamps for what it forwards would end every wait at once. */
	if (error_queue_is_used(&relay->stream->stamps.errors))
		stream_poll_kernel(relay->stream, 0);
	if (is_called && relay->mode < GRANTING)
		grant(relay);
	if (relay->mode >= GRANTING) {
		give_back(relay, now);
		return;
	}
	relay_review_mode(relay, now);
	relay_serve_holders(relay, now);
	if (relay->mode == LENDING)
		relay_lend(relay, now, relay->look_interval == LAST_LOOK);
	else if (relay->mode == FORWARDING)
		has_more = !relay_forward_input(relay);
	if (has_more)
		relay->next_look = now;
	else if (relay->lent || (relay->owes_fin && !relay->reset))
		relay->next_look = now + max_u64(relay->look_interval, FIRST_LOOK);
	else if (relay->mode != FORWARDING || relay->awaits_turn || relay->is_told_to_end)
		relay->next_look = now + LAST_LOOK;
	else
		relay->next_look = FOREVER;
	relay->look_interval = min_u64(max_u64(2 * relay->look_interval, FIRST_LOOK), LAST_LOOK);
	if (is_finished(relay) || may_end_early(relay)) {
		finish(relay);
		relay_close(relay);
	}
}

/* Returns false once there is no socket left. The last entry is for the signals. */
static bool await_work(const struct relay *relays, size_t count, struct pollfd *fds)
{
	const uint64_t now = clock_now();
	uint64_t deadline = FOREVER;
	struct timespec timeout;
	bool serves = false;

	for (size_t i = 0; i < count; i++) {
		choose_events(&relays[i], &fds[i * WATCHED_COUNT], now);
		deadline = min_u64(deadline, relays[i].next_look);
		serves |= relays[i].is_served;
	}
	timeout = clock_to_timespec(deadline - min_u64(deadline, now));
	if (serves)
		sys_call(SYS_ppoll, fds, count * WATCHED_COUNT + 1,
			 deadline == FOREVER ? NULL : &timeout, NULL, SYS_SIGSET_SIZE);
	return serves;
}

void relay_serve(struct relay *relays, size_t count)
{
	/* All stay blocked: one that is meant for the application must not take its bytes along. */
	const uint64_t heard = UINT64_C(1) << (LOAN_SIGNAL - 1) | UINT64_C(1) << (SIGTERM - 1);
	struct pollfd fds[RELAY_SOCKETS * WATCHED_COUNT + 1],
		*signals = &fds[count * WATCHED_COUNT];

	*signals = (struct pollfd){
		(int)sys_call(SYS_signalfd4, -1, &heard, SYS_SIGSET_SIZE, SFD_NONBLOCK), POLLIN, 0
	};
	while (await_work(relays, count, fds)) {
		struct signalfd_siginfo signal = { 0 };
		const uint64_t now = clock_now();

		if (signals->revents)
			sys_call(SYS_read, signals->fd, &signal, sizeof(signal));
		for (size_t i = 0; i < count; i++) {
			const struct pollfd *own = &fds[i * WATCHED_COUNT];
			struct relay *relay = &relays[i];
			bool is_due =
				signal.ssi_signo == SIGTERM || now >= relay->next_look ||
				(signal.ssi_signo && relay->is_served && relay_is_asked(relay));

			for (size_t k = 0; k < WATCHED_COUNT; k++)
				is_due |= own[k].revents != 0;
			relay->is_told_to_end |= signal.ssi_signo == SIGTERM;
			if (own[WATCHED_SHARE].revents)
				relay_share(relay);
			if (is_due && relay->is_served)
				relay_step(relay, own[WATCHED_RECLAIM].revents);
		}
	}
}

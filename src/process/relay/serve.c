/* The relay's loop. */
#include <sys/signalfd.h>

#include "process/reclaim.h"
#include "process/relay/internal.h"

/* Returns whether the borrower has the real socket now. */
static bool give_back(struct relay *relay)
{
	const bool ready = relay->mode == FORWARDING && !relay->in.done && !relay->in.is_urgent &&
			   relay_forward_output(relay) && !relay->out.done;
	const int connection = reclaim_grant(relay->listener, relay->stand_in_inode,
					     ready ? relay->near : -1, relay->real);

	if (connection < 0)
		return false;
	relay_forward_rest(relay);
	if (relay->reset)
		return true;
	set_linger(relay->near, LINGER_OFF);
	reclaim_finish(connection, relay->near);
	return true;
}

/* Returns whether a borrower is calling. */
static bool await_work(struct relay *relay, uint64_t now)
{
	const bool in_waits = relay->in.end != 0, out_waits = relay->out.end != 0;
	const bool reads = !relay->in.done && !in_waits &&
			   (relay->mode == FORWARDING ||
			    (relay->mode == LENDING && !relay->lent && now >= relay->quiet_until));
	struct pollfd fds[] = {
		{ relay->real, (short)((reads ? POLLIN : 0) | (out_waits ? POLLOUT : 0)), 0 },
		{ relay->near,
		  (short)((relay->out.done || out_waits || relay->earlier ? 0 : POLLIN) |
			  (in_waits ? POLLOUT : 0)),
		  0 },
		{ relay->signals, POLLIN, 0 },
		{ relay->listener, POLLIN, 0 },
		{ relay->share_listener, POLLIN, 0 },
	};
	struct timespec timeout = clock_to_timespec(relay->lent ? relay->look_interval : LAST_LOOK);
	const bool has_to_look =
		relay->mode != FORWARDING || relay->earlier || relay->is_told_to_end;
	struct signalfd_siginfo signal = { 0 };

	if (relay->mode == FORWARDING && !relay->in.done)
		fds[1].events |= POLLHUP;
	/* A hang-up would be reported without end while nothing is wanted of the socket. */
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		if (!fds[i].events)
			fds[i].fd = -1;
	relay->look_interval = min_u64(2 * relay->look_interval, LAST_LOOK);
	sys_call(SYS_ppoll, fds, ARRAY_SIZE(fds), has_to_look ? &timeout : NULL, NULL,
		 SYS_SIGSET_SIZE);
	if (fds[2].revents)
		sys_call(SYS_read, relay->signals, &signal, sizeof(signal));
	relay->is_told_to_end |= signal.ssi_signo == SIGTERM;
	if (fds[4].revents)
		relay_share(relay);
	return fds[3].revents;
}

static bool is_finished(const struct relay *relay)
{
	return relay->in.done && relay->out.done && !relay->out.end &&
	       (!relay->in.end || relay->reset);
}

/* After SIGTERM it does not wait for the peer to close, if the borrower has. */
static bool may_end_early(struct relay *relay)
{
	enum procfs_verdict verdict;

	if (!relay->is_told_to_end || relay->mode != FORWARDING || !relay->out.done || relay->reset)
		return false;
	relay->borrowers.query.inode = relay->stand_in_inode;
	verdict = procfs_find_holder(&relay->borrowers.query);
	return verdict == PROCFS_NONE || verdict == PROCFS_UNKNOWN;
}

void relay_serve(struct relay *relay)
{
	for (;;) {
		const uint64_t now = clock_now();

		relay_review_mode(relay, now);
		relay_serve_holders(relay, now);
		if (relay->mode == LENDING)
			relay_lend(relay, now, relay->look_interval == LAST_LOOK);
		else if (relay->mode == FORWARDING)
			relay_forward_input(relay);
		if (is_finished(relay) || may_end_early(relay))
			break;
		if (await_work(relay, now) && give_back(relay))
			return;
	}
	relay_recall(relay);
	/* A holder that still saw this relay counts on it for the FIN. */
	socket_lock(relay->real, F_SETLK, F_UNLCK, SOCKET_LOCK_RELAY + relay->slot);
	relay_send_deferred_fin(relay);
	if (relay->reset)
		return;
	if (relay->in.done && !relay->in.end)
		set_linger(relay->near, LINGER_OFF);
	if (relay->mode == FORWARDING)
		set_linger(relay->real, relay->linger);
	else if (stream_ring_unread(relay->stream) && !holders_have_lock(relay->real))
		set_linger(relay->real, LINGER_RESET);
}

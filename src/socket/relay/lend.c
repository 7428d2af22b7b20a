/* Shows the borrower a copy of the stream for as long as other processes may read it too. */
#include "socket/relay/internal.h"
#include "stream/loan.h"
#include "stream/position.h"

/* After a holder reads, the borrower is shown nothing for this long. */
#define QUIET_TIME (200 * MILLISECOND)
#define CHECK_INTERVAL (20 * MILLISECOND)

/* Takes out of the stream what the borrower has read. */
static void consume(struct relay *relay, size_t size)
{
	relay->lent -= size;
	for (long got = 1; size && got > 0; size -= (size_t)got)
		got = relay_read_stream(relay, size, 0);
}

static void settle(struct relay *relay, size_t read_by_borrower)
{
	consume(relay, read_by_borrower);
	relay->lent = 0;
	loan_end_turn(relay->stream);
}

static uint64_t unread_by_borrower(const struct relay *relay)
{
	uint64_t position = 0;
	int error;

	do
		error = position_read(relay->stand_in, &position);
	while (error == -EAGAIN);
	return error || position >= relay->shown ? 0 : relay->shown - position;
}

bool relay_borrower_has_read_all(const struct relay *relay)
{
	return !unread_by_borrower(relay);
}

/*
 * Reading the copy back is what makes the count exact: each byte goes to one reader or the other.
 */
void relay_recall(struct relay *relay)
{
	size_t taken_back = 0;

	if (!relay->lent)
		return;
	while (!relay_borrower_has_read_all(relay)) {
		const long got = receive_now(relay->stand_in, relay->in.bytes, BUFFER_SIZE);

		if (got > 0)
			taken_back += (size_t)got;
		else if (tcp_state(relay->stand_in) != STATE_CLOSE)
			sys_sleep(FIRST_LOOK);
		else
			break;
	}
	settle(relay, relay->lent - min_size(taken_back, relay->lent));
}

void relay_lend(struct relay *relay, uint64_t now)
{
	long got;

	/* At each look, or the holders would read them again if the relay were killed. */
	if (relay->lent) {
		consume(relay, relay->lent - min_size(unread_by_borrower(relay), relay->lent));
		if (!relay->lent)
			loan_end_turn(relay->stream);
	}
	if (relay->lent || relay->in.done || now < relay->quiet_until)
		return;
	if (socket_lock(relay->real, F_SETLK, F_WRLCK, SOCKET_LOCK_TURN)) {
		/* An earlier relay may be sitting on the turn. */
		relay->reads_seen =
			(atomic_fetch_add(recall_word(relay), LOAN_WANTED) + LOAN_WANTED) /
			LOAN_WANTED;
		relay->quiet_until = now + LAST_LOOK;
		return;
	}
	/* Even a peek would use up the socket's error, which the other holders are owed too. */
	got = sys_poll_one(relay->real, 0) & POLLERR && stream_unread(relay->stream) <= 0
		      ? -ECONNRESET
		      : relay_read_stream(relay, BUFFER_SIZE, MSG_PEEK);
	if (got > 0)
		got = send_now(relay->near, relay->in.bytes, (size_t)got);
	if (got > 0) {
		relay->lent = (size_t)got;
		relay->shown += (size_t)got;
		relay->look_interval = FIRST_LOOK;
		return;
	}
	loan_end_turn(relay->stream);
	if (got != -EAGAIN)
		relay_end_input(relay, got < 0);
}

/*
 * The relay's own copy of the stand-in hides the borrower's close, so it has to be looked for.
 * Where that cannot be done, closing the copy tells: but only once no Shunt process needs bytes
 * read back.
 */
static enum mode choose_mode(struct relay *relay)
{
	const enum others lenders = holders_find_others(&relay->lenders, relay->real);
	const bool is_needed_back = lenders && holders_include_shunt(relay->real);
	enum others borrowers;

	if (!lenders)
		return FORWARDING;
	if (relay->mode == WAITING)
		return is_needed_back || relay->borrower_is_gone ? WAITING : FORWARDING;
	relay->is_sharing &= socket_lock(relay->real, F_GETLK, F_WRLCK, SOCKET_LOCK_HAND_OFF) != 0;
	if (relay->is_sharing)
		return LENDING;
	borrowers = holders_find_others(&relay->borrowers, relay->stand_in);
	relay->borrower_is_gone = !borrowers;
	return !borrowers || (borrowers == OTHERS_POSSIBLE && !is_needed_back) ? WAITING : LENDING;
}

void relay_begin_sharing(struct relay *relay)
{
	const struct name name = share_name(relay->stand_in_inode);

	relay->nonblocking = sys_fcntl(relay->stand_in, F_GETFL, 0) & O_NONBLOCK;
	relay->share_listener = unix_listen(&name, 4);
	socket_lock(relay->real, F_SETLK, F_RDLCK, SOCKET_LOCK_STAND_INS + relay->stand_in_inode);
}

static void end_sharing(struct relay *relay)
{
	socket_lock(relay->real, F_SETLK, F_UNLCK, SOCKET_LOCK_STAND_INS + relay->stand_in_inode);
	sys_close(relay->share_listener);
	relay->share_listener = -1;
}

/* A holder's shutdown ends the borrowers' writes too. */
static void follow_shutdown(const struct relay *relay)
{
	if (relay->mode == LENDING && relay_is_asked_for_fin(relay))
		sys_call(SYS_shutdown, relay->stand_in, SHUT_WR);
}

void relay_review_mode(struct relay *relay, uint64_t now)
{
	enum mode mode;

	if (relay->mode == FORWARDING || now < relay->next_check)
		return;
	mode = choose_mode(relay);
	if (relay->mode == LENDING && mode != LENDING) {
		relay_recall(relay);
		follow_shutdown(relay);
		sys_close(relay->stand_in);
		end_sharing(relay);
	}
	if (mode == FORWARDING) {
		sys_getsockopt(relay->real, SOL_SOCKET, SO_LINGER, &relay->linger,
			       sizeof(relay->linger));
		if (relay->stream->linger_replaced)
			relay->linger = relay->stream->linger;
		relay->stream->linger_replaced = false;
		set_linger(relay->real, LINGER_RESET);
		keep_urgent_inline(relay->real);
	}
	relay->mode = mode;
	relay->next_check = clock_now() + CHECK_INTERVAL;
}

/* The lock is the proof, since closing a descriptor that it sent would drop the relay's locks. */
static bool is_handing_off(const struct relay *relay, int connection)
{
	struct ucred caller = { 0 };

	return !sys_getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &caller, sizeof(caller)) &&
	       caller.pid &&
	       caller.pid == socket_lock(relay->real, F_GETLK, F_WRLCK, SOCKET_LOCK_HAND_OFF);
}

static void send_stand_in(struct relay *relay, int connection)
{
	const struct unix_message message = { &(char){ 0 }, 1, &relay->stand_in, 1, false };
	const int nonblocking = sys_fcntl(relay->real, F_GETFL, 0) & O_NONBLOCK;

	/* Otherwise what the earlier borrowers have set stands. */
	if (nonblocking != relay->nonblocking)
		sys_fcntl(relay->stand_in, F_SETFL, nonblocking);
	relay->nonblocking = nonblocking;
	relay->is_sharing = unix_send(connection, &message) == 1;
	/* No earlier search can have seen the new borrower. */
	relay->borrowers.query = (struct procfs_query){ 0 };
}

void relay_share(struct relay *relay)
{
	const int connection =
		(int)sys_call(SYS_accept4, relay->share_listener, NULL, NULL, SOCK_CLOEXEC);

	if (connection < 0)
		return;
	if (is_handing_off(relay, connection)) {
		/* If the earlier borrowers are gone, the next may get the real socket. */
		relay->is_sharing = false;
		relay_review_mode(relay, FOREVER);
		if (relay->mode == LENDING)
			send_stand_in(relay, connection);
	}
	sys_close(connection);
}

/* In two stages, so that a request that comes meanwhile is not taken for served. */
static void serve_flush(struct relay *relay)
{
	const unsigned int wanted = SOCKET_LOCK_FLUSH_WANTED + relay->slot,
			   flushing = SOCKET_LOCK_FLUSHING + relay->slot;
	bool is_empty;

	if (socket_lock(relay->real, F_GETLK, F_WRLCK, wanted) > 0) {
		socket_lock(relay->real, F_OFD_SETLK, F_RDLCK, flushing);
		socket_lock(relay->real, F_OFD_SETLK, F_UNLCK, wanted);
		relay->flushing = true;
		if (relay->mode != LENDING ||
		    position_written(relay->stand_in, ROLE_CLIENT, &relay->flush_to))
			relay->flush_to = UINT64_MAX;
	}
	is_empty = relay_forward_output(relay);
	if (relay->flushing && !relay->out.done && relay_is_asked_for_fin(relay)) {
		follow_shutdown(relay);
		return;
	}
	if (relay->flushing && (relay->out.total >= relay->flush_to ||
				(is_empty && (relay->out.done || relay->flush_to == UINT64_MAX)))) {
		/* Before the release for a holder that writes, and after it for another relay. */
		relay_send_deferred_fin(relay);
		socket_lock(relay->real, F_OFD_SETLK, F_UNLCK, flushing);
		relay_send_deferred_fin(relay);
		relay->flushing = false;
	}
}

void relay_serve_holders(struct relay *relay, uint64_t now)
{
	const uint32_t word = atomic_load(recall_word(relay));

	if (word / LOAN_WANTED != relay->reads_seen) {
		relay->reads_seen = word / LOAN_WANTED;
		relay->quiet_until = now + QUIET_TIME;
		relay_recall(relay);
	}
	serve_flush(relay);
}

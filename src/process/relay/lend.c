/* Shows the borrower a copy of the stream for as long as other processes may read it too. */
#include <linux/sockios.h>
#include <linux/tcp.h>

#include "process/relay/internal.h"
#include "tcp/loan.h"
#include "tcp/position.h"

/* After a holder reads, the borrower is shown nothing for this long. */
#define QUIET_TIME (200 * MILLISECOND)
#define CHECK_INTERVAL (20 * MILLISECOND)
#define LEAST_WINDOW ((size_t)32 * 1024)
#define DELIVERY_LOOKS 1000

/* Takes out of the stream what the borrower has read. */
static void consume(struct relay *relay, size_t size)
{
	relay->lent -= size;
	for (long got = 1; size && got > 0; size -= (size_t)got)
		got = relay_read_stream(relay, relay->in.bytes, min_size(size, BUFFER_SIZE), 0);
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

/*
 * Taking the copy back is what makes the count exact: each byte goes to one reader or the other. It
 * goes in one call, or the borrower could get bytes from the middle.
 */
void relay_recall(struct relay *relay)
{
	size_t taken_back = 0;

	if (!relay->lent)
		return;
	for (int look = 0;
	     look < DELIVERY_LOOKS && position_arrived(relay->stand_in) < relay->shown; look++)
		sys_sleep(FIRST_LOOK);
	while (unread_by_borrower(relay)) {
		const long got = sys_call(SYS_recvfrom, relay->stand_in, NULL, relay->lent,
					  MSG_DONTWAIT | MSG_TRUNC, NULL, NULL);

		if (got > 0)
			taken_back += (size_t)got;
		else if (tcp_state(relay->stand_in) != STATE_CLOSE)
			sys_sleep(FIRST_LOOK);
		else
			break;
	}
	settle(relay, relay->lent - min_size(taken_back, relay->lent));
}

/* What the stand-in can take at once. Bytes that waited at this end could not be taken back. */
static size_t room_in_stand_in(const struct relay *relay)
{
	struct tcp_info info = { 0 };
	size_t queued, room;

	/* The window comes with an acknowledgement. */
	sys_setsockopt(relay->stand_in, IPPROTO_TCP, TCP_QUICKACK, &(int){ 1 }, sizeof(int));
	queued = (size_t)sys_ioctl_count(relay->near, SIOCOUTQ);
	sys_getsockopt(relay->near, IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	room = info.tcpi_snd_wnd > queued ? info.tcpi_snd_wnd - queued : 0;
	/* Before Linux 5.4 the window is not told. */
	return room || relay->lent >= LEAST_WINDOW ? room : LEAST_WINDOW - relay->lent;
}

/* Sends what follows the bytes that are lent. Returns as relay_read_stream() does. */
static long show(struct relay *relay, size_t unread)
{
	const size_t size =
		min_size(unread, (size_t)sys_socket_option(relay->stand_in, SOL_SOCKET, SO_RCVBUF));
	char *bytes = size > BUFFER_SIZE ? sys_map(size, -1) : NULL;
	char *copy = bytes ? bytes : relay->in.bytes;
	const long got = relay_read_stream(relay, copy, bytes ? size : BUFFER_SIZE, MSG_PEEK);

	while (got > (long)relay->lent) {
		const size_t part = min_size((size_t)got - relay->lent, room_in_stand_in(relay));
		const long sent = part ? send_now(relay->near, copy + relay->lent, part) : 0;

		if (sent <= 0)
			break;
		relay->lent += (size_t)sent;
		relay->shown += (size_t)sent;
		relay->look_interval = FIRST_LOOK;
	}
	if (bytes)
		sys_unmap(bytes, size);
	return got;
}

/* A borrower may wait for more before it reads any. Each peek copies all that is lent again. */
static void show_more(struct relay *relay, bool thorough)
{
	const int unread = stream_unread(relay->stream);
	size_t room;

	if (unread <= (long)relay->lent)
		return;
	room = room_in_stand_in(relay);
	if (room && (thorough || relay->lent < BUFFER_SIZE ||
		     min_size(room, (size_t)unread - relay->lent) >= relay->lent / 2))
		show(relay, (size_t)unread);
}

/* A borrower's shutdown for reading holds for the real socket's holders too. */
static void pass_shutdown(struct relay *relay)
{
	const uint32_t events = relay->in.done ? 0 : sys_poll_one(relay->stand_in, POLLRDHUP);

	if (!(events & POLLRDHUP))
		return;
	sys_call(SYS_shutdown, relay->real, SHUT_RD);
	/* More input would now be answered with a reset. */
	if (events & POLLHUP) {
		relay_recall(relay);
		relay->in.done = true;
	}
}

void relay_lend(struct relay *relay, uint64_t now, bool thorough)
{
	long got;
	int unread;

	pass_shutdown(relay);
	/* At each look, or the holders would read them again if the relay were killed. */
	if (relay->lent) {
		consume(relay, relay->lent - min_size(unread_by_borrower(relay), relay->lent));
		if (relay->lent)
			show_more(relay, thorough);
		else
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
	unread = stream_unread(relay->stream);
	/* Even a peek would use up the socket's error, which the other holders are owed too. */
	got = unread <= 0 && stream_poll_kernel(relay->stream, 0) & POLLERR
		      ? -ECONNRESET
		      : show(relay, unread > 0 ? (size_t)unread : 0);
	if (relay->lent)
		return;
	loan_end_turn(relay->stream);
	if (got > 0 ? sys_poll_one(relay->near, 0) : got != -EAGAIN)
		relay_end_input(relay, got != 0);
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

static void end_lending(struct relay *relay, enum mode next)
{
	const int state = tcp_state(relay->stand_in);

	relay->was_shut_down = state != STATE_ESTABLISHED && state != STATE_CLOSE_WAIT;
	pass_shutdown(relay);
	/* The borrower keeps its copy, unless closing with that unread could cost its output. */
	if (next == FORWARDING && relay->lent && !sys_ioctl_count(relay->stand_in, SIOCOUTQNSD))
		settle(relay, relay->lent);
	relay_recall(relay);
	follow_shutdown(relay);
	sys_close(relay->stand_in);
	relay->stand_in = -1;
	end_sharing(relay);
}

void relay_review_mode(struct relay *relay, uint64_t now)
{
	enum mode mode;

	if (relay->mode == FORWARDING || now < relay->next_check)
		return;
	mode = choose_mode(relay);
	if (relay->mode == LENDING && mode != LENDING)
		end_lending(relay, mode);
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
	const struct unix_message message = { &(char){ 0 }, 1, &relay->stand_in, 1, false, NULL };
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
		if (relay->mode == LENDING) {
			/* The caller has settled, but not in order to read. */
			relay_serve_holders(relay, clock_now());
			relay->quiet_until = 0;
			send_stand_in(relay, connection);
		}
	}
	sys_close(connection);
}

/* In two stages, so that a request that comes meanwhile is not taken for served. */
static void serve_flush(struct relay *relay, uint64_t now)
{
	const unsigned int wanted = SOCKET_LOCK_FLUSH_WANTED + relay->slot,
			   flushing = SOCKET_LOCK_FLUSHING + relay->slot;
	bool is_empty;

	if (socket_lock(relay->real, F_GETLK, F_WRLCK, wanted) > 0) {
		socket_lock(relay->real, F_OFD_SETLK, F_RDLCK, flushing);
		/* See loan_refresh(). */
		if (relay->mode == LENDING)
			relay_lend(relay, now, true);
		else if (relay->mode == FORWARDING)
			relay_forward_input(relay);
		socket_lock(relay->real, F_OFD_SETLK, F_UNLCK, wanted);
		relay->flushing = true;
		if (relay->mode != LENDING ||
		    position_written(relay->stand_in, ROLE_CLIENT, &relay->flush_to) < 0)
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

bool relay_is_asked(const struct relay *relay)
{
	return atomic_load(recall_word(relay)) / LOAN_WANTED != relay->reads_seen ||
	       socket_lock(relay->real, F_GETLK, F_WRLCK, SOCKET_LOCK_FLUSH_WANTED + relay->slot);
}

void relay_serve_holders(struct relay *relay, uint64_t now)
{
	const uint32_t word = atomic_load(recall_word(relay));

	if (word / LOAN_WANTED != relay->reads_seen) {
		relay->reads_seen = word / LOAN_WANTED;
		relay->quiet_until = now + QUIET_TIME;
		relay_recall(relay);
	}
	serve_flush(relay, now);
}

#include "stream/loan.h"

#include <errno.h>

#include "base/sys.h"
#include "stream/internal.h"

#define FLUSH_POLL_INTERVAL (50 * MICROSECOND)
#define SLOW_POLL_INTERVAL (5 * MILLISECOND)

static _Atomic uint32_t *word_of(const struct stream *stream)
{
	return &stream->link->rx.control->recall;
}

static int relay_pid(const struct stream *stream)
{
	if (!(load_relaxed(word_of(stream)) & LOAN_LENT))
		return 0;
	return socket_lock(stream_fd(stream), F_GETLK, F_WRLCK, SOCKET_LOCK_RELAY);
}

/* If the signal is not allowed, the relay still looks by itself every few milliseconds. */
static void poke_relay(int pid)
{
	if (pid > 1)
		sys_call(SYS_kill, pid, LOAN_SIGNAL);
}

bool loan_is_running(const struct stream *stream)
{
	return relay_pid(stream) > 0;
}

void loan_take_turn(const struct stream *stream)
{
	atomic_fetch_add(word_of(stream), LOAN_WANTED);
	if (!socket_lock(stream_fd(stream), F_SETLK, F_WRLCK, SOCKET_LOCK_TURN))
		return;
	poke_relay(relay_pid(stream));
	/* The kernel takes two threads that wait for different sockets for a deadlock. */
	for (int error = -EDEADLK; error == -EDEADLK || error == -ENOLCK;) {
		error = socket_lock(stream_fd(stream), F_SETLKW, F_WRLCK, SOCKET_LOCK_TURN);
		if (error)
			sys_sleep(FLUSH_POLL_INTERVAL);
	}
}

void loan_end_turn(const struct stream *stream)
{
	socket_lock(stream_fd(stream), F_SETLK, F_UNLCK, SOCKET_LOCK_TURN);
}

void loan_settle(const struct stream *stream)
{
	if (!stream->link || !stream->holders.shared || !loan_is_running(stream))
		return;
	loan_take_turn(stream);
	loan_end_turn(stream);
}

/* The request is a lock on the socket, where the peer cannot reach it. */
int loan_flush(const struct stream *stream)
{
	const int fd = stream_fd(stream), pid = relay_pid(stream);
	uint64_t pause = FLUSH_POLL_INTERVAL;

	if (pid <= 0 || socket_lock(fd, F_OFD_SETLK, F_RDLCK, SOCKET_LOCK_FLUSH_WANTED))
		return 0;
	poke_relay(pid);
	for (;; pause = min_u64(pause + pause / 4, SLOW_POLL_INTERVAL)) {
		sys_sleep(pause);
		if ((socket_lock(fd, F_GETLK, F_WRLCK, SOCKET_LOCK_FLUSH_WANTED) <= 0 &&
		     socket_lock(fd, F_GETLK, F_WRLCK, SOCKET_LOCK_FLUSHING) <= 0) ||
		    !loan_is_running(stream))
			return 0;
		if (!sys_poll_one(fd, POLLOUT))
			return -EAGAIN;
	}
}

void loan_drain(struct stream *stream)
{
	for (;; sys_sleep(SLOW_POLL_INTERVAL)) {
		int error;

		lock_take(&stream->side[TX].lock);
		error = stream->link && stream->holders.shared ? loan_flush(stream) : 0;
		lock_drop(&stream->side[TX].lock);
		if (!error)
			return;
	}
}

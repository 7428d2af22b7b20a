#include "tcp/loan.h"

#include <errno.h>

#include "base/sys.h"
#include "tcp/internal.h"

#define FLUSH_POLL_INTERVAL (50 * MICROSECOND)
#define SLOW_POLL_INTERVAL (5 * MILLISECOND)
/* With pauses that grow by a quarter, about 50 ms. */
#define FLUSH_POLLS 26
/* And half a second. */
#define REFRESH_POLLS 36

static _Atomic uint32_t *word_of(const struct stream *stream)
{
	return &stream->link->rx.control->recall;
}

static bool is_locked(int fd, unsigned int byte)
{
	return socket_lock(fd, F_GETLK, F_WRLCK, byte) > 0;
}

/* Whether another process is a relay in that slot or a later one. */
static bool has_relay_from(int fd, unsigned int slot)
{
	struct flock lock = { .l_type = F_WRLCK,
			      .l_start = SOCKET_LOCK_RELAY + slot,
			      .l_len = RELAY_SLOTS - slot };

	return slot < RELAY_SLOTS && !sys_call(SYS_fcntl, fd, F_GETLK, &lock) &&
	       lock.l_type != F_UNLCK;
}

/* Returns their slots. If the signal is not allowed, each still looks every few milliseconds. */
static uint32_t poke_relays(int fd, bool for_flush)
{
	uint32_t slots = 0;

	for (unsigned int slot = 0; has_relay_from(fd, slot); slot++) {
		const int pid = socket_lock(fd, F_GETLK, F_WRLCK, SOCKET_LOCK_RELAY + slot);

		if (pid <= 0)
			continue;
		slots |= 1U << slot;
		/* The request is a lock on the socket, where the peer cannot reach it. */
		if (for_flush)
			socket_lock(fd, F_OFD_SETLK, F_RDLCK, SOCKET_LOCK_FLUSH_WANTED + slot);
		if (pid > 1)
			sys_call(SYS_kill, pid, LOAN_SIGNAL);
	}
	return slots;
}

bool loan_is_running(const struct stream *stream)
{
	return load_relaxed(word_of(stream)) & LOAN_LENT && has_relay_from(stream_fd(stream), 0);
}

bool loan_is_shared(const struct stream *stream)
{
	return stream->link && stream->eligibility.holders.shared && loan_is_running(stream);
}

void loan_await_lock(int fd, short type, enum socket_lock byte)
{
	/* The kernel takes two threads that wait for different sockets for a deadlock. */
	for (int error = -EDEADLK; error == -EDEADLK || error == -ENOLCK;) {
		error = socket_lock(fd, F_SETLKW, type, byte);
		if (error)
			sys_sleep(FLUSH_POLL_INTERVAL);
	}
}

void loan_take_turn(const struct stream *stream, short type)
{
	atomic_fetch_add(word_of(stream), LOAN_WANTED);
	if (!socket_lock(stream_fd(stream), F_SETLK, type, SOCKET_LOCK_TURN))
		return;
	poke_relays(stream_fd(stream), false);
	loan_await_lock(stream_fd(stream), type, SOCKET_LOCK_TURN);
}

void loan_end_turn(const struct stream *stream)
{
	socket_lock(stream_fd(stream), F_SETLK, F_UNLCK, SOCKET_LOCK_TURN);
}

void loan_settle(const struct stream *stream)
{
	if (!loan_is_shared(stream))
		return;
	loan_take_turn(stream, F_RDLCK);
	loan_end_turn(stream);
}

uint32_t loan_request_flush(int fd)
{
	return poke_relays(fd, true);
}

uint32_t loan_check_flush(int fd, uint32_t slots)
{
	for (unsigned int slot = 0; slot < RELAY_SLOTS; slot++)
		if (slots & 1U << slot && (!is_locked(fd, SOCKET_LOCK_RELAY + slot) ||
					   (!is_locked(fd, SOCKET_LOCK_FLUSH_WANTED + slot) &&
					    !is_locked(fd, SOCKET_LOCK_FLUSHING + slot))))
			slots &= ~(1U << slot);
	return slots;
}

/* A relay does that when it takes up a request to flush, and the flush need not be waited for. */
void loan_refresh(int fd)
{
	const uint32_t slots = loan_request_flush(fd);
	uint64_t pause = FLUSH_POLL_INTERVAL;

	for (unsigned int slot = 0, polls = 0; slot < RELAY_SLOTS && polls < REFRESH_POLLS;) {
		if (slots & 1U << slot && is_locked(fd, SOCKET_LOCK_FLUSH_WANTED + slot) &&
		    is_locked(fd, SOCKET_LOCK_RELAY + slot)) {
			sys_sleep(pause);
			pause += pause / 4;
			polls++;
		} else {
			slot++;
		}
	}
}

int loan_flush(const struct stream *stream)
{
	const int fd = stream_fd(stream);
	uint32_t slots = loan_is_running(stream) ? loan_request_flush(fd) : 0;
	uint64_t pause = FLUSH_POLL_INTERVAL;

	for (int poll = 0; slots && poll < FLUSH_POLLS; poll++, pause += pause / 4) {
		sys_sleep(pause);
		slots = loan_check_flush(fd, slots);
		if (!(sys_poll_one(fd, POLLOUT) & ~(uint32_t)POLLERR))
			break;
	}
	return slots ? -EAGAIN : 0;
}

bool loan_defer_fin(const struct stream *stream)
{
	socket_lock(stream_fd(stream), F_OFD_SETLK, F_RDLCK, SOCKET_LOCK_FIN_WANTED);
	return loan_flush(stream);
}

void loan_drain(struct stream *stream)
{
	struct lock *lock = &stream->side[TX].lock;
	uint32_t slots = 0;

	lock_take(lock);
	if (stream->link && stream->eligibility.holders.shared && loan_flush(stream))
		slots = loan_request_flush(stream_fd(stream));
	while ((slots = loan_check_flush(stream_fd(stream), slots))) {
		lock_drop(lock);
		sys_sleep(SLOW_POLL_INTERVAL);
		lock_take(lock);
	}
	lock_drop(lock);
}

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

/* The slot of some relay in another process, or the range's end. */
static uint32_t find_relay(int fd, struct relay_slots slots)
{
	struct flock lock = { .l_type = F_WRLCK,
			      .l_start = SOCKET_LOCK_RELAY + (off_t)slots.first,
			      .l_len = slots.end - slots.first };

	if (!lock.l_len || sys_call(SYS_fcntl, fd, F_GETLK, &lock) || lock.l_type == F_UNLCK)
		return slots.end;
	return (uint32_t)min_u64(max_u64((uint64_t)lock.l_start - SOCKET_LOCK_RELAY, slots.first),
				 slots.end);
}

/* Moves the range's start to its first relay, if it has one. */
static bool skip_to_relay(int fd, struct relay_slots *slots)
{
	struct relay_slots below = *slots;

	for (uint32_t slot; (slot = find_relay(fd, below)) < below.end;)
		below.end = slot;
	slots->first = below.end;
	return slots->first < slots->end;
}

/* If the signal is not allowed, each still looks every few milliseconds. */
static struct relay_slots poke_relays(int fd, bool for_flush)
{
	struct relay_slots poked = { 0 };

	for (struct relay_slots rest = ALL_RELAYS; skip_to_relay(fd, &rest); rest.first++) {
		const int pid = socket_lock(fd, F_GETLK, F_WRLCK, SOCKET_LOCK_RELAY + rest.first);

		if (pid <= 0)
			continue;
		poked.end = rest.first + 1;
		/* The request is a lock on the socket, where the peer cannot reach it. */
		if (for_flush)
			socket_lock(fd, F_OFD_SETLK, F_RDLCK,
				    SOCKET_LOCK_FLUSH_WANTED + rest.first);
		if (pid > 1)
			sys_call(SYS_kill, pid, LOAN_SIGNAL);
	}
	return poked;
}

bool loan_is_running(const struct stream *stream)
{
	return load_relaxed(word_of(stream)) & LOAN_LENT &&
	       find_relay(stream_fd(stream), ALL_RELAYS) < RELAY_SLOTS;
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

struct relay_slots loan_request_flush(int fd)
{
	return poke_relays(fd, true);
}

bool loan_is_flushing(int fd, struct relay_slots *slots)
{
	for (; skip_to_relay(fd, slots); slots->first++)
		if (is_locked(fd, SOCKET_LOCK_FLUSH_WANTED + slots->first) ||
		    is_locked(fd, SOCKET_LOCK_FLUSHING + slots->first))
			return true;
	return false;
}

/* A relay does that when it takes up a request to flush, and the flush need not be waited for. */
void loan_refresh(int fd)
{
	struct relay_slots slots = loan_request_flush(fd);
	uint64_t pause = FLUSH_POLL_INTERVAL;

	for (int polls = 0; polls < REFRESH_POLLS && skip_to_relay(fd, &slots);) {
		if (is_locked(fd, SOCKET_LOCK_FLUSH_WANTED + slots.first)) {
			sys_sleep(pause);
			pause += pause / 4;
			polls++;
		} else {
			slots.first++;
		}
	}
}

int loan_flush(const struct stream *stream)
{
	const int fd = stream_fd(stream);
	struct relay_slots slots =
		loan_is_running(stream) ? loan_request_flush(fd) : (struct relay_slots){ 0 };
	uint64_t pause = FLUSH_POLL_INTERVAL;
	bool is_flushing = slots.end;

	for (int poll = 0; is_flushing && poll < FLUSH_POLLS; poll++, pause += pause / 4) {
		sys_sleep(pause);
		is_flushing = loan_is_flushing(fd, &slots);
		if (!(sys_poll_one(fd, POLLOUT) & ~(uint32_t)POLLERR))
			break;
	}
	return is_flushing ? -EAGAIN : 0;
}

bool loan_defer_fin(const struct stream *stream)
{
	socket_lock(stream_fd(stream), F_OFD_SETLK, F_RDLCK, SOCKET_LOCK_FIN_WANTED);
	return loan_flush(stream);
}

void loan_drain(struct stream *stream)
{
	struct lock *lock = &stream->side[TX].lock;
	struct relay_slots slots = { 0 };

	lock_take(lock);
	if (stream->link && stream->eligibility.holders.shared && loan_flush(stream))
		slots = loan_request_flush(stream_fd(stream));
	while (loan_is_flushing(stream_fd(stream), &slots)) {
		lock_drop(lock);
		sys_sleep(SLOW_POLL_INTERVAL);
		lock_take(lock);
	}
	lock_drop(lock);
}

/* What decides whether and how long a call on a socket waits. */
#pragma once

#include <sys/socket.h>

#include "reactor/pollable.h"
#include "socket/holders.h"
#include "wait/spin.h"

struct blocking {
	bool nonblocking;
	bool is_unknown;     /* so only a real call waits rightly */
	uint64_t timeout[2]; /* by direction */
};

/* A read that has begun to wait goes on by the settings that it found, as in the kernel. */
struct polled_rest {
	bool has_waited;
	uint64_t time_left;
};

static inline struct blocking blocking_resume(struct blocking now, struct polled_rest rest)
{
	return unlikely(rest.has_waited) ? (struct blocking){ .timeout[RX] = rest.time_left } : now;
}

/* Spares the calls that read them. The socket's receive lock guards the copy. */
struct blocking_cache {
	struct blocking copy;
	_Atomic bool known;
	_Atomic uint8_t had_negative; /* 0 until asked, and then 1 more than the answer */
};

/* After the application has set SO_RCVTIMEO, SO_SNDTIMEO or SO_RCVLOWAT to that value. */
void blocking_note_option(int fd, int name, const void *value);
/* Whether a listener has ever had a negative timeout, which its connections may have inherited. */
bool blocking_had_negative(struct blocking_cache *cache, int fd);
/* For such a connection. */
void blocking_note_unknown(int fd);

/* Takes the receive lock. */
struct blocking blocking_find(struct blocking_cache *cache, struct lock *receive_lock,
			      const struct pollable *pollable, const struct holders *holders);

static inline void blocking_forget(struct blocking_cache *cache)
{
	cache->known = false;
	cache->had_negative = 0;
}

/* False if the call is known not to wait. Needs the receive lock. */
static inline bool blocking_may_wait(const struct blocking_cache *cache, int flags)
{
	return !(flags & MSG_DONTWAIT) && !(load_relaxed(&cache->known) && cache->copy.nonblocking);
}

/*
 * Setting up a wait takes longer than a peer on the next core needs to answer, so a receive that
 * would block first spins for a moment. A signal that comes meanwhile counts as having come before
 * the call. Needs the receive lock.
 */
static inline bool blocking_may_linger(const struct blocking_cache *cache, int flags)
{
	return !(flags & MSG_DONTWAIT) && load_relaxed(&cache->known) && !cache->copy.nonblocking &&
	       spin_is_paying();
}

/*
 * A word that shows a process's peers, without a system call, that it may have died. It is the
 * futex of a robust mutex that one of its threads keeps locked. The kernel marks it when that
 * thread ends or execs, which is before the process's sockets close and their ports come free.
 */
#pragma once

#include <linux/futex.h>

#include "base/compiler.h"

/*
 * With reactor_lock: locks the word unless a living thread has. Returns the descriptor that peers
 * may map, which stays Shunt's, or a negative errno: -EOPNOTSUPP if this system has no such word.
 */
int liveness_hold(void);
/* With reactor_lock: locks the word if the thread that had it has ended. */
void liveness_take_over(void);

/* Maps a peer's word from its descriptor; with a negative one, gives a word that is never marked.
 */
const _Atomic uint32_t *liveness_map(int fd);
void liveness_unmap(const _Atomic uint32_t *word);

static inline bool liveness_is_lost(const _Atomic uint32_t *word)
{
	return load_acquire(word) & FUTEX_OWNER_DIED;
}

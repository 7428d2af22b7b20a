/*
 * Shunt's own descriptors. They sit at high numbers, above the soft limit where the hard one
 * allows; the application cannot close them, and dup2 onto one moves it out of the way. A forked
 * child closes them all.
 *
 * Each lives in an int that is updated when it moves, so read the int at every use.
 */
#pragma once

#include "base/lock.h"

/*
 * Takes over the open descriptor in *slot and renumbers it. The slot may be a field of a library's
 * object, such as a verbs channel. On failure the descriptor is left as it was.
 */
int ownfd_adopt(int *slot);

/*
 * Stores the result of a call that made a descriptor in *slot and adopts it. On failure nothing
 * stays open, *slot is -1 and the result is a negative errno.
 */
int ownfd_open(int *slot, long result);

/* The same for a new epoll set. */
int ownfd_open_epoll(int *slot);
/* Each is counted up around the making of a set, which for a moment looks like one made unseen. */
extern _Atomic uint32_t sets_begun, sets_made;

/* As ownfd_open(), for a copy of the program's socket, which Shunt needs even while it gives way.
 */
int ownfd_keep(int *slot, int fd);

/* Closes the descriptor and sets *slot to -1. Harmless on -1. */
void ownfd_close(int *slot);

/* Stops protecting the descriptor, before a library closes it. */
void ownfd_release(const int *slot);

/* For another table: copies a descriptor to a free number, even one above the soft limit. */
int ownfd_duplicate_at(int fd, int number);

/* Reads a slot without ownfd_lock or reactor_lock, either of which keeps it from moving. */
static inline int ownfd_number(const int *slot)
{
	return __atomic_load_n(slot, __ATOMIC_RELAXED);
}

bool ownfd_is(int fd);

/* The lowest own descriptor from `from` on, or -1. */
int ownfd_next(int from);

/* Renumbers an own descriptor, leaving the old number open. Returns its slot, or NULL. */
int *ownfd_move(int fd);

/* In a forked child: closes them all and sets every slot to -1. */
void ownfd_close_all(void);

/* Held across fork, while a range of descriptors is closed, and while their limit is used. */
extern struct lock ownfd_lock;

/* A program that is given this number or a higher one may soon need those that Shunt has. */
extern _Atomic int ownfd_crowded_from;
/* With ownfd_lock, after the limit or the number of descriptors may have changed. */
void ownfd_review_limit(void);
/* Whether that holds for this number. If so, Shunt is short until the program has closed some. */
bool ownfd_give_way(int fd);
/* Then nothing should be opened, even for a moment: another thread may need that number. */
bool ownfd_is_short(void);

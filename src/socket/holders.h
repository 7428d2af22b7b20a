/*
 * Whether another process holds a socket too, in which case it must stay on the kernel.
 *
 * The evidence lies on the socket itself, where every holder sees it. A Shunt process that may
 * share a socket takes a POSIX read lock on it, which the kernel drops at close or death. A holder
 * without one is announced beforehand by a claim: an open file description lock, which belongs to
 * no process and stays until it is released or /proc proves that it stands for nobody.
 */
#pragma once

#include "base/procfs.h"
#include "socket/blocker.h"

/* Each relay of a socket takes the slot above the highest that is in use, so they lie in order. */
#define RELAY_SLOTS (1 << 27)

/* The bytes of the socket that are locked. Claims lie far above them. */
enum socket_lock {
	/* One for each relay's slot, as are SOCKET_LOCK_RELAY's. */
	SOCKET_LOCK_FLUSH_WANTED = 0x40000000,
	SOCKET_LOCK_FLUSHING = SOCKET_LOCK_FLUSH_WANTED + RELAY_SLOTS,
	SOCKET_LOCK_FIN_WANTED = SOCKET_LOCK_FLUSHING + RELAY_SLOTS,
	SOCKET_LOCK_KEPT, /* see tcp/keeper.h */
	SOCKET_LOCK_RESET_TURN,
	SOCKET_LOCK_RESET_GIVEN,
	SOCKET_LOCK_OPTION = 0x5348554d, /* a holder has set one that needs the kernel */
	SOCKET_LOCK_HOLDER,
	SOCKET_LOCK_TURN,
	SOCKET_LOCK_HAND_OFF,
	SOCKET_LOCK_RELAY
};

/* A relay that lends locks the byte that lies its stand-in's inode number above this. */
#define SOCKET_LOCK_STAND_INS (UINT64_C(1) << 32)

struct holders {
	bool locked;
	_Atomic bool shared; /* as far as is known */
	bool foreign;	     /* with a program that may not run Shunt, or its relay */
	bool lost;	     /* a lock or claim was refused, so they prove nothing */
	bool set_option;     /* one of the others has left SOCKET_LOCK_OPTION */
	struct procfs_query query;
	uint64_t next_check, check_interval;
};

/* A range of bytes, whose place says what kind of holder it announces. */
struct claim {
	uint64_t start, length;
};

/* A Shunt process that will soon have its lock: a child about to be forked, or this one again. */
struct claim claim_for_child(void);
struct claim claim_for_self(void);
/* Any programs that start from that time on (see procfs.h). */
struct claim claim_for_programs(uint64_t since);
/* Whoever receives a message that is sent through that Unix socket. */
struct claim claim_for_message(int carrier);
/* The earliest start of the holders that a claim stands for, or 0. */
uint64_t claim_since(uint64_t start);
int claim_place(int fd, struct claim claim);
void claim_release(int fd, struct claim claim);

/* A socket's own locks guard its `holders`. */
void holders_lock(struct holders *holders, int fd);
/* In a forked child, and after any descriptor of the socket was closed: both lose the lock. */
int holders_relock(const struct holders *holders, int fd);
/* Notes what a search will look for, once for all of them. */
void holders_identify(struct holders *holders, int fd);
/* Another socket has taken its place. */
void holders_replace(struct holders *holders, int fd);
/*
 * Another process holds it, or is about to: a Shunt process with a lock, or one that is claimed.
 * It started at or after `since`.
 */
void holders_add(struct holders *holders, int fd, uint64_t since);
void holders_add_claimed(struct holders *holders, int fd, struct claim claim);

/*
 * After holders_add(), on getting a socket from elsewhere. Unless a Shunt process claimed it for
 * this one, anybody may hold it. `carrier` is the Unix socket that a message came through, or -1.
 */
void holders_note_inherited(int fd);
void holders_note_received(int fd, int carrier, bool only_peeked);

/* Bracket the time between placing a claim and the call that creates its holder. */
void holders_begin_hand_off(void);
void holders_end_hand_off(void);
/* In a new process. */
void holders_forget(void);

enum others {
	OTHERS_NONE,
	OTHERS_POSSIBLE, /* there is a claim that can be neither confirmed nor ruled out */
	OTHERS_PRESENT
};

/* Releases all claims if it finds that they stand for nobody. */
enum others holders_find_others(struct holders *holders, int fd);
/* Looks whether the others have left, which is due only now and then. */
void holders_check(struct holders *holders, int fd, uint64_t now);
/* Whether they came so lately that it is still due often. */
bool holders_may_leave_soon(const struct holders *holders);

static inline bool holders_are_due(const struct holders *holders, uint64_t now)
{
	return holders->shared && now >= holders->next_check;
}

static inline enum blocker holders_blocker(const struct holders *holders)
{
	if (!holders->shared)
		return BLOCKER_NONE;
	return holders->foreign ? BLOCKER_HANDED_OFF : BLOCKER_SHARED;
}

/* Whether there is any claim, or any lock of another process. */
bool holders_have_lock(int fd);
/* Whether another Shunt process, other than a relay, holds it or is about to. */
bool holders_include_shunt(int fd);

/* True for only one of the holders, and once: the kernel too reports a reset to the first call. */
bool holders_claim_reset(int fd);

/* fcntl's lock commands on one of the bytes. F_GETLK gives a holder's pid, at least 1, or 0. */
int socket_lock(int fd, int command, short type, uint64_t byte);
/*
 * The first byte in the range that is claimed, or that another process has locked; otherwise 0. A
 * length of 0 has no end. A failure counts as a lock on the first byte.
 */
uint64_t socket_find_lock(int fd, uint64_t start, uint64_t length);
uint64_t socket_inode(int fd);

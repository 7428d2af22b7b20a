/*
 * The relay process. It is a bare copy of a process that may have had threads, so it takes none of
 * Shunt's or libc's locks, and it ends when both directions of all its sockets have.
 */
#pragma once

#include "base/sys.h"
#include "base/unix.h"
#include "process/relay/relay.h"
#include "tcp/loan.h"

#define BUFFER_SIZE ((size_t)64 * 1024)
/* Reading gives no event at the sender, so a loan is looked at, less often the longer it lies. */
#define FIRST_LOOK (100 * MICROSECOND)
#define LAST_LOOK (10 * MILLISECOND)

struct relay_launch {
	const struct relay_setup *setups;
	size_t count;
	int report; /* a pipe, which gets a byte for each: whether it is being served */
};

enum mode {
	LENDING,    /* others hold the real socket too */
	WAITING,    /* and the borrower seems to be gone */
	FORWARDING, /* nobody else will read it */
	GRANTING,   /* the borrower has been sent the real socket: see reclaim.h */
	RETURNING,  /* and has committed to it */
};

struct flow_buffer {
	char bytes[BUFFER_SIZE];
	size_t start, end;
	uint64_t total; /* passed on */
	bool done;
	bool is_urgent; /* and then it holds one byte */
};

struct relay {
	struct stream *stream;
	int real, near, stand_in;
	int listener, share_listener; /* for reclaim.h, and for holders that want the stand-in */
	int reclaimer;		      /* the borrower's connection, from GRANTING on */
	enum mode mode;
	bool is_served;
	bool borrower_is_gone;
	bool is_told_to_end;
	bool is_sharing; /* the stand-in may be on its way to a holder */
	int nonblocking; /* the real socket's flag, when the stand-in last got it */
	struct flow_buffer in, out;
	bool reset;
	bool was_shut_down; /* for writing, when the relay closed its copy of the stand-in */
	bool owes_fin;	    /* the borrower has closed or shut down, and only input tells which */

	unsigned int slot;
	struct relay_slots earlier; /* those whose bytes have to go first */
	bool awaits_turn;	    /* for them, or for a courier's */
	bool flushing;
	uint64_t flush_to;

	size_t lent;	/* bytes shown to the borrower that are still in the stream */
	uint64_t shown; /* all that was ever sent to the stand-in */
	uint32_t reads_seen;
	uint64_t quiet_until, look_interval, next_look, next_check;
	uint64_t stand_in_inode;
	struct holders lenders, borrowers; /* of the real socket, and of the stand-in */
	struct linger linger;		   /* the real socket's own, once it is forwarded */
};

static inline _Atomic uint32_t *recall_word(const struct relay *relay)
{
	return &relay->stream->link->rx.control->recall;
}

static inline struct name share_name(uint64_t stand_in_inode)
{
	struct name name = name_start("shunt/stand-in");

	name_append(&name, &stand_in_inode, sizeof(stand_in_inode));
	return name;
}

static inline long send_now(int fd, const char *bytes, size_t size)
{
	return sys_call(SYS_sendto, fd, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
}

static inline long receive_now(int fd, char *bytes, size_t size)
{
	return sys_call(SYS_recvfrom, fd, bytes, size, MSG_DONTWAIT, NULL, NULL);
}

/* With a zero linger, a relay that is killed gives that end a reset and not a short stream. */
static inline void set_linger(int fd, struct linger linger)
{
	sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
}

/* Otherwise a read would step over an urgent byte. */
static inline void keep_urgent_inline(int fd)
{
	sys_setsockopt(fd, SOL_SOCKET, SO_OOBINLINE, &(int){ 1 }, sizeof(int));
}

#define LINGER_RESET ((struct linger){ .l_onoff = 1 })
#define LINGER_OFF ((struct linger){ 0 })

/* address.c */
void relay_note_addresses(int stand_in, int real);

/* settings.c */
void relay_copy_settings(const struct relay_setup *setup, int real);

/* process.c */
/* Takes a struct relay_launch. */
void relay_run(void *context);

/* serve.c */
/* Sees to all that is due, and ends the service if it is over. */
void relay_step(struct relay *relay, bool is_called);
void relay_serve(struct relay *relays, size_t count);
void relay_close(struct relay *relay);

/* forward.c */
/* Returns a count, 0 at the end, or a negative errno. */
long relay_read_stream(struct relay *relay, void *bytes, size_t size, int flags);
void relay_end_input(struct relay *relay, bool reset);
bool relay_is_asked_for_fin(const struct relay *relay);
/* Sends the FIN of a holder's shutdown, if no relay has bytes left that come before it. */
void relay_send_deferred_fin(struct relay *relay);
/* False if it has stopped short, and no event may tell of the rest. */
bool relay_forward_input(struct relay *relay);
/* Returns whether all that the borrower has written is in the real socket. */
bool relay_forward_output(struct relay *relay);
/* Passes on what is left of the ring, to a borrower that waits for just that. True once it has. */
bool relay_forward_rest(struct relay *relay);

/* lend.c */
/* Unless it is to be `thorough`, it may put off a step that is dear for what it brings. */
void relay_lend(struct relay *relay, uint64_t now, bool thorough);
void relay_recall(struct relay *relay);
void relay_review_mode(struct relay *relay, uint64_t now);
void relay_begin_sharing(struct relay *relay);
void relay_share(struct relay *relay);
/* Whether a holder wants the turn or a flush. */
bool relay_is_asked(const struct relay *relay);
void relay_serve_holders(struct relay *relay, uint64_t now);

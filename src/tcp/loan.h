/*
 * How processes that share a socket with unread ring bytes take turns at reading it.
 *
 * One of them may be a relay (process/relay/), which lends the bytes to a program that cannot read
 * the ring. It keeps the turn while it does; a holder that wants to read or write asks it to
 * settle.
 */
#pragma once

#include <signal.h>

#include "tcp/stream.h"

/* Bits of the receive ring's `recall` word. */
#define LOAN_LENT 1U /* a relay was started; its lock says whether it still runs */
/* The rest counts holders' reads, at each of which a relay gives up its turn for a while. */
#define LOAN_WANTED 2U

/* Tells a relay to look at the word. */
#define LOAN_SIGNAL SIGUSR1

bool loan_is_running(const struct stream *stream);
/* The same, for any stream. */
bool loan_is_shared(const struct stream *stream);
void loan_await_lock(int fd, short type, enum socket_lock byte);
/* Holders that take it with F_RDLCK share it, and keep out only those that use F_WRLCK. */
void loan_take_turn(const struct stream *stream, short type);
void loan_end_turn(const struct stream *stream);
/* Brings the ring and the kernel socket up to date with what a borrower has read. */
void loan_settle(const struct stream *stream);
/*
 * The same for a holder that only looks, so the borrower keeps its copy, and is shown what has
 * arrived since. It does not wait long for a relay that is stopped.
 */
void loan_refresh(int fd);

/* The slots of the relays that are waited for. */
struct relay_slots {
	uint32_t first, end;
};

#define ALL_RELAYS ((struct relay_slots){ 0, RELAY_SLOTS })

/* Asks the relays in other processes to forward what their borrowers have written so far. */
struct relay_slots loan_request_flush(int fd);
/* Whether any is still at it. Drops the first ones that are done or gone. */
bool loan_is_flushing(int fd, struct relay_slots *slots);
/* Both, with a short wait. Returns -EAGAIN if those bytes are not all in the kernel socket yet. */
int loan_flush(const struct stream *stream);
/*
 * Shuts down the borrowers' sending side. True if bytes of theirs must go first, and the last relay
 * to have flushed will send the FIN.
 */
bool loan_defer_fin(const struct stream *stream);
/* With no lock held: waits until the borrowers' bytes are in the kernel socket. */
void loan_drain(struct stream *stream);

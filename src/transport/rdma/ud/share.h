/*
 * A home's share of the UD transport: its ports, and all that their packets are matched against. So
 * threads that have different homes take different locks. A share is never freed.
 */
#pragma once

#include "reactor/reactor.h"
#include "transport/rdma/ud/assembly.h"
#include "transport/rdma/ud/table.h"

/* A packet may overtake the end of its route, and is no forgery for that. */
#define RETIRED_TOKENS 256

struct ud_share {
	/* These come in the other order, after reactor_lock. */
	alignas(CACHE_LINE) struct lock send_lock;
	alignas(CACHE_LINE) struct lock receive_lock;
	struct poller poller;
	_Atomic bool has_port;
	/* How many rx channels are moving here, or, if it is negative, away. */
	_Atomic int32_t arrivals;

	/* The rest is under the receive lock. Only the worker changes the ports and the members. */
	struct list ports;
	/* Some socket wants the device's times, which makes each poll dearer. */
	bool reads_times;
	struct token_table peers, tx_channels, members, speakers;
	struct list speakers_by_age;
	uint32_t speaker_count;
	struct assembly assembly;
	uint64_t retired_tokens[RETIRED_TOKENS];
	size_t retired_count;
};

/* Any thread. Homes have one in common if locked memory is short. NULL when out of memory. */
struct ud_share *ud_share_of(uint32_t home);

/*
 * Bracket a move, during which the receive lock of `from` may be taken under that of `to`. False
 * while other moves could make a circle of that.
 */
bool ud_share_begin_move(struct ud_share *from, struct ud_share *to);
void ud_share_end_move(struct ud_share *from, struct ud_share *to);

/* These need the receive lock. */
void ud_retire_token(struct ud_share *share, uint64_t token);
bool ud_token_is_retired(const struct ud_share *share, uint64_t token);

/* receive.c */
/* Delivers all that has arrived at its ports. */
void ud_share_drain(struct ud_share *share);
/* The same, with the receive lock. */
void ud_share_deliver(struct ud_share *share);
/* As ud_share_drain(), unless another thread is at it. Returns whether it did. */
bool ud_share_try_drain(struct ud_share *share);

/* Both ends of an RC link in this process, driven through the transport's interface alone. */
#pragma once

#include "harness/harness.h"
#include "transport/rdma/rc/offer.h"
#include "transport/rdma/rc/rc.h"

struct side {
	int fd;
	struct wait_queue *waiters; /* a link may wake them after its case has returned */
	struct offer *offer;
	struct link *link;
	uint64_t seed, peer_seed;
};

struct pair {
	struct side dialler, listener;
};

/* Afterwards a case may change `config` directly. */
void settings_load_once(void);
void settings_use_key(void);

/* Loads the settings, and makes the TCP connection. */
void pair_connect(struct pair *pair);
enum reason side_try_offer(struct side *side);
void side_offer(struct side *side);
/* Waits for the outcome of the offer. */
enum reason side_collect(struct side *side);
/* Offers at both ends and expects a link. */
void pair_offer(struct pair *pair);
/* Connects, and then does that. */
void pair_link(struct pair *pair);

static inline struct rc *side_rc(const struct side *side)
{
	return container_of(side->link, struct rc, link);
}

/* The tail word of each ring, after a look for news. */
uint64_t side_rx_word(const struct side *side);
uint64_t side_tx_word(const struct side *side);

void ring_open(const struct side *writer, const struct side *reader);
/* Commits the next bytes of the pattern, waiting for room. Returns as commit does. */
int side_send(const struct side *side, size_t size);
/* Its next send goes at once, as a plain write and a note. */
void side_lose_credits(const struct side *side);
/* Checks and consumes what the ring holds now, and returns how much that was. */
size_t side_drain(const struct side *side);
/* Drains until the reader has that many bytes in all. */
void side_receive_to(const struct side *side, uint64_t position);
void side_close(struct side *side);
/* Has the worker make that call, between two of its jobs, and waits for it. */
void side_call_in_worker(const struct side *side, void (*function)(struct rc *rc));

void side_check_healthy(const struct side *side);
/* Opens the rings if need be, and sends a little each way. */
void pair_check_works(const struct pair *pair);

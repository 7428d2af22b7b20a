/*
 * Whether a TCP or UDP socket may leave the kernel, and by which transport. The lock of a direction
 * guards what is kept for that direction, and both together guard the rest.
 */
#pragma once

#include "reactor/pollable.h"
#include "socket/blocker.h"
#include "socket/holders.h"
#include "transport/transport.h"

/*
 * Looks for a way in which the process could use or wait for the socket unseen. With NULL, it looks
 * only for what concerns every socket. It takes no lock, and costs some tens of system calls.
 */
typedef enum blocker (*vet_function)(struct pollable *socket);

struct eligibility {
	/* What the socket has last acted on. It holds for both directions. */
	uint32_t barred;
	uint32_t option; /* the id of the one to blame for BLOCKER_SOCKET_OPTION */
	/* The rest is by direction. These stay until their cause removes them. */
	uint32_t kept[2];
	uint32_t stdio_users[2];
	uint64_t not_before[2]; /* on the coarse clock */
	struct holders holders;
	vet_function vet;
};

/* Blocks directions (POLLIN, POLLOUT) for that long. After FOREVER, only a cause can lift it. */
void eligibility_hold(struct eligibility *eligibility, uint32_t directions, enum blocker blocker,
		      uint64_t duration);
/* With both locks, before a hold for that option. One that already holds the socket keeps the
 * blame. */
void eligibility_blame(struct eligibility *eligibility, uint32_t option);
/* Counts descriptors through which stdio may use those directions, out of the wrappers' sight. */
void eligibility_count_stdio(struct eligibility *eligibility, uint32_t directions, int change);
/* What now holds for both directions because of the process, an operator or another holder. */
uint32_t eligibility_review(struct eligibility *eligibility, struct pollable *socket, uint64_t now);

static inline uint32_t eligibility_kept(const struct eligibility *eligibility,
					enum direction direction)
{
	return eligibility->kept[direction] |
	       (eligibility->stdio_users[direction] ? BLOCKER_STDIO : 0);
}

static inline bool eligibility_allows(const struct eligibility *eligibility,
				      enum direction direction)
{
	const uint64_t not_before = eligibility->not_before[direction];

	return !eligibility->barred && !eligibility_kept(eligibility, direction) &&
	       (!not_before || clock_coarse() >= not_before);
}

static inline enum reason eligibility_vet(const struct eligibility *eligibility,
					  struct pollable *socket)
{
	return blockers_reason(eligibility->vet(socket));
}

/* Why no transport that uses a device can serve now, or REASON_NONE. */
enum reason eligibility_of_devices(void);
/* Picks the transport toward another end. Returns why there is none, or REASON_NONE. */
enum reason eligibility_choose(const struct policy *policy, const struct endpoint *remote,
			       bool is_local, const struct transport **transport);
/*
 * The reason to report for one that would send the operator to RDMA, which is no help toward
 * another network namespace. `last` was reported before, and spares asking the kernel again.
 */
enum reason eligibility_explain(enum reason reason, enum reason last, const struct policy *policy,
				const struct endpoint *remote, int interface);

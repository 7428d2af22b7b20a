/* What a sending socket knows of each destination. All of it needs the send lock. */
#pragma once

#include "udp/internal.h"
#include "udp/outgoing.h"

#define GAP_UNKNOWN UINT16_MAX

enum route_state {
	ROUTE_KERNEL,  /* it has no channel */
	ROUTE_PENDING, /* its channel is being looked up, or is set aside for a while */
	ROUTE_READY    /* its channel took the last datagram, or said that it would */
};

struct route {
	struct tx_channel *tx;
	enum route_state state;
	bool after_kernel; /* the last one went through the kernel */
	bool is_watched;
	bool is_answered;      /* its channel has been ready */
	bool is_wanted;	       /* its next step is left to the control thread */
	bool failed;	       /* on_fallback = "fail" took effect */
	bool is_usual;	       /* a send that names no origin goes this way too */
	uint8_t flags;	       /* of enum datagram_flag, for every datagram */
	uint8_t traffic_class; /* of a send that names none */
	uint32_t gap; /* datagrams through the kernel since the tx channel took one, or GAP_UNKNOWN
		       */
	uint32_t max_size;
	uint32_t sent, swept; /* datagrams, and how many of them at the last sweep */
	struct flow flow;     /* the remote port is 0 in a free entry */

	/* The send that it was looked up for, and the interface that another may name for it. */
	struct outgoing model;
	int interface;
	uint32_t max_segment;		   /* 0 until it is needed */
	const struct transport *transport; /* of the channel */
	uint32_t failures;
	enum reason reason;
	uint64_t next_try, first_try, last_used;
	struct policy policy;
};

/* Finds or adds the destination's route. NULL if there is no room. */
struct route *route_find(struct dgram *dgram, const struct endpoint *destination);
/* Makes it the route for such a send, which takes a new lookup if its origin is another. */
void route_aim(struct dgram *dgram, struct route *route, const struct outgoing *outgoing);
/* For a route that is not ready: takes the next step that is due, and returns whether it now is. */
bool route_advance(struct dgram *dgram, struct route *route);
/* Acts on the route's on_fallback while the whole socket sends through the kernel. */
void route_note_blockers(struct dgram *dgram, struct route *route);
/* The tx channel did not take a datagram, or was not given it. */
void route_fell_short(struct dgram *dgram, struct route *route);
/* A datagram for this route needs the kernel. */
void route_bypass(struct dgram *dgram, struct route *route, enum reason reason);
/* Before a datagram that only the kernel can send, and whose destination is not known. */
void routes_bypass(struct dgram *dgram);

/* Before datagrams go through the kernel again: see tx_channel_ops.recall. */
void route_recall(const struct dgram *dgram, const struct route *route);
void routes_recall(const struct dgram *dgram);
/* The next datagram for this route goes through the kernel. */
void route_give_way(const struct dgram *dgram, struct route *route);

/* Around a send through the kernel: see tx_channel_ops.begin_watch. */
void route_begin_watch(struct dgram *dgram, struct route *route);
void routes_end_watch(struct dgram *dgram);

/* Closes tx channels that have ended or lain idle. */
void routes_review(struct dgram *dgram, uint64_t now);
/* Whether any awaits the answer to its lookup. */
bool routes_are_settling(const struct dgram *dgram);
/* As dgram_ring_trim(), for all their rings. */
bool routes_trim(const struct dgram *dgram);
void routes_close(struct dgram *dgram, bool only_devices);
void routes_free(struct dgram *dgram);
/* In a forked child. */
void routes_forget(struct dgram *dgram);

/* lookup.c: finds the source and the policy, and starts the transport's lookup. */
enum reason route_look_up(struct dgram *dgram, struct route *route);
struct hop;
enum reason dgram_find_hop(const struct dgram *dgram, const struct endpoint *remote,
			   const struct origin *origin, struct hop *hop);
/* Whether the kernel would cut that much into such segments. */
bool route_takes_segments(const struct dgram *dgram, struct route *route, size_t size,
			  size_t segment);

/* stamps.c. The first needs both locks. */
void stamps_note_options(struct dgram *dgram);
/* For a route that is ready. */
bool stamps_allow_fast_send(struct dgram *dgram, struct route *route,
			    const struct stamp_request *request);
void stamps_note_fast_send(struct dgram *dgram, const struct route *route,
			   const struct datagram *datagram, const struct stamp_request *request,
			   uint64_t time);
void stamps_note_kernel_sends(struct dgram *dgram, const struct mmsghdr *messages, size_t count,
			      int flags);

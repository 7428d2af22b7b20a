/* A link as its rendezvous sees it, which is without its fields. For the worker, unless marked. */
#pragma once

#include "transport/rdma/device/fabric.h"
#include "transport/rdma/rc/wire.h"
#include "transport/transport.h"

struct rc;

struct rc_progress {
	uint32_t qp_num;
	bool has_memory, is_connected, is_broken;
	bool hello_has_landed;
};

/* What a stream's offer asks of its link. */
struct rc_request {
	uint32_t ring_size; /* 0 for automatic */
	uint32_t home;
	bool may_grow;
};

/* The ring size to ask for, as a power of two. */
uint8_t rc_ring_shift(const struct rc *rc);
/* Makes the QP. The job is told of its completions until rc_start(). Returns REASON_NONE or the
 * shortage. */
enum reason rc_create(struct device *device, const struct rc_request *request,
		      struct job *handshake, struct rc **rc);
/* Maps and registers the rings, and describes them for the peer. */
enum reason rc_add_memory(struct rc *rc, uint8_t ring_shift, struct wire_region *region);
/* Takes the QP as far as `state`, with the addressing that the connection manager found. */
int rc_bring_to(struct rc *rc, struct rdma_cm_id *id, enum ibv_qp_state state, int traffic_class);
/* Before that: the MTU of the listener's port, as an enum ibv_mtu, or 0. */
void rc_limit_mtu(struct rc *rc, uint8_t mtu);
void rc_open_receives(struct rc *rc);
void rc_connect(struct rc *rc, const struct endpoint *remote, const struct wire_region *peer,
		const uint8_t *own_nonce, const uint8_t *peer_nonce);
void rc_send_hello(struct rc *rc, const struct wire_hello *hello);
/* Where the peer's hello lands. */
const volatile struct wire_hello *rc_peer_hello(const struct rc *rc);
struct rc_progress rc_progress(struct rc *rc);

/* The handshake is over. The link takes over the id, and the hold on the worker. */
void rc_start(struct rc *rc, struct rdma_cm_id *id, void (*needs_attention)(struct wait_queue *));
/* Frees a link whose handshake did not finish. */
void rc_discard(struct rc *rc);
/*
 * The same, for an iWARP id with an unanswered request, whose destruction would wait for
 * the answer. Takes over the id and a hold on the worker.
 */
void rc_discard_at_next_event(struct rc *rc, struct rdma_cm_id *id);

/* For the stream's thread. Returns why the link ended before that came for it, or REASON_NONE. */
enum reason rc_hand_over(struct rc *rc, struct wait_queue *waiters, struct link **link);
/* For any thread, in place of that. */
void rc_close(struct rc *rc);

/* Begins to shrink a ring that has grown, or to end the idlest link. False if none will do. */
bool rc_evict_one(bool lacks_memory);
/* Whether such a link has yet to give way. */
bool rc_is_evicting(void);

/*
 * The rendezvous: one end listens on a port that follows from the TCP connection's addresses, and
 * the other dials it. Apart from the three calls of the transport, all of it runs in the worker.
 */
#pragma once

#include "transport/rdma/rc/setup.h"

struct rc_offer;

/* What differs between the end that listens and the end that dials. */
struct offer_role {
	/* Called once at the start, and then whenever the offer's job runs before its deadline. */
	void (*step)(struct rc_offer *offer);
	void (*event)(struct rc_offer *offer, const struct fabric_event *event);
};

struct rc_offer {
	/* Guards the next four, which the stream's thread shares. Whoever lets go last frees it. */
	struct lock lock;
	struct wait_queue *waiters;
	_Atomic uint8_t outcome;
	struct rc *link;
	bool withdrawn;

	const struct offer_role *role;
	void (*needs_attention)(struct wait_queue *waiters);
	struct flow flow;
	struct rc_request request;
	uint32_t scope;
	int traffic_class;
	bool only_look;

	struct job job;
	struct fabric_client client;
	struct device_user user;
	struct device *device;
	uint64_t start_time, deadline;
	/* What to report if the deadline passes. */
	enum reason hindrance;
	struct wire_transcript transcript;
	struct rdma_cm_id *listener;
	/* The attempt in progress. Between attempts, a link that none has touched may be kept. */
	struct rdma_cm_id *id;
	struct rc *rc;
	uint64_t attempt_time, next_attempt;
	unsigned int attempts, evictions;
	bool shrunk;
	/* A request has gone out on iWARP, and has had no answer. */
	bool calling;
	/* See knock.h. */
	int knock;
};

extern const struct offer_role listen_role, dial_role;

/* How long one step of a handshake may take: a round trip, and the work of making queues. */
uint64_t offer_answer_time(void);

enum reason rc_offer(const struct offer_request *request, struct offer **offer);
enum reason rc_collect(struct offer *offer, struct link **link);
void rc_withdraw(struct offer *offer);

/* For the roles. After either of the first two the offer may be gone. */
void offer_fail(struct rc_offer *offer, enum reason reason);
void offer_succeed(struct rc_offer *offer);
/* An address of the connection, with another port (in network byte order). */
struct sockaddr_storage offer_address(const struct rc_offer *offer, const struct endpoint *endpoint,
				      uint16_t port);
enum reason offer_bind(struct rc_offer *offer, uint16_t port, struct rdma_cm_id **id);
/* These two return REASON_NONE or a shortage, as their rc_ namesakes do. */
enum reason offer_create_link(struct rc_offer *offer);
enum reason offer_add_memory(struct rc_offer *offer, uint8_t shift, struct wire_region *region);
/* After a shortage: whether another try may fare better, with smaller rings or one link fewer. */
bool offer_make_room(struct rc_offer *offer);
/* Gives a handshake that is under way time to finish, within a bound for the whole offer. */
void offer_extend(struct rc_offer *offer);
/* Posts the receives of a QP that is ready, and extends the offer. */
void offer_engage(struct rc_offer *offer);
/* Lets the link post. */
void offer_connect(struct rc_offer *offer, const struct wire_region *peer);
void offer_drop_link(struct rc_offer *offer);
struct rdma_conn_param offer_parameters(const struct rc_offer *offer, const void *data,
					size_t size);
/* The QP's number as the peer's connection manager will report it. */
uint32_t offer_qp_num(const struct rc_offer *offer);

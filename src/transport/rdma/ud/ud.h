/* What the files of the UD transport share. docs/rdma.md explains how it works. */
#pragma once

#include "transport/rdma/ud/errand.h"
#include "transport/rdma/ud/station.h"
#include "transport/rdma/ud/table.h"
#include "transport/throttle.h"

struct listener;

struct ud_inlet {
	struct inlet inlet;
	struct errand errand;
	struct endpoint local;
	bool ipv6_only, unicast;
	/* NULL once closed. Either ud_receive_lock or the lock for admitting keeps it as it is. */
	struct sink *sink;
	/* Under ud_receive_lock. */
	struct list peers, members;
	/* For the worker. */
	struct list node;
	struct listener *listener;
	uint64_t deadline;
};

struct ud_outlet {
	struct outlet outlet;
	struct errand errand;
	struct outlet_request request;
	bool multicast;
	/* Under ud_receive_lock. */
	struct token_entry entry;

	/* Under ud_send_lock. There is an address handle from the answer to the end. */
	struct target target;
	struct ud_group group;
	uint64_t token;
	uint32_t sequence;
	/* The last datagram went over RDMA. */
	bool flowing;
	uint64_t lease_until, ask_time, heard_time, send_time, kernel_time;
	/* The receiver's last CREDIT. */
	_Atomic uint32_t credit;

	/* For the socket's own calls, which come one at a time. */
	uint32_t known_credit;
	struct throttle throttle;

	/* For the worker. */
	struct station_user user;
	struct fabric_client client;
	struct rdma_cm_id *id;
	bool joined;
	struct ud_lookup lookup;
	uint64_t deadline, next_attempt;
	unsigned int attempts;
	/* What to report if the deadline passes. */
	enum reason hindrance;
};

/* Each of these takes a packet under ud_receive_lock, and returns false if it is forged. */
bool peer_receive(const struct receipt *receipt);
bool outlet_receive(const struct receipt *receipt);
bool group_receive(const struct receipt *receipt);

/* receive.c: all under ud_receive_lock. */
extern struct assembly ud_assembly;
void ud_retire_token(uint64_t token);
bool ud_token_is_retired(uint64_t token);

/* inlet.c */
enum reason ud_listen(const struct inlet_request *request, struct inlet **inlet);
/* Needs ud_receive_lock. Hands over a whole datagram, after counting those lost before it. */
void inlet_deliver(const struct ud_inlet *inlet, const struct arrival *arrival,
		   const struct ud_header *header, const uint8_t *bytes, uint32_t lost);
/* The rest are for the worker. */
enum reason inlet_admits(struct ud_inlet *inlet, const struct flow *flow);
/* The inlet that the kernel would give a flow to. REASON_NO_ANSWER if none has that port. */
enum reason inlet_find(const struct flow *flow, struct ud_inlet **inlet);
/* Retires the inlets of a listener, or all of them for NULL. */
void inlets_end(const struct listener *listener, enum reason reason);
void inlets_forget(void);

/* listener.c: for the worker. */
enum reason listener_get(const struct endpoint *local, bool ipv6_only, struct listener **listener);
void listener_put(struct listener *listener);
void listeners_forget(void);

/* peer.c: the senders that an inlet has admitted. */
/* For the worker: completes the answer to a question that was proved. Returns why not. */
enum reason peer_admit(struct ud_inlet *inlet, struct rdma_cm_id *id, struct ud_lookup *lookup);
/* These need ud_receive_lock. Returns until when one of them may still send, or 0. */
uint64_t peers_revoke(struct ud_inlet *inlet, bool again);
void peers_detach(struct ud_inlet *inlet);
void peers_forget(void);

/* outlet.c */
enum reason ud_look_up(const struct outlet_request *request, struct outlet **outlet);
/* For the worker: the lookup or join has given an address. Returns REASON_NONE or why not. */
enum reason outlet_connect(struct ud_outlet *outlet, const struct fabric_event *event, uint32_t mtu,
			   uint64_t token);
void outlets_forget(void);

/* lookup.c: for the worker. Each returns REASON_NONE, or why the outlet has to end. */
enum reason lookup_step(struct ud_outlet *outlet);
enum reason lookup_event(struct ud_outlet *outlet, const struct fabric_event *event);

/* member.c */
enum reason member_join(struct ud_inlet *inlet, const struct membership *membership);
/* Leaves every group for NULL. */
void member_leave(struct ud_inlet *inlet, const struct membership *membership);
/* Needs ud_receive_lock. Gives a group's whole datagram to its members on that station. */
void members_deliver(const struct receipt *receipt, const struct flow *flow, const uint8_t *bytes,
		     uint32_t lost);
void members_forget(void);

/* group.c: for the worker, apart from the first. */
bool group_is_address(const struct endpoint *endpoint);
bool group_join(struct rdma_cm_id *id, const struct endpoint *group, uint32_t flags);
void group_leave(struct rdma_cm_id *id, const struct endpoint *group);
/* Forgets the senders to a group that the station no longer hears. */
void group_drop_senders(const struct station *station, const struct endpoint *group);
enum reason group_outlet_step(struct ud_outlet *outlet);
enum reason group_outlet_event(struct ud_outlet *outlet, const struct fabric_event *event);
void groups_forget(void);

/* In a forked child. */
void ud_forget(void);

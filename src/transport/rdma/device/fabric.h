/* The connection manager: its one event channel, and ids bound to a device. Worker only. */
#pragma once

#include "base/endpoint.h"
#include "transport/rdma/device/device.h"

/* An event that is already acknowledged, so that its handler may destroy the id. */
struct fabric_event {
	enum rdma_cm_event_type type;
	struct rdma_cm_id *id;
	uint32_t qp_num;
	/* Of the peer or group, for an id of RDMA_PS_UDP. */
	struct ibv_ah_attr address;
	/* The private data, padded with zeroes. */
	alignas(uint64_t) uint8_t data[UINT8_MAX + 1];
};

/* The context of an id. An id made by a connection request starts with its listener's. */
struct fabric_client {
	void (*event)(struct fabric_client *client, const struct fabric_event *event);
};

/*
 * Loads the libraries and opens the channel, if that is not done. Returns REASON_NONE or why not.
 */
enum reason fabric_open(void);

/* Any thread: why fabric_open() would fail, if that is known without trying. */
enum reason fabric_known_obstacle(void);

/* Any thread: an endpoint's address with another port, which is in network byte order. */
struct sockaddr_storage fabric_address(const struct endpoint *endpoint, uint16_t port,
				       uint32_t scope);

enum reason fabric_create_id(struct fabric_client *client, enum rdma_port_space space,
			     struct rdma_cm_id **id);

/*
 * Makes an id that is bound to a local address, and opens its device. The owner must be a user of
 * the device for as long as the id lives. REASON_RENDEZVOUS_BUSY means that the port is taken.
 */
enum reason fabric_bind(struct fabric_client *client, enum rdma_port_space space,
			struct sockaddr_storage *address, struct rdma_cm_id **id,
			struct device **device);

/* Harmless on NULL. Sets *id to NULL. */
void fabric_destroy_id(struct rdma_cm_id **id);

/* Any thread: the IP header's TOS byte for a socket's packets, or -1 to leave it to the system. */
int fabric_traffic_class(int socket_tos);
/* For the route that an id resolves. It also selects the link's priority, as the system maps it. */
void fabric_set_traffic_class(struct rdma_cm_id *id, int traffic_class);
/* Applies that class and rdma.service_level. */
void fabric_mark(struct ibv_ah_attr *address, int traffic_class);

/* For the owner of ids that are bound to no device. The hook must destroy them. */
void fabric_on_close(void (*hook)(void));

/* Any thread: credentials have changed, so earlier obstacles may be gone. */
void fabric_reconsider(void);

/* Answers lookups. The rx channels of a process that have one local address share a listener. */
#include <string.h>

#include "base/at_fork.h"
#include "stats/stats.h"
#include "transport/rdma/ud/ud.h"

#define BACKLOG 64

struct listener {
	struct list node;
	struct endpoint local;
	bool ipv6_only;
	unsigned int rx_channels;
	struct fabric_client client;
	struct device_user user;
	struct rdma_cm_id *id;
};

static struct pool listener_pool = POOL_INIT(struct listener);
static struct list listeners = LIST_INIT(listeners);

/* The connection manager has its addresses from the asker's kernel, not from its process. */
static enum ud_refusal check_question(struct ud_lookup *lookup, const struct rdma_cm_id *id)
{
	const struct rdma_addr *addresses = &id->route.addr;
	const struct ud_greeting *question = &lookup->question;
	struct endpoint asker, self;
	enum ud_refusal refusal;

	if (!endpoint_from_sockaddr(&asker, &addresses->dst_addr, sizeof(addresses->dst_storage)) ||
	    !endpoint_from_sockaddr(&self, &addresses->src_addr, sizeof(addresses->src_storage)))
		return UD_NOT_HERE;
	lookup->asker_cm_port = asker.port;
	lookup->listener_cm_port = self.port;
	refusal = ud_check_question(lookup);
	if (!refusal && (memcmp(asker.address, question->source.address, sizeof(asker.address)) ||
			 memcmp(self.address, question->destination.address, sizeof(self.address))))
		return UD_NOT_HERE;
	return refusal;
}

static enum ud_refusal consider(struct ud_lookup *lookup, struct rdma_cm_id *id)
{
	const struct flow flow = { lookup->question.destination, lookup->question.source };
	const enum ud_refusal refusal = check_question(lookup, id);
	struct ud_rx *rx;
	struct device *device;
	/*
	 * Whatever the answer: for a wildcard listener, librdmacm has only now opened the device.
	 */
	enum reason reason = device_get(id, &device);

	if (refusal && refusal != UD_OTHER_VERSION)
		stats_count_rejected();
	if (refusal)
		return refusal;
	if (reason || !config_is_rdma_peer(&flow.remote))
		return UD_DECLINED;
	reason = rx_channel_find(&flow, &rx);
	if (reason)
		return reason == REASON_YOUNG || reason == REASON_NO_ANSWER ? UD_NOT_HERE
									    : UD_DECLINED;
	return peer_admit(rx, id, lookup) ? UD_SHORTAGE : UD_ACCEPTED;
}

static void answer(const struct fabric_event *event)
{
	struct ud_lookup lookup = { 0 };
	struct rdma_conn_param parameters = { .private_data = &lookup.answer,
					      .private_data_len = sizeof(lookup.answer) };
	enum ud_refusal refusal;

	memcpy(&lookup.question, event->data, sizeof(lookup.question));
	lookup.answer = ud_greeting_for(UD_ANSWER_MAGIC, &lookup.question.source,
					&lookup.question.destination);
	refusal = consider(&lookup, event->id);
	lookup.answer.refusal = (uint8_t)refusal;
	parameters.qp_num = lookup.answer.qp_num;
	if (refusal)
		cm.reject(event->id, &lookup.answer, offsetof(struct ud_greeting, keyed));
	else
		cm.accept(event->id, &parameters);
	cm.destroy_id(event->id);
}

static void take_event(struct fabric_client *client, const struct fabric_event *event)
{
	if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST)
		answer(event);
	else
		rx_channels_end(container_of(client, struct listener, client), REASON_DEVICE_LOST);
}

static void device_lost(struct device_user *user)
{
	rx_channels_end(container_of(user, struct listener, user), REASON_DEVICE_LOST);
}

/* A listener on every device would take the TCP port of that number from an iWARP device's host. */
static enum reason check_devices(void)
{
	struct ibv_device **devices = verbs.get_device_list(NULL);
	enum reason reason = devices && *devices ? REASON_NONE : REASON_NO_DEVICE;

	for (size_t i = 0; devices && devices[i]; i++)
		if (devices[i]->transport_type == IBV_TRANSPORT_IWARP)
			reason = REASON_NO_UD;
	if (devices)
		verbs.free_device_list(devices);
	return reason;
}

static enum reason bind_to_all(struct listener *listener, struct sockaddr_storage *address)
{
	int own_family_only = listener->ipv6_only || address->ss_family == AF_INET;
	enum reason reason = check_devices();

	if (!reason)
		reason = fabric_create_id(&listener->client, RDMA_PS_UDP, &listener->id);
	if (reason)
		return reason;
	cm.set_option(listener->id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &own_family_only,
		      sizeof(own_family_only));
	return cm.bind_addr(listener->id, (struct sockaddr *)address) ? REASON_RENDEZVOUS_BUSY
								      : REASON_NONE;
}

static enum reason bind_to_one(struct listener *listener, struct sockaddr_storage *address)
{
	struct device *device;
	const enum reason reason =
		fabric_bind(&listener->client, RDMA_PS_UDP, address, &listener->id, &device);

	if (reason)
		return reason;
	device_use(device, &listener->user, listener->id->port_num);
	return device->iwarp ? REASON_NO_UD : REASON_NONE;
}

static bool is_wildcard(const struct endpoint *endpoint)
{
	static const uint8_t zeroes[sizeof(endpoint->address)];
	const size_t start = endpoint_is_ipv4(endpoint) ? 12 : 0;

	return !memcmp(endpoint->address + start, zeroes, sizeof(zeroes) - start);
}

static void stop(struct listener *listener)
{
	fabric_destroy_id(&listener->id);
	list_remove(&listener->user.node);
}

static enum reason start(struct listener *listener, unsigned int choice)
{
	struct sockaddr_storage address =
		fabric_address(&listener->local, ud_lookup_port(listener->local.port, choice), 0);
	enum reason reason = is_wildcard(&listener->local) ? bind_to_all(listener, &address)
							   : bind_to_one(listener, &address);

	if (!reason && cm.listen(listener->id, BACKLOG))
		reason = REASON_RENDEZVOUS_BUSY;
	if (reason)
		stop(listener);
	return reason;
}

enum reason listener_get(const struct endpoint *local, bool ipv6_only, struct listener **result)
{
	enum reason reason = REASON_NONE;
	struct listener *listener;

	list_for_each(node, &listeners) {
		listener = container_of(node, struct listener, node);
		if (!endpoint_compare(&listener->local, local) &&
		    listener->ipv6_only == ipv6_only) {
			listener->rx_channels++;
			*result = listener;
			return REASON_NONE;
		}
	}
	listener = pool_alloc(&listener_pool);
	if (!listener)
		return REASON_NO_MEMORY;
	*listener = (struct listener){ .local = *local,
				       .ipv6_only = ipv6_only,
				       .rx_channels = 1,
				       .client.event = take_event,
				       .user.lost = device_lost };
	/* Whatever the failure: a port that a wildcard has is reported as a missing address. */
	for (unsigned int choice = 0; !listener->id && choice < UD_PORT_CHOICES; choice++)
		reason = start(listener, choice);
	if (reason) {
		pool_free(&listener_pool, listener);
		return reason;
	}
	list_append(&listeners, &listener->node);
	*result = listener;
	return REASON_NONE;
}

void listener_put(struct listener *listener)
{
	if (--listener->rx_channels)
		return;
	stop(listener);
	list_remove(&listener->node);
	pool_free(&listener_pool, listener);
}

static void reset_in_child(void)
{
	list_init(&listeners);
}
AT_FORK(reset_in_child);

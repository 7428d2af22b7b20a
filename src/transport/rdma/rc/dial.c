#include <string.h>

#include "base/clock.h"
#include "base/fd_thread.h"
#include "session/proof.h"
#include "transport/rdma/rc/knock.h"
#include "transport/rdma/rc/offer.h"

#define KNOCK_INTERVAL (2 * MILLISECOND)
#define RESOLVE_TIMEOUT_MS 2000
/* The listener may not be there yet. Both ports are tried between two pauses. */
#define FIRST_PAUSE (2 * MILLISECOND)
#define LONGEST_PAUSE (250 * MILLISECOND)

static bool is_greeting(const struct rc_offer *offer)
{
	return offer->rc && rc_progress(offer->rc).is_connected;
}

static void try_again(struct rc_offer *offer)
{
	const unsigned int pairs = offer->attempts / WIRE_PORT_CHOICES;

	/* A QP that no connection has touched serves for the next try. */
	if (offer->rc && (rc_progress(offer->rc).has_memory || offer->device->iwarp))
		offer_drop_link(offer);
	fabric_destroy_id(&offer->id);
	knock_end(&offer->knock);
	offer->next_attempt = 0;
	if (offer->attempts % WIRE_PORT_CHOICES == 0) {
		if (offer->only_look && offer->hindrance == REASON_NO_ANSWER) {
			offer_fail(offer, REASON_NO_ANSWER);
			return;
		}
		offer->next_attempt =
			clock_now() + min_u64(FIRST_PAUSE << min_u64(pairs - 1, 8), LONGEST_PAUSE);
	}
	worker_post(&offer->job, offer->next_attempt);
}

static void run_short(struct rc_offer *offer, enum reason reason)
{
	offer->hindrance = reason;
	if (offer_make_room(offer))
		try_again(offer);
	else
		offer_fail(offer, reason);
}

static void resolve(struct rc_offer *offer)
{
	struct wire_transcript *transcript = &offer->transcript;
	const uint16_t port =
		wire_rendezvous_port(transcript, offer->attempts++ % WIRE_PORT_CHOICES);
	struct sockaddr_storage address = offer_address(offer, &offer->flow.remote, port);
	enum reason reason = offer_bind(offer, 0, &offer->id);

	if (!reason &&
	    cm.resolve_addr(offer->id, NULL, (struct sockaddr *)&address, RESOLVE_TIMEOUT_MS))
		reason = REASON_NO_ROUTE;
	if (reason) {
		offer_fail(offer, reason);
		return;
	}
	transcript->listener_cm_port = port;
	/*
	 * The connection manager takes seconds to repeat a lost request, and a squatter for ever.
	 */
	offer->next_attempt = clock_now() + offer_answer_time();
	worker_post(&offer->job, offer->next_attempt);
}

/* The listener hears of the connection only now, so that it finds the hello in place. */
static void check_greeting(struct rc_offer *offer)
{
	const struct rc_progress progress = rc_progress(offer->rc);

	if (progress.is_broken)
		try_again(offer);
	else if (!progress.hello_has_landed)
		return;
	else if (!offer->device->iwarp && cm.establish(offer->id))
		try_again(offer);
	else
		offer_succeed(offer);
}

static int call(struct rc_offer *offer, struct rdma_conn_param *parameters)
{
	int result;

	/* The peer may have fallen silent since the knock. */
	worker_allow_fork();
	result = cm.connect(offer->id, parameters);
	worker_forbid_fork();
	return result;
}

static void send_request(struct rc_offer *offer)
{
	struct wire_transcript *transcript = &offer->transcript;
	struct wire_request *request = &transcript->request;
	enum reason reason = offer->rc ? REASON_NONE : offer_create_link(offer);
	struct rdma_conn_param parameters;

	if (reason) {
		run_short(offer, reason);
		return;
	}
	reason = proof_make_nonce(request->nonce, sizeof(request->nonce));
	if (reason) {
		offer_fail(offer, reason);
		return;
	}
	/* The port lies at the same place in both families. */
	transcript->dialler_cm_port = offer->id->route.addr.src_sin.sin_port;
	request->prefix = wire_prefix_for(transcript, WIRE_REQUEST_MAGIC);
	request->prefix.ring_shift = rc_ring_shift(offer->rc);
	request->prefix.qp_num = offer_qp_num(offer);
	wire_sign_request(transcript);
	parameters = offer_parameters(offer, request, sizeof(*request));
	/* On iWARP the connection manager takes the QP the rest of the way. */
	if ((offer->device->iwarp && rc_bring_to(offer->rc, offer->id, IBV_QPS_INIT, -1)) ||
	    call(offer, &parameters))
		try_again(offer);
	else
		offer->calling = offer->device->iwarp;
}

static void check_knock(struct rc_offer *offer)
{
	const int result = knock_check(offer->knock);

	if (result == -EINPROGRESS && clock_now() < offer->next_attempt) {
		worker_post(&offer->job, clock_now() + KNOCK_INTERVAL);
	} else if (result) {
		try_again(offer);
	} else {
		knock_end(&offer->knock);
		worker_post(&offer->job, offer->next_attempt);
		send_request(offer);
	}
}

static void knock(struct rc_offer *offer)
{
	const struct sockaddr_storage from = offer_address(offer, &offer->flow.local, 0);
	const struct sockaddr_storage to =
		offer_address(offer, &offer->flow.remote, offer->transcript.listener_cm_port);

	offer->knock = knock_begin(&from, &to);
	if (offer->knock < 0)
		try_again(offer);
	else
		check_knock(offer);
}

static void step(struct rc_offer *offer)
{
	if (is_greeting(offer))
		check_greeting(offer);
	else if (offer->knock >= 0)
		check_knock(offer);
	else if (clock_now() < offer->next_attempt)
		worker_post(&offer->job, offer->next_attempt);
	else if (offer->id)
		try_again(offer);
	else
		resolve(offer);
}

static void greet(struct rc_offer *offer)
{
	struct wire_transcript *transcript = &offer->transcript;

	wire_sign_hello(transcript);
	offer_engage(offer);
	offer_connect(offer, &transcript->reply.region);
	rc_send_hello(offer->rc, &transcript->hello);
	worker_post(&offer->job, 0);
}

static void take_reply(struct rc_offer *offer, const struct fabric_event *event)
{
	struct wire_transcript *transcript = &offer->transcript;
	const bool iwarp = offer->device->iwarp;
	enum reason reason;

	memcpy(&transcript->reply, event->data, sizeof(transcript->reply));
	reason = wire_check_reply(transcript, iwarp ? 0 : event->qp_num);
	if (reason) {
		offer->hindrance = reason == REASON_NO_ANSWER ? REASON_PEER_UNVERIFIED : reason;
		try_again(offer);
		return;
	}
	rc_limit_mtu(offer->rc, transcript->reply.region.mtu);
	/* Only now, so that a peer without Shunt costs no locked memory. */
	reason = offer_add_memory(offer, transcript->reply.prefix.ring_shift,
				  &transcript->hello.region);
	if (reason)
		run_short(offer, reason);
	else if (!iwarp && rc_bring_to(offer->rc, offer->id, IBV_QPS_RTS, offer->traffic_class))
		try_again(offer); /* the listener has given up meanwhile */
	else
		greet(offer);
}

static void take_rejection(struct rc_offer *offer, const struct fabric_event *event)
{
	enum reason reason;

	memcpy(&offer->transcript.reply, event->data, sizeof(offer->transcript.reply));
	reason = wire_check_rejection(&offer->transcript);
	if (reason == REASON_NO_ANSWER)
		try_again(offer);
	else
		offer_fail(offer, reason);
}

static void take_event(struct rc_offer *offer, const struct fabric_event *event)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		if (cm.resolve_route(offer->id, RESOLVE_TIMEOUT_MS))
			offer_fail(offer, REASON_NO_ROUTE);
		break;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		/* Without the descriptor thread, the knock's descriptor would be one of the
		 * program's. */
		if (device_is_soft_iwarp(offer->device) && fd_thread_is_attached())
			knock(offer);
		else
			send_request(offer);
		break;
	case RDMA_CM_EVENT_CONNECT_RESPONSE:
	case RDMA_CM_EVENT_ESTABLISHED: /* iWARP */
		take_reply(offer, event);
		break;
	case RDMA_CM_EVENT_REJECTED:
		take_rejection(offer, event);
		break;
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		offer_fail(offer, REASON_NO_ROUTE);
		break;
	default:
		try_again(offer);
		break;
	}
}

const struct offer_role dial_role = { step, take_event };

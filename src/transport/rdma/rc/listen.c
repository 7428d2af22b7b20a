#include <string.h>

#include "base/clock.h"
#include "session/proof.h"
#include "transport/rdma/rc/offer.h"

#define BACKLOG 8
/* A caller that has not proved itself by then makes way for the next. */
#define HELLO_TIME (offer_answer_time() * 3 / 2)
#define LONGEST_PAUSE (100 * MILLISECOND)
/* Half of what a caller waits for its reply. */
#define SLOW_PREPARATION (rdma_timeout() / 2 + 125 * MILLISECOND)

static enum reason start_listening(struct rc_offer *offer)
{
	enum reason reason = REASON_RENDEZVOUS_BUSY;

	for (unsigned int i = 0; i < WIRE_PORT_CHOICES && reason == REASON_RENDEZVOUS_BUSY; i++) {
		offer->transcript.listener_cm_port = wire_rendezvous_port(&offer->transcript, i);
		reason = offer_bind(offer, offer->transcript.listener_cm_port, &offer->listener);
		/* On iWARP only this finds that a TCP socket has the port. */
		if (!reason && cm.listen(offer->listener, BACKLOG)) {
			fabric_destroy_id(&offer->listener);
			reason = REASON_RENDEZVOUS_BUSY;
		}
	}
	return reason;
}

/* No event tells of the hello, but it usually lands before the one that says "established". */
static void look_for_hello(struct rc_offer *offer)
{
	const volatile struct wire_hello *hello = rc_peer_hello(offer->rc);
	const uint64_t now = clock_now(), waited = now - offer->attempt_time;
	enum reason reason;

	offer->transcript.hello = *hello;
	reason = wire_check_hello(&offer->transcript);
	if (rc_progress(offer->rc).is_broken) {
		offer_drop_link(offer);
	} else if (!reason) {
		offer_connect(offer, &offer->transcript.hello.region);
		offer_succeed(offer);
	} else if (reason == REASON_NO_ANSWER) {
		/* The caller is making its rings, which may take it far longer than ours took. */
		offer_extend(offer);
		worker_post(&offer->job,
			    now + min_u64(max_u64(waited / 4, MILLISECOND), LONGEST_PAUSE));
	} else {
		offer->hindrance = reason;
		offer_drop_link(offer);
	}
}

static void step(struct rc_offer *offer)
{
	const enum reason reason = offer->listener ? REASON_NONE : start_listening(offer);

	if (reason)
		offer_fail(offer, reason);
	else if (offer->id)
		look_for_hello(offer);
}

static void reject(const struct rc_offer *offer, struct rdma_cm_id *id, enum wire_refusal refusal)
{
	struct wire_prefix prefix = wire_prefix_for(&offer->transcript, WIRE_REPLY_MAGIC);

	prefix.refusal = (uint8_t)refusal;
	cm.reject(id, &prefix, sizeof(prefix));
	cm.destroy_id(id);
}

static enum reason check_request(const struct rc_offer *offer, const struct fabric_event *event,
				 struct wire_transcript *transcript)
{
	const struct rdma_addr *addresses = &event->id->route.addr;
	struct endpoint caller;

	if (event->id->verbs != offer->device->cm_context ||
	    !endpoint_from_sockaddr(&caller, &addresses->dst_addr,
				    sizeof(addresses->dst_storage)) ||
	    memcmp(caller.address, transcript->dialler.address, sizeof(caller.address)))
		return REASON_NO_ANSWER;
	transcript->dialler_cm_port = caller.port;
	memcpy(&transcript->request, event->data, sizeof(transcript->request));
	return wire_check_request(transcript, offer->device->iwarp ? 0 : event->qp_num);
}

static enum reason prepare_link(struct rc_offer *offer)
{
	struct wire_transcript *transcript = &offer->transcript;
	struct wire_reply *reply = &transcript->reply;
	enum reason reason = offer_create_link(offer);

	if (reason)
		return reason;
	reply->prefix = wire_prefix_for(transcript, WIRE_REPLY_MAGIC);
	reply->prefix.ring_shift =
		(uint8_t)min_u64(rc_ring_shift(offer->rc), transcript->request.prefix.ring_shift);
	reply->prefix.qp_num = offer_qp_num(offer);
	reason = proof_make_nonce(reply->nonce, sizeof(reply->nonce));
	return reason ? reason : offer_add_memory(offer, reply->prefix.ring_shift, &reply->region);
}

static void accept_request(struct rc_offer *offer, struct rdma_cm_id *id)
{
	struct wire_reply *reply = &offer->transcript.reply;
	struct rdma_conn_param parameters = offer_parameters(offer, reply, sizeof(*reply));

	offer->id = id;
	reply->region.mtu = device_port_mtu(offer->device, offer->user.port);
	rc_limit_mtu(offer->rc, reply->region.mtu);
	wire_sign_reply(&offer->transcript);
	if (rc_bring_to(offer->rc, id, IBV_QPS_RTS, offer->traffic_class)) {
		offer_drop_link(offer);
		return;
	}
	offer_engage(offer);
	if (cm.accept(id, &parameters))
		offer_drop_link(offer);
	else
		worker_post(&offer->job, offer->attempt_time + MILLISECOND);
}

/*
 * The caller may have given up while the rings were made, and would again at every try. So the
 * link, of which nobody has been told, waits for the next request.
 */
static void keep_for_next_request(struct rc_offer *offer, struct rdma_cm_id *id)
{
	reject(offer, id, WIRE_TRY_AGAIN);
	/* The requests that have queued up meanwhile are as stale, and go with their listener. */
	fabric_destroy_id(&offer->listener);
	offer_extend(offer);
	worker_post(&offer->job, 0);
}

static void run_short(struct rc_offer *offer, struct rdma_cm_id *id, enum reason reason)
{
	offer_drop_link(offer);
	offer->hindrance = reason;
	if (offer_make_room(offer)) {
		reject(offer, id, WIRE_TRY_AGAIN);
	} else {
		reject(offer, id, WIRE_SHORTAGE);
		offer_fail(offer, reason);
	}
}

static void answer_request(struct rc_offer *offer, struct rdma_cm_id *id)
{
	const struct wire_transcript *transcript = &offer->transcript;
	const uint64_t start = clock_now();
	enum reason reason;

	if (offer->rc && !offer->id &&
	    transcript->reply.prefix.ring_shift <= transcript->request.prefix.ring_shift) {
		accept_request(offer, id);
		return;
	}
	offer_drop_link(offer);
	reason = prepare_link(offer);
	if (reason)
		run_short(offer, id, reason);
	else if (clock_now() - start > SLOW_PREPARATION)
		keep_for_next_request(offer, id);
	else
		accept_request(offer, id);
}

/* Anyone may call, so no request ends the offer, or another's call, unless it has proved itself. */
static void take_request(struct rc_offer *offer, const struct fabric_event *event)
{
	const bool busy = offer->id && clock_now() - offer->attempt_time < HELLO_TIME;
	struct wire_transcript transcript = offer->transcript;
	const enum reason reason =
		busy ? REASON_NO_ANSWER : check_request(offer, event, &transcript);

	if (!reason) {
		offer->transcript = transcript;
		answer_request(offer, event->id);
		return;
	}
	if (reason != REASON_NO_ANSWER)
		offer->hindrance = reason;
	reject(offer, event->id,
	       reason == REASON_VERSION	       ? WIRE_OTHER_VERSION
	       : reason == REASON_KEY_MISMATCH ? WIRE_OTHER_KEY
					       : WIRE_TRY_AGAIN);
}

static void take_event(struct rc_offer *offer, const struct fabric_event *event)
{
	if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
		take_request(offer, event);
	} else if (event->id != offer->id) {
		offer_fail(offer, REASON_DEVICE_LOST);
	} else if (event->type == RDMA_CM_EVENT_ESTABLISHED) {
		look_for_hello(offer);
	} else {
		/*
		 * A dialler that backs out, and was not kept waiting, has run short of something.
		 */
		if (clock_now() - offer->attempt_time < rdma_timeout() / 2)
			offer->hindrance = REASON_PEER_SHORTAGE;
		offer_drop_link(offer);
	}
}

const struct offer_role listen_role = { step, take_event };

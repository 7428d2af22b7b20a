/* Asks the destination's host for the queue pair behind a UDP port. */
#include <string.h>

#include "session/proof.h"
#include "transport/rdma/ud/ud.h"

/* The receiver starts to listen at about the time that we ask, and has its libraries to load. */
#define LIFETIME (3 * SECOND)
#define RESOLVE_TIMEOUT_MS 2000
/* The connection manager would take seconds to repeat a lost question. */
#define ANSWER_TIME SECOND
/* Both ports are tried between two pauses. */
#define FIRST_PAUSE (8 * MILLISECOND)
#define LONGEST_PAUSE (250 * MILLISECOND)

static enum reason try_again(struct ud_tx *tx, enum reason hindrance)
{
	const unsigned int pairs = tx->attempts / UD_PORT_CHOICES;

	if (hindrance != REASON_NO_ANSWER)
		tx->hindrance = hindrance;
	fabric_destroy_id(&tx->id);
	tx->next_attempt = 0;
	if (tx->attempts % UD_PORT_CHOICES == 0) {
		/* Somebody has refused for good, and the other port did no better. */
		if (tx->hindrance != REASON_NO_ANSWER)
			return tx->hindrance;
		tx->next_attempt =
			clock_now() + min_u64(FIRST_PAUSE << min_u64(pairs - 1, 8), LONGEST_PAUSE);
	}
	worker_post(&tx->setup.job, tx->next_attempt);
	return REASON_NONE;
}

static enum reason resolve(struct ud_tx *tx)
{
	const struct tx_channel_request *request = &tx->request;
	const uint16_t port =
		ud_lookup_port(request->flow.remote.port, tx->attempts++ % UD_PORT_CHOICES);
	struct sockaddr_storage address =
		fabric_address(&request->flow.remote, port, (uint32_t)request->interface);
	const enum reason reason = ud_port_bind(&tx->user, &tx->client, &request->flow.local,
						request->interface, &tx->id);

	if (reason)
		return reason;
	fabric_set_traffic_class(tx->id, fabric_traffic_class(request->traffic_class));
	if (cm.resolve_addr(tx->id, NULL, (struct sockaddr *)&address, RESOLVE_TIMEOUT_MS))
		return REASON_NO_ROUTE;
	tx->lookup.listener_cm_port = port;
	tx->next_attempt = clock_now() + ANSWER_TIME;
	if (!tx->deadline)
		tx->deadline = clock_now() + LIFETIME;
	worker_post(&tx->setup.job, tx->next_attempt);
	return REASON_NONE;
}

enum reason lookup_step(struct ud_tx *tx)
{
	const uint64_t now = clock_now();

	if (now < tx->next_attempt) {
		worker_post(&tx->setup.job, tx->next_attempt);
		return REASON_NONE;
	}
	/* With no question asked, the address has never resolved. */
	if (tx->deadline && now >= tx->deadline)
		return tx->lookup.question.magic ? tx->hindrance : REASON_NO_ROUTE;
	return tx->id ? try_again(tx, REASON_NO_ANSWER) : resolve(tx);
}

static enum reason ask(struct ud_tx *tx)
{
	const struct flow *flow = &tx->request.flow;
	struct ud_greeting *question = &tx->lookup.question;
	struct rdma_conn_param parameters = { .private_data = question,
					      .private_data_len = sizeof(*question),
					      .qp_num = tx->user.ud_port->qp.handle->qp_num };
	enum reason reason;

	*question = ud_greeting_for(UD_QUESTION_MAGIC, &flow->local, &flow->remote);
	question->qp_num = parameters.qp_num;
	question->service_level = tx->id->route.num_paths ? tx->id->route.path_rec->sl : 0;
	question->mtu = tx->user.ud_port->mtu;
	question->cookie = (uint32_t)tx->request.cookie;
	reason = proof_make_nonce(question->nonce, sizeof(question->nonce));
	if (reason)
		return reason;
	/* The port lies at the same place in both families. */
	tx->lookup.asker_cm_port = tx->id->route.addr.src_sin.sin_port;
	ud_sign_question(&tx->lookup);
	return cm.connect(tx->id, &parameters) ? try_again(tx, REASON_NO_ANSWER) : REASON_NONE;
}

static enum reason take_answer(struct ud_tx *tx, const struct fabric_event *event)
{
	const struct rdma_route *route = &tx->id->route;
	enum reason reason;
	uint32_t mtu;

	memcpy(&tx->lookup.answer, event->data, sizeof(tx->lookup.answer));
	reason = ud_check_answer(&tx->lookup, event->qp_num);
	if (reason)
		return try_again(tx, reason);
	mtu = tx->lookup.answer.mtu;
	if (route->num_paths && route->path_rec->mtu >= IBV_MTU_256 &&
	    route->path_rec->mtu <= IBV_MTU_4096)
		mtu = (uint32_t)min_u64(mtu, (uint64_t)UD_MIN_MTU
						     << (route->path_rec->mtu - IBV_MTU_256));
	fabric_destroy_id(&tx->id);
	return tx_channel_connect(tx, &event->address, event->qp_num, mtu,
				  ud_route_token(&tx->lookup));
}

enum reason lookup_event(struct ud_tx *tx, const struct fabric_event *event)
{
	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return cm.resolve_route(tx->id, RESOLVE_TIMEOUT_MS) ? REASON_NO_ROUTE : REASON_NONE;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return ask(tx);
	case RDMA_CM_EVENT_ESTABLISHED:
		return take_answer(tx, event);
	case RDMA_CM_EVENT_UNREACHABLE:
		memcpy(&tx->lookup.answer, event->data, sizeof(tx->lookup.answer));
		return try_again(tx, ud_check_refusal(&tx->lookup.answer));
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return REASON_NO_ROUTE;
	default:
		return try_again(tx, REASON_NO_ANSWER);
	}
}

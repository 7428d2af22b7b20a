#include "transport/ud/stranger.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define RESOLVE_TIMEOUT_MS 10000

static struct rdma_cm_id *bound_id(struct stranger *stranger, uint16_t port)
{
	const struct endpoint here = endpoint_here(NET_IPV4);
	struct sockaddr_storage address = fabric_address(&here, port, 0);
	struct rdma_cm_id *id;

	MUST(cm.create_id(stranger->channel, &id, NULL, RDMA_PS_UDP));
	MUST(cm.bind_addr(id, (struct sockaddr *)&address));
	return id;
}

struct stranger *stranger_new(void)
{
	/* This keeps the library where `cm` points, whenever the worker reloads it. */
	static void *library;
	struct ibv_qp_init_attr attributes = { .cap = { 1, STRANGER_RECEIVES, 1, 1, 0 },
					       .qp_type = IBV_QPT_UD };
	struct stranger *stranger = calloc(1, sizeof(*stranger));
	__typeof__(rdma_create_qp) *create_qp;

	if (!library) {
		library = dlopen("librdmacm.so.1", RTLD_NOW);
		CHECK(library && library_load());
	}
	create_qp = (__typeof__(create_qp))dlsym(library, "rdma_create_qp");
	CHECK(stranger && create_qp);
	stranger->channel = cm.create_event_channel();
	CHECK(stranger->channel);
	stranger->id = bound_id(stranger, 0);
	MUST(create_qp(stranger->id, NULL, &attributes));
	stranger->mr = verbs.reg_mr(stranger->id->pd, stranger->slots, sizeof(stranger->slots),
				    IBV_ACCESS_LOCAL_WRITE);
	CHECK(stranger->mr);
	for (uint64_t i = 1; i <= STRANGER_RECEIVES; i++) {
		struct ibv_sge piece = { (uintptr_t)stranger->slots[i], STRANGER_SLOT,
					 stranger->mr->lkey };
		struct ibv_recv_wr request = { .wr_id = i, .sg_list = &piece, .num_sge = 1 }, *bad;

		CHECK_EQ(ibv_post_recv(stranger->id->qp, &request, &bad), 0);
	}
	return stranger;
}

static struct rdma_cm_event *next_event(const struct stranger *stranger)
{
	struct rdma_cm_event *event;

	MUST(cm.get_cm_event(stranger->channel, &event));
	return event;
}

static void aim(struct stranger *stranger, struct rdma_cm_event *event)
{
	stranger->target.ah = verbs.create_ah(stranger->id->pd, &event->param.ud.ah_attr);
	stranger->target.qp_num = event->param.ud.qp_num;
	CHECK(stranger->target.ah);
}

enum reason stranger_ask(struct stranger *stranger, struct endpoint destination,
			 void (*spoil)(struct ud_greeting *question, bool is_signed))
{
	const struct endpoint source = request_to(destination, SOURCE_PORT + 1).flow.local;
	struct sockaddr_storage address = fabric_address(&destination, destination.port, 0);
	struct ud_lookup *lookup = &stranger->lookup;
	struct rdma_conn_param parameters = { .private_data = &lookup->question,
					      .private_data_len = sizeof(lookup->question) };
	struct rdma_cm_id *id = bound_id(stranger, 0);
	struct rdma_cm_event *event;

	MUST(cm.resolve_addr(id, NULL, (struct sockaddr *)&address, RESOLVE_TIMEOUT_MS));
	CHECK_EQ(next_event(stranger)->event, RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(cm.resolve_route(id, RESOLVE_TIMEOUT_MS));
	CHECK_EQ(next_event(stranger)->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
	*lookup = (struct ud_lookup){ .asker_cm_port = id->route.addr.src_sin.sin_port,
				      .listener_cm_port = destination.port,
				      .question = ud_greeting_for(UD_QUESTION_MAGIC, &source,
								  &destination) };
	lookup->question.qp_num = stranger->id->qp->qp_num;
	lookup->question.mtu = 1024;
	if (spoil)
		spoil(&lookup->question, false);
	ud_sign_question(lookup);
	if (spoil)
		spoil(&lookup->question, true);
	MUST(cm.connect(id, &parameters));
	event = next_event(stranger);
	CHECK(event->param.ud.private_data);
	memcpy(&lookup->answer, event->param.ud.private_data, sizeof(lookup->answer));
	if (event->event != RDMA_CM_EVENT_ESTABLISHED)
		return ud_check_refusal(&lookup->answer);
	aim(stranger, event);
	stranger->token = ud_route_token(lookup);
	return ud_check_answer(lookup, event->param.ud.qp_num);
}

void stranger_lease(struct stranger *stranger, uint32_t sequence)
{
	struct ud_header header = ud_header_for(UD_RENEW, stranger->token);

	header.sequence = sequence;
	stranger_send(stranger, &header, sizeof(header));
	stranger_receive(stranger, UD_GRANT, &header);
}

void stranger_listen(struct stranger *stranger, struct endpoint local, unsigned int choice)
{
	stranger->lookup.listener_cm_port = ud_lookup_port(local.port, choice);
	stranger->listener = bound_id(stranger, stranger->lookup.listener_cm_port);
	MUST(cm.listen(stranger->listener, 8));
}

void stranger_answer(struct stranger *stranger, bool honestly)
{
	const struct rdma_cm_event *event = next_event(stranger);
	struct ud_lookup *lookup = &stranger->lookup;
	struct rdma_conn_param parameters = { .private_data = &lookup->answer,
					      .private_data_len = sizeof(lookup->answer),
					      .qp_num = stranger->id->qp->qp_num };

	CHECK_EQ(event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
	memcpy(&lookup->question, event->param.ud.private_data, sizeof(lookup->question));
	lookup->asker_cm_port = event->id->route.addr.dst_sin.sin_port;
	CHECK_EQ(ud_check_question(lookup), UD_ACCEPTED);
	lookup->answer = ud_greeting_for(UD_ANSWER_MAGIC, &lookup->question.source,
					 &lookup->question.destination);
	lookup->answer.qp_num = parameters.qp_num;
	lookup->answer.mtu = UD_MIN_MTU;
	ud_sign_answer(lookup);
	lookup->answer.proof[0] ^= !honestly;
	stranger->token = ud_route_token(lookup);
	MUST(cm.accept(event->id, &parameters));
}

void stranger_join(struct stranger *stranger, struct endpoint group)
{
	struct rdma_cm_event *event;

	CHECK(group_join(stranger->id, &group, RDMA_MC_JOIN_FLAG_FULLMEMBER));
	event = next_event(stranger);
	CHECK_EQ(event->event, RDMA_CM_EVENT_MULTICAST_JOIN);
	aim(stranger, event);
}

static struct ibv_wc await_completion(struct ibv_cq *cq)
{
	struct ibv_wc completion;

	AWAIT(MUST(ibv_poll_cq(cq, 1, &completion)));
	CHECK_EQ(completion.status, IBV_WC_SUCCESS);
	return completion;
}

void stranger_send(struct stranger *stranger, const void *packet, size_t size)
{
	struct ibv_sge piece = { (uintptr_t)stranger->slots[0], (uint32_t)size,
				 stranger->mr->lkey };
	struct ibv_send_wr request = { .sg_list = &piece,
				       .num_sge = size != 0,
				       .opcode = IBV_WR_SEND,
				       .send_flags = IBV_SEND_SIGNALED,
				       .wr.ud = { stranger->target.ah, stranger->target.qp_num,
						  RDMA_UDP_QKEY } };
	struct ibv_send_wr *bad;

	memcpy(stranger->slots[0], packet, size);
	CHECK_EQ(ibv_post_send(stranger->id->qp, &request, &bad), 0);
	await_completion(stranger->id->send_cq);
}

const uint8_t *stranger_receive(struct stranger *stranger, enum ud_kind kind,
				struct ud_header *header)
{
	const uint8_t *slot;

	do {
		stranger->completion = await_completion(stranger->id->recv_cq);
		slot = stranger->slots[stranger->completion.wr_id];
		memcpy(header, slot + GRH_SIZE, sizeof(*header));
	} while (header->kind != kind);
	return slot;
}

void stranger_turn_back(struct stranger *stranger)
{
	struct ibv_grh grh;

	memcpy(&grh, stranger->slots[stranger->completion.wr_id], sizeof(grh));
	stranger->target.ah = verbs.create_ah_from_wc(stranger->id->pd, &stranger->completion, &grh,
						      stranger->id->port_num);
	stranger->target.qp_num = stranger->lookup.question.qp_num;
	CHECK(stranger->target.ah);
}

/* Finding the other end, with strangers on the same ports. */
#include <dlfcn.h>
#include <poll.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "transport/rdma/pair.h"
#include "transport/rdma/rc/knock.h"
#include "transport/rdma/transport.h"

/* Another user of librdmacm, who can do all that it allows. */
struct stranger {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	struct wire_transcript transcript;
	__typeof__(rdma_create_qp) *create_qp;
};

static struct rdma_cm_event *expect_event(const struct stranger *stranger,
					  enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(cm.get_cm_event(stranger->channel, &event));
	CHECK_EQ(event->event, type);
	return event;
}

static struct sockaddr_storage rendezvous(const struct stranger *stranger, unsigned int choice)
{
	struct endpoint endpoint = stranger->transcript.listener;
	struct sockaddr_storage address = { 0 };

	endpoint.port = wire_rendezvous_port(&stranger->transcript, choice);
	endpoint_to_sockaddr(&endpoint, &address);
	return address;
}

static void stranger_init(struct stranger *stranger, const struct pair *pair)
{
	/* This keeps the library where `cm` points, whenever the worker reloads it. */
	static void *library;
	struct flow flow;

	if (!library) {
		library = dlopen("librdmacm.so.1", RTLD_NOW);
		CHECK(library && library_load());
	}
	CHECK_EQ(flow_of_socket(&flow, pair->dialler.fd), 0);
	stranger->transcript = wire_transcript_for(&flow);
	stranger->create_qp = (__typeof__(rdma_create_qp) *)dlsym(library, "rdma_create_qp");
	stranger->channel = cm.create_event_channel();
	CHECK(stranger->channel);
	MUST(cm.create_id(stranger->channel, &stranger->id, NULL, RDMA_PS_TCP));
}

static void give_qp(const struct stranger *stranger, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attributes = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };

	MUST(stranger->create_qp(id, NULL, &attributes));
}

static void squat(struct stranger *stranger, const struct pair *pair, unsigned int choice)
{
	struct sockaddr_storage address;

	stranger_init(stranger, pair);
	address = rendezvous(stranger, choice);
	MUST(cm.bind_addr(stranger->id, (struct sockaddr *)&address));
	MUST(cm.listen(stranger->id, 8));
}

/* Leaves a valid request in the transcript, as if it had been recorded from the real dialler. */
static void prepare_call(struct stranger *stranger)
{
	struct wire_transcript *transcript = &stranger->transcript;
	struct endpoint local = transcript->dialler;
	struct sockaddr_storage address = rendezvous(stranger, 0), source;
	struct rdma_cm_id *id = stranger->id;

	local.port = 0;
	endpoint_to_sockaddr(&local, &source);
	MUST(cm.resolve_addr(id, (struct sockaddr *)&source, (struct sockaddr *)&address, 5000));
	cm.ack_cm_event(expect_event(stranger, RDMA_CM_EVENT_ADDR_RESOLVED));
	MUST(cm.resolve_route(id, 5000));
	cm.ack_cm_event(expect_event(stranger, RDMA_CM_EVENT_ROUTE_RESOLVED));
	give_qp(stranger, id);
	transcript->dialler_cm_port = id->route.addr.src_sin.sin_port;
	transcript->listener_cm_port = wire_rendezvous_port(transcript, 0);
	transcript->request.prefix = wire_prefix_for(transcript, WIRE_REQUEST_MAGIC);
	transcript->request.prefix.ring_shift = 16;
	if (id->verbs->device->transport_type != IBV_TRANSPORT_IWARP)
		transcript->request.prefix.qp_num = id->qp->qp_num;
	wire_sign_request(transcript);
}

static void call(struct stranger *stranger, enum rdma_cm_event_type answer)
{
	struct rdma_conn_param parameters = { .private_data = &stranger->transcript.request,
					      .private_data_len = sizeof(struct wire_request),
					      .responder_resources = 1,
					      .initiator_depth = 1 };
	const struct rdma_cm_event *event;

	MUST(cm.connect(stranger->id, &parameters));
	event = expect_event(stranger, answer);
	CHECK(event->param.conn.private_data_len >= sizeof(struct wire_prefix));
	memcpy(&stranger->transcript.reply, event->param.conn.private_data,
	       sizeof(struct wire_prefix));
}

static void mark_done(struct job *job)
{
	job->run = NULL;
}

/* Starts the listener alone, and has the stranger ready to call it. */
static void listen_for(struct stranger *stranger, struct pair *pair)
{
	/* Jobs run in order, so the listener is up once this one has run. */
	struct job marker = { .run = mark_done };

	pair_connect(pair);
	stranger_init(stranger, pair);
	side_offer(&pair->listener);
	worker_post(&marker, 0);
	AWAIT(!marker.run);
	prepare_call(stranger);
}

TEST_IN_C(RcRendezvous, EitherEndMayComeASecondLate)
{
	struct pair pair;

	pair_link(&pair);
	for (int late = 0; late < 2; late++) {
		pair_connect(&pair);
		side_offer(late ? &pair.listener : &pair.dialler);
		sleep(1);
		side_offer(late ? &pair.dialler : &pair.listener);
		CHECK_EQ(side_collect(&pair.dialler), REASON_NONE);
		CHECK_EQ(side_collect(&pair.listener), REASON_NONE);
		pair_check_works(&pair);
	}
}

static int knock_at(uint16_t port)
{
	const struct net_address from = net_address_for(NET_IPV4, 0);
	const struct net_address to = net_address_for(NET_IPV4, port);
	int knock = MUST(knock_begin(&from.storage, &to.storage)), result;

	AWAIT((result = knock_check(knock)) != -EINPROGRESS);
	knock_end(&knock);
	return result;
}

/* Soft-iWARP frees a listener that is in use if a connection ends before it was accepted. */
TEST_IN_C(Knock, HearsAnAnswerAndMakesNoConnection)
{
	const int listener = net_listen(NET_IPV4);
	const uint16_t port = net_port(listener);

	MUST(setuid(NOBODY));
	CHECK_EQ(knock_at(port), 0);
	net_set_option(listener, IPPROTO_IP, IP_TTL, 255);
	CHECK_EQ(knock_at(port), 0);
	CHECK_EQ(poll(&(struct pollfd){ listener, POLLIN, 0 }, 1, 400), 0);
	MUST(close(listener));
	CHECK_EQ(knock_at(port), 0);
}

/* At this priority the dialler is done knocking before Soft-iWARP's own thread gets to accept. */
TEST_IN_C(RcRendezvous, DiallerMayOutrunTheListenersKernel)
{
	const struct sched_param urgent = { .sched_priority = 1 };
	struct pair pair;

	MUST(sched_setscheduler(0, SCHED_FIFO, &urgent));
	for (int i = 0; i < 5; i++) {
		pair_link(&pair);
		pair_check_works(&pair);
	}
}

static __typeof__(verbs.reg_mr) register_memory;

static struct ibv_mr *register_slowly(struct ibv_pd *pd, void *memory, size_t size, int access)
{
	sleep(2);
	return register_memory(pd, memory, size, access);
}

/* Large rings or huge pages can take longer to make than the other end waits for an answer. */
static void link_with_one_slow_end(bool listener_is_slow)
{
	struct stage *stage = stage_new();
	struct pair pair;
	struct side *side;
	pid_t child;

	pair_connect(&pair);
	config.rdma.timeout = 750 * MILLISECOND;
	child = MUST(fork());
	process_id = getpid();
	side = child ? &pair.listener : &pair.dialler;
	if (listener_is_slow == (side == &pair.listener)) {
		CHECK(library_load());
		register_memory = verbs.reg_mr;
		verbs.reg_mr = register_slowly;
	}
	/* As a stream does. */
	AWAIT((side_offer(side), side_collect(side) == REASON_NONE));
	if (!child) {
		stage_await(stage, 1);
		_exit(0);
	}
	stage_reach(stage, 1);
	CHECK_EQ(child_wait(child), 0);
}

TEST_IN_C(RcRendezvous, ListenerMayBeSlowToMakeItsRings)
{
	link_with_one_slow_end(true);
}

TEST_IN_C(RcRendezvous, DiallerMayBeSlowToMakeItsRings)
{
	link_with_one_slow_end(false);
}

TEST_IN_C(RcRendezvous, LoneOffersExpire)
{
	struct pair first, second;

	pair_connect(&first);
	pair_connect(&second);
	side_offer(&first.listener);
	side_offer(&second.dialler);
	CHECK_EQ(side_collect(&first.listener), REASON_NO_ANSWER);
	CHECK_EQ(side_collect(&second.dialler), REASON_NO_ANSWER);
}

TEST_IN_C(RcRendezvous, PendingOffersAreCapped)
{
	struct pair first, second;

	pair_connect(&first);
	pair_connect(&second);
	config.upgrade.max_offers = 1;
	side_offer(&first.listener);
	CHECK_EQ(side_try_offer(&second.listener), REASON_TOO_MANY_OFFERS);
	rdma_transport.withdraw(first.listener.offer);
	AWAIT(side_try_offer(&second.listener) == REASON_OFFERED);
}

/* Each costs a QP and packets, and a process may have any number of connections to plain peers. */
TEST_IN_C(RcRendezvous, LooksForAPeerAreLimitedToTwentyASecond)
{
	struct offer_request request = { .only_look = true };
	uint64_t start, looks = 0;
	struct pair pair;

	pair_connect(&pair);
	config.upgrade.max_offers = 1000;
	request.fd = pair.dialler.fd;
	request.waiters = pair.dialler.waiters;
	CHECK_EQ(flow_of_socket(&request.flow, request.fd), 0);
	start = time_now_ms();
	for (int i = 0; i < 500; i++) {
		struct offer *offer;

		if (rdma_transport.offer(&request, &offer) == REASON_OFFERED) {
			rdma_transport.withdraw(offer);
			looks++;
		}
	}
	/* After a burst of 16. */
	CHECK(looks >= 16 && looks <= 18 + (time_now_ms() - start) / 50);
}

TEST_IN_C(RcRendezvous, SilentSquatterOnlyDelaysTheLink)
{
	struct stranger stranger;
	struct pair pair;

	settings_use_key();
	pair_connect(&pair);
	squat(&stranger, &pair, 0);
	pair_offer(&pair);
	pair_check_works(&pair);
}

TEST_IN_C(RcRendezvous, SquatterThatEchoesGetsNoLink)
{
	struct rdma_conn_param parameters = { .responder_resources = 1, .initiator_depth = 1 };
	struct stranger first, second;
	const struct rdma_cm_event *event;
	struct wire_reply reply = { 0 };
	struct pair pair;

	settings_use_key();
	pair_connect(&pair);
	squat(&first, &pair, 0);
	squat(&second, &pair, 1);
	side_offer(&pair.listener);
	side_offer(&pair.dialler);
	event = expect_event(&first, RDMA_CM_EVENT_CONNECT_REQUEST);
	give_qp(&first, event->id);
	memcpy(&reply, event->param.conn.private_data, sizeof(struct wire_request));
	parameters.private_data = &reply;
	parameters.private_data_len = sizeof(reply);
	MUST(cm.accept(event->id, &parameters));
	CHECK_EQ(side_collect(&pair.listener), REASON_RENDEZVOUS_BUSY);
	CHECK_EQ(side_collect(&pair.dialler), REASON_PEER_UNVERIFIED);
}

TEST_IN_C(RcRendezvous, ReplayedRequestGetsNoLink)
{
	struct stranger stranger;
	struct pair pair;

	settings_use_key();
	listen_for(&stranger, &pair);
	/* A caller that stays silent is waited for several times this long. */
	config.rdma.timeout = SECOND;
	call(&stranger, RDMA_CM_EVENT_ESTABLISHED);
	cm.ack_cm_event(expect_event(&stranger, RDMA_CM_EVENT_DISCONNECTED));
	CHECK_EQ(side_collect(&pair.listener), REASON_NO_ANSWER);
}

TEST_IN_C(RcRendezvous, SilentCallerMakesWayForTheRealPeer)
{
	struct stranger stranger;
	struct pair pair;

	settings_use_key();
	listen_for(&stranger, &pair);
	config.rdma.timeout = SECOND;
	call(&stranger, RDMA_CM_EVENT_ESTABLISHED);
	sleep(2);
	side_offer(&pair.dialler);
	CHECK_EQ(side_collect(&pair.dialler), REASON_NONE);
	CHECK_EQ(side_collect(&pair.listener), REASON_NONE);
	cm.ack_cm_event(expect_event(&stranger, RDMA_CM_EVENT_DISCONNECTED));
}

TEST_IN_C(RcRendezvous, WrongKeyIsRefusedAndTheRealPeerStillGetsThrough)
{
	struct stranger stranger;
	struct pair pair;

	settings_use_key();
	listen_for(&stranger, &pair);
	stranger.transcript.request.proof[0] ^= 1;
	call(&stranger, RDMA_CM_EVENT_REJECTED);
	CHECK_EQ(wire_check_rejection(&stranger.transcript), REASON_KEY_MISMATCH);
	side_offer(&pair.dialler);
	CHECK_EQ(side_collect(&pair.dialler), REASON_NONE);
	CHECK_EQ(side_collect(&pair.listener), REASON_NONE);
	pair_check_works(&pair);
}

TEST_IN_C(RcRendezvous, OtherVersionIsNamedAtBothEnds)
{
	struct stranger stranger;
	struct pair pair;

	listen_for(&stranger, &pair);
	stranger.transcript.request.prefix.version++;
	call(&stranger, RDMA_CM_EVENT_REJECTED);
	CHECK_EQ(wire_check_rejection(&stranger.transcript), REASON_VERSION);
	CHECK_EQ(side_collect(&pair.listener), REASON_VERSION);
}

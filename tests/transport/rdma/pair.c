#include "transport/rdma/pair.h"

#include <string.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/thread.h"
#include "transport/rdma/transport.h"

static void side_init(struct side *side, int fd, uint64_t seed, uint64_t peer_seed)
{
	*side = (struct side){ .fd = fd, .seed = seed, .peer_seed = peer_seed };
	side->waiters = sys_map(sizeof(*side->waiters), -1);
	wait_queue_init(side->waiters);
}

void settings_load_once(void)
{
	if (process_id)
		return;
	process_id = getpid();
	config_load();
	CHECK(config.valid);
}

void settings_use_key(void)
{
	settings_load_once();
	config.rdma.key_file = "in memory";
	memset(config.key, 0x5a, sizeof(config.key));
	CHECK_EQ(proof_prepare(), REASON_NONE);
}

void pair_connect(struct pair *pair)
{
	const int listener = net_listen(NET_IPV4);
	const int client = net_connect(NET_IPV4, net_port(listener));
	const int server = net_accept(listener);
	struct flow flow;

	settings_load_once();
	CHECK_EQ(flow_of_socket(&flow, client), 0);
	side_init(&pair->listener, wire_listens(&flow) ? client : server, 1, 2);
	side_init(&pair->dialler, wire_listens(&flow) ? server : client, 2, 1);
	close(listener);
}

enum reason side_try_offer(struct side *side)
{
	struct offer_request request = { .fd = side->fd,
					 .policy = config.policy,
					 .home = home_of_thread(),
					 .waiters = side->waiters };

	CHECK_EQ(flow_of_socket(&request.flow, side->fd), 0);
	return rdma_transport.offer(&request, &side->offer);
}

void side_offer(struct side *side)
{
	CHECK_EQ(side_try_offer(side), REASON_OFFERED);
}

enum reason side_collect(struct side *side)
{
	enum reason reason;

	AWAIT((reason = rdma_transport.collect(side->offer, &side->link)) != REASON_OFFERED);
	return reason;
}

void pair_link(struct pair *pair)
{
	pair_connect(pair);
	pair_offer(pair);
}

void pair_offer(struct pair *pair)
{
	side_offer(&pair->listener);
	side_offer(&pair->dialler);
	CHECK_EQ(side_collect(&pair->dialler), REASON_NONE);
	CHECK_EQ(side_collect(&pair->listener), REASON_NONE);
}

uint64_t side_rx_word(const struct side *side)
{
	side->link->ops->progress(side->link);
	return side->link->rx.control->tail;
}

uint64_t side_tx_word(const struct side *side)
{
	side->link->ops->progress(side->link);
	return side->link->tx.control->tail;
}

void ring_open(const struct side *writer, const struct side *reader)
{
	reader->link->ops->welcome(reader->link);
	AWAIT(side_tx_word(writer) & RING_WELCOME);
	CHECK(writer->link->ops->open(writer->link, 0));
	CHECK(side_rx_word(reader) & RING_OPEN);
}

int side_send(const struct side *side, size_t size)
{
	const struct ring *ring = &side->link->tx;
	const uint64_t position = ring_position(ring->control->tail);
	const size_t offset = position & (ring->size - 1);
	const size_t first = min_size(size, ring->size - offset);

	AWAIT(position + size - ring->control->head <= ring->size ||
	      !(side_tx_word(side) & RING_OPEN));
	if (position + size - ring->control->head > ring->size)
		return -EPIPE;
	pattern_fill(ring->data + offset, first, side->seed, position);
	pattern_fill(ring->data, size - first, side->seed, position + first);
	return side->link->ops->commit(side->link, size);
}

void side_lose_credits(const struct side *side)
{
	struct rc *rc = side_rc(side);

	lock_take(&rc->lock);
	rc->sending.granted -= rc_credits(rc);
	rc->sending.flush_due = true;
	rc_end_shortcuts(rc);
	lock_drop(&rc->lock);
}

size_t side_drain(const struct side *side)
{
	const struct ring *ring = &side->link->rx;
	const uint64_t head = ring->control->head;
	const size_t size = ring_position(side_rx_word(side)) - head;
	const size_t offset = head & (ring->size - 1);
	const size_t first = min_size(size, ring->size - offset);

	CHECK(size <= ring->size);
	pattern_check(ring->data + offset, first, side->peer_seed, head);
	pattern_check(ring->data, size - first, side->peer_seed, head + first);
	ring->control->head = head + size;
	if (size)
		side->link->ops->consumed(side->link, head);
	return size;
}

void side_receive_to(const struct side *side, uint64_t position)
{
	AWAIT((side_drain(side), side->link->rx.control->head >= position));
	CHECK_EQ(side->link->rx.control->head, position);
}

void side_close(struct side *side)
{
	side->link->ops->seal_tx(side->link);
	side->link->ops->seal_rx(side->link);
	side->link->ops->close(side->link);
	side->link = NULL;
}

struct worker_call {
	struct job job;
	void (*function)(struct rc *rc);
	struct rc *rc;
	_Atomic bool is_done;
};

static void make_call(struct job *job)
{
	struct worker_call *call = container_of(job, struct worker_call, job);

	call->function(call->rc);
	call->is_done = true;
}

void side_call_in_worker(const struct side *side, void (*function)(struct rc *rc))
{
	struct worker_call call = { .job.run = make_call,
				    .function = function,
				    .rc = side_rc(side) };

	worker_post(&call.job, 0);
	AWAIT(call.is_done);
}

void side_check_healthy(const struct side *side)
{
	CHECK_EQ(side->link->ended, REASON_NONE);
	CHECK(!side->link->rx_unsettled && !side->link->tx_unsettled);
}

void pair_check_works(const struct pair *pair)
{
	const struct side *sides[] = { &pair->dialler, &pair->listener };

	for (int i = 0; i < 2; i++) {
		const struct side *writer = sides[i], *reader = sides[!i];

		if (!(side_tx_word(writer) & RING_OPEN))
			ring_open(writer, reader);
		CHECK_EQ(side_send(writer, 1000), 0);
		side_receive_to(reader, ring_position(side_tx_word(writer)));
		side_check_healthy(writer);
	}
}

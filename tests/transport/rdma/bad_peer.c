/* One end breaks the rules, through its own queue pair. It may cost that link and no more. */
#include <arpa/inet.h>
#include <string.h>

#include "transport/rdma/pair.h"

static void write_to_peer(struct rc *rc, const void *data, uint32_t size, uint64_t address,
			  uint32_t key)
{
	uint8_t *staging = rc->link.tx.data + rc->link.tx.size - size;
	struct ibv_sge piece = { (uintptr_t)staging, size, rc->queues.mr->lkey };
	struct ibv_send_wr *bad, request = { .sg_list = &piece,
					     .num_sge = 1,
					     .opcode = IBV_WR_RDMA_WRITE,
					     .wr.rdma = { address, key } };

	/* The worker posts too, and a queue pair in a thread domain has no lock of its own. */
	lock_take(&rc->lock);
	memcpy(staging, data, size);
	CHECK_EQ(ibv_post_send(rc->queues.qp.handle, &request, &bad), 0);
	lock_drop(&rc->lock);
}

static void send_note(struct rc *rc)
{
	lock_take(&rc->lock);
	rc_announce(rc, NOTE_WITH_IMM);
	rc_advance(rc);
	lock_drop(&rc->lock);
}

static void expect_end(const struct side *victim, enum reason reason)
{
	const struct ring *rx = &victim->link->rx;

	AWAIT((side_rx_word(victim), victim->link->ended));
	CHECK_EQ(victim->link->ended, reason);
	CHECK(ring_position(rx->control->tail) - rx->control->head <= rx->size);
}

/* Two working links on one completion queue. */
static void set_up(struct pair *pair, struct pair *bystander)
{
	pair_link(pair);
	pair_link(bystander);
	pair_check_works(pair);
}

TEST_IN_C(RcBadPeer, FalseCursorsEndOnlyThatLink)
{
	static const size_t fields[] = { offsetof(struct wire_note, quiet_tail),
					 offsetof(struct wire_note, quiet_head) };
	struct pair pair, bystander;

	pair_link(&bystander);
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
		struct rc *liar;

		pair_link(&pair);
		pair_check_works(&pair);
		liar = side_rc(&pair.dialler);
		*(uint64_t *)((char *)&liar->own + fields[i]) += liar->link.tx.size + 1;
		send_note(liar);
		expect_end(&pair.listener, REASON_PROTOCOL);
	}
	pair_check_works(&bystander);
}

TEST_IN_C(RcBadPeer, NoteThatStaysTornHangsNothing)
{
	struct pair pair, bystander;
	struct wire_note junk;
	struct rc *liar;

	set_up(&pair, &bystander);
	liar = side_rc(&pair.dialler);
	/* Or its next true note would replace the junk. */
	lock_take(&liar->lock);
	liar->connected = false;
	lock_drop(&liar->lock);
	memset(&junk, 0xa5, sizeof(junk));
	write_to_peer(liar, &junk, sizeof(junk),
		      liar->queues.peer.address + 2 * (uint64_t)liar->link.tx.size,
		      liar->queues.peer.key);
	expect_end(&pair.listener, REASON_PROTOCOL);
	pair_check_works(&bystander);
}

TEST_IN_C(RcBadPeer, FalseIntentDoesNotHangASeal)
{
	struct pair pair, bystander;

	set_up(&pair, &bystander);
	rc_expose(&side_rc(&pair.dialler)->queues.scratch->control.probe_area.intent, 12345);
	pair.listener.link->ops->seal_rx(pair.listener.link);
	expect_end(&pair.listener, REASON_PROTOCOL);
	pair_check_works(&bystander);
}

TEST_IN_C(RcBadPeer, CannotReachAnotherLinkEvenWithItsKey)
{
	static const char mark[] = "overwritten";
	struct pair pair, bystander;
	const struct wire_region *other;

	set_up(&pair, &bystander);
	other = &side_rc(&bystander.dialler)->queues.peer;
	write_to_peer(side_rc(&pair.dialler), mark, sizeof(mark), other->address, other->key);
	AWAIT((side_rx_word(&pair.listener), pair.listener.link->ended));
	CHECK(memcmp(bystander.listener.link->rx.data, mark, sizeof(mark)) != 0);
	pair_check_works(&bystander);
}

TEST_IN_C(RcBadPeer, CannotReachTheControlWords)
{
	const uint64_t mark = UINT64_MAX;
	struct pair pair, bystander;
	struct ring_control *control;
	struct rc *liar;

	set_up(&pair, &bystander);
	liar = side_rc(&pair.dialler);
	control = pair.listener.link->rx.control;
	write_to_peer(liar, &mark, sizeof(mark), (uintptr_t)&control->head, liar->queues.peer.key);
	AWAIT((side_rx_word(&pair.listener), pair.listener.link->ended));
	CHECK_EQ(control->head, 1000);
}

TEST_IN_C(RcBadPeer, NewRingsHoldNothingOfOldOnes)
{
	struct pair pair;

	pair_link(&pair);
	pair_check_works(&pair);
	side_close(&pair.dialler);
	side_close(&pair.listener);
	pair_link(&pair);
	for (size_t i = 0; i < pair.listener.link->rx.size; i++)
		CHECK_EQ(pair.listener.link->rx.data[i] | pair.listener.link->tx.data[i], 0);
}

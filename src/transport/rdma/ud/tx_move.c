/*
 * A tx channel passes its destination on to a successor, which is looked up beside it, when its
 * own thread or the receiver's has changed.
 */
#include "base/sys.h"
#include "transport/rdma/ud/ud.h"

#define LOOK_INTERVAL (2 * MILLISECOND)
/* After a move has failed. */
#define MOVE_PAUSE (10 * SECOND)

void tx_channel_look_around(struct ud_tx *tx, uint64_t now)
{
	tx->next_look = now + LOOK_INTERVAL;
	tx->is_crowded |=
		poller_is_crowded(&tx->user.share->poller, &tx->crowding, home_of_thread());
}

static void consider_moving(struct ud_tx *tx)
{
	struct ud_share *share = tx->is_crowded ? ud_share_of(tx->crowding.home) : tx->user.share;

	tx->is_crowded = false;
	if (share && (share != tx->user.share || tx->is_redirected) && clock_now() >= tx->next_move)
		tx_channel_create(&tx->request, share, &tx->successor);
}

/* No datagram goes through the kernel in between, and none is under way on both routes at once. */
static void pass_on(struct ud_tx *tx, struct ud_tx *successor)
{
	bool was_flowing;

	lock_take(&tx->user.share->send_lock);
	was_flowing = tx->flowing;
	tx->is_succeeded = true;
	lock_drop(&tx->user.share->send_lock);
	tx->successor = NULL;
	tx->tx.ops->close(&tx->tx);
	sys_sleep(HEAD_START);
	lock_take(&successor->user.share->send_lock);
	successor->flowing = was_flowing;
	lock_drop(&successor->user.share->send_lock);
}

struct tx_channel *tx_channel_follow(struct tx_channel *base)
{
	struct ud_tx *tx = container_of(base, struct ud_tx, tx), *successor = tx->successor;
	const enum reason state = successor ? base->ops->state(&successor->tx) : REASON_OFFERED;

	if (!successor) {
		consider_moving(tx);
	} else if (!state && !base->ops->state(base)) {
		pass_on(tx, successor);
		return &successor->tx;
	} else if (state && state != REASON_OFFERED) {
		base->ops->close(&successor->tx);
		tx->successor = NULL;
		tx->next_move = clock_now() + MOVE_PAUSE;
	}
	return base;
}

/* What the rendezvous does to a link. */
#include <string.h>

#include "base/sys.h"
#include "transport/rdma/rc/rc.h"

void rc_limit_mtu(struct rc *rc, uint8_t mtu)
{
	rc->queues.mtu_limit = mtu;
}

void rc_open_receives(struct rc *rc)
{
	lock_take(&rc->lock);
	rc_post_receives(rc, 0, rc->queues.receive_depth);
	lock_drop(&rc->lock);
}

void rc_connect(struct rc *rc, const struct endpoint *remote, const struct wire_region *peer,
		const uint8_t *own_nonce, const uint8_t *peer_nonce)
{
	lock_take(&rc->lock);
	memcpy(rc->resume_out.header.nonce, own_nonce, WIRE_NONCE_SIZE);
	memcpy(rc_resume_in(&rc->link)->nonce, peer_nonce, WIRE_NONCE_SIZE);
	rc->remote = *remote;
	rc->queues.peer = *peer;
	rc->sending.granted += peer->receives;
	rc->connected = true;
	lock_drop(&rc->lock);
}

void rc_send_hello(struct rc *rc, const struct wire_hello *hello)
{
	lock_take(&rc->lock);
	rc_post_hello(rc, hello);
	rc_announce(rc, NOTE_NONE);
	rc_advance(rc);
	lock_drop(&rc->lock);
}

const volatile struct wire_hello *rc_peer_hello(const struct rc *rc)
{
	return &rc->queues.scratch->control.hello;
}

struct rc_progress rc_progress(struct rc *rc)
{
	struct rc_progress progress;

	lock_take(&rc->lock);
	progress = (struct rc_progress){ .qp_num = rc->queues.qp.handle->qp_num,
					 .has_memory = rc->link.mapping,
					 .is_connected = rc->connected,
					 .is_broken = load_relaxed(&rc->broken),
					 .hello_has_landed = rc->sending.probes_done };
	lock_drop(&rc->lock);
	return progress;
}

enum reason rc_hand_over(struct rc *rc, struct wait_queue *waiters, struct link **link)
{
	enum reason reason;

	lock_take(&rc->lock);
	reason = load_relaxed(&rc->broken);
	if (!reason && rc->evicting)
		reason = REASON_IDLE;
	if (!reason) {
		rc->collected = true;
		*link = &rc->link;
		rc->link.waiters = waiters;
		sys_call(SYS_madvise, rc->link.mapping, rc->link.mapping_size, MADV_DOFORK);
	}
	lock_drop(&rc->lock);
	return reason;
}

void rc_close(struct rc *rc)
{
	rc_ops.close(&rc->link);
}

/* A group's first sender attaches its UD port for a moment, to see whether the device can. */
#include "transport/ud/mailbox.h"

static __typeof__(ibv_attach_mcast) *real_attach;
static struct tx_channel *speaker;

static int attach_and_overhear(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	const int error = real_attach(qp, gid, lid);

	verbs.attach_mcast = real_attach;
	tx_channel_send(speaker, 0, 10, 0);
	speaker->ops->bypass(speaker);
	return error;
}

TEST_IN_C(UdGroup, WhatASendersProbeOverhearsIsNoLossToALaterMember)
{
	const struct endpoint group = membership_of(endpoint_group(0)).group;
	struct mailbox *mailbox;

	speaker = tx_channel_open(group);
	/* As if that one were in another process. */
	own_port()->can_attach = false;
	real_attach = verbs.attach_mcast;
	verbs.attach_mcast = attach_and_overhear;
	tx_channel_open(group);
	CHECK(verbs.attach_mcast == real_attach);
	tx_channel_send(speaker, 1, 10, 0);
	speaker->ops->bypass(speaker);

	mailbox = mailbox_join(group);
	tx_channel_send(speaker, 2, 10, 0);
	mailbox_expect(mailbox, 2, 10);
	CHECK_EQ(mailbox->lost, 0);
}

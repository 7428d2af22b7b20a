#include <string.h>

#include "base/sys.h"
#include "transport/rdma/ud/port.h"

#define REAP_BATCH 16
#define SENDS_PER_SIGNAL 32
/* The queue holds one less than there are slots. */
#define MOST_IN_FLIGHT (UD_PORT_SEND_DEPTH - 1)
/* A NIC empties its queue within this. A software device needs our processor to do so. */
#define SPIN_TIME (20 * MICROSECOND)
#define NAP (20 * MICROSECOND)

static void reap(struct ud_port *ud_port)
{
	struct ibv_wc entries[REAP_BATCH];
	const int count = ibv_poll_cq(ud_port->send_cq, REAP_BATCH, entries);

	if (count < 0)
		ud_port_fail(ud_port, "polling gave", count);
	for (int i = 0; i < count; i++) {
		if (entries[i].status)
			ud_port_fail(ud_port, "a send ended with status", (int)entries[i].status);
		else
			ud_port->completed = entries[i].wr_id;
	}
}

static ALWAYS_INLINE void push(struct ud_port *ud_port, bool signals)
{
	struct ibv_send_wr *last, *refused;
	int error;

	if (ud_port->queued == ud_port->posted || load_acquire(&ud_port->failed))
		return;
	last = &ud_port->requests[(ud_port->queued - 1) % UD_PORT_SEND_DEPTH];
	last->next = NULL;
	if (signals || ud_port->queued - ud_port->signalled >= SENDS_PER_SIGNAL) {
		last->send_flags |= IBV_SEND_SIGNALED;
		ud_port->signalled = ud_port->queued;
	}
	error = verbs_post_send(ud_port->qp.handle,
				&ud_port->requests[ud_port->posted % UD_PORT_SEND_DEPTH], &refused);
	if (error) {
		ud_port_fail(ud_port, "posting gave error", error);
		return;
	}
	ud_port->posted = ud_port->queued;
	/*
	 * Afterwards, so that it delays no datagram, and every time, since a failure always has a
	 * completion.
	 */
	reap(ud_port);
}

void ud_port_push(struct ud_port *ud_port)
{
	push(ud_port, false);
}

/* False if the UD port has failed. */
static NOINLINE bool await_completed(struct ud_port *ud_port, uint64_t count)
{
	uint64_t start = 0;

	while (ud_port->completed < count && !load_acquire(&ud_port->failed)) {
		const uint64_t now = clock_now(), before = ud_port->completed;

		reap(ud_port);
		if (!start || ud_port->completed != before)
			start = now;
		else if (now - start > rdma_timeout())
			ud_port_fail(ud_port, "sends that did not end:",
				     (int)(ud_port->posted - ud_port->completed));
		else if (now - start > SPIN_TIME)
			sys_sleep(NAP);
	}
	return !load_acquire(&ud_port->failed);
}

void ud_port_flush(struct ud_port *ud_port)
{
	await_completed(ud_port, ud_port->signalled);
}

void ud_port_prepare_sends(struct ud_port *ud_port)
{
	for (uint32_t i = 0; i < UD_PORT_SEND_DEPTH; i++) {
		ud_port->pieces[i] = (struct ibv_sge){ .addr = (uintptr_t)ud_port_slot(ud_port, i),
						       .lkey = ud_port->mr->lkey };
		ud_port->requests[i] = (struct ibv_send_wr){ .sg_list = &ud_port->pieces[i],
							     .num_sge = 1,
							     .opcode = IBV_WR_SEND,
							     .wr.ud.remote_qkey = RDMA_UDP_QKEY };
	}
}

/* Chains a request for a packet of that size. Returns the buffer to fill, or NULL on failure. */
static ALWAYS_INLINE uint8_t *chain(struct ud_port *ud_port, const struct target *target,
				    size_t size)
{
	const uint64_t index = ud_port->queued % UD_PORT_SEND_DEPTH;
	struct ibv_send_wr *request = &ud_port->requests[index];

	/* In halves, so that the device has work while the next half is filled. */
	if (unlikely(ud_port->queued - ud_port->posted >= UD_PORT_SEND_DEPTH / 2))
		ud_port_push(ud_port);
	if (unlikely(ud_port->queued - ud_port->completed >= MOST_IN_FLIGHT) &&
	    !await_completed(ud_port, ud_port->queued + 1 - MOST_IN_FLIGHT))
		return NULL;
	ud_port->pieces[index].length = (uint32_t)size;
	request->wr_id = ++ud_port->queued;
	request->next = &ud_port->requests[(index + 1) % UD_PORT_SEND_DEPTH];
	request->send_flags = size <= ud_port->qp.inline_size ? IBV_SEND_INLINE : 0;
	request->wr.ud.ah = target->ah;
	request->wr.ud.remote_qpn = target->qp_num;
	return ud_port_slot(ud_port, index);
}

/* Returns the place for the fragment's bytes, or NULL on failure. */
static ALWAYS_INLINE uint8_t *chain_fragment(struct ud_port *ud_port, const struct target *target,
					     const struct ud_front *front,
					     const struct datagram *datagram, uint16_t index,
					     size_t size)
{
	const size_t start = target->mtu - front->header.stride;
	struct ud_front *slot = (void *)chain(ud_port, target, start + size);

	if (unlikely(!slot))
		return NULL;
	*slot = *front;
	slot->header.size = (uint16_t)datagram->size;
	slot->header.index = index;
	slot->header.gap = datagram->gap;
	slot->header.flags = datagram->flags;
	slot->header.traffic_class = datagram->traffic_class;
	return (uint8_t *)slot + start;
}

bool ud_port_queue(struct ud_port *ud_port, const struct target *target,
		   const struct ud_front *front, const struct datagram *datagram)
{
	struct datagram rest = *datagram;
	uint16_t index = 0;

	do {
		const size_t size = min_size(rest.size, front->header.stride);
		uint8_t *bytes = chain_fragment(ud_port, target, front, datagram, index++, size);

		if (!bytes)
			return false;
		datagram_take(&rest, bytes, size);
	} while (rest.size);
	return true;
}

bool ud_port_send(struct ud_port *ud_port, const struct target *target,
		  const struct ud_front *front, const struct datagram *datagram)
{
	const size_t size = datagram->size;

	if (likely(size - 1 < front->header.stride && !datagram->offset &&
		   size <= datagram->parts->iov_len)) {
		uint8_t *bytes = chain_fragment(ud_port, target, front, datagram, 0, size);

		if (unlikely(!bytes))
			return false;
		memcpy(bytes, datagram->parts->iov_base, size);
	} else if (!ud_port_queue(ud_port, target, front, datagram)) {
		return false;
	}
	push(ud_port, false);
	return ud_port->posted == ud_port->queued;
}

void ud_port_tell(struct ud_port *ud_port, const struct target *target,
		  const struct ud_header *header, bool padded)
{
	const size_t size = padded ? target->mtu : sizeof(*header);
	uint8_t *slot = chain(ud_port, target, size);

	if (!slot)
		return;
	memset(slot, 0, size);
	memcpy(slot, header, sizeof(*header));
	push(ud_port, true);
}

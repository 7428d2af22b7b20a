#include <string.h>

#include "base/sys.h"
#include "transport/rdma/ud/port.h"

#define REAP_BATCH 16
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

void ud_port_push(struct ud_port *ud_port)
{
	struct ibv_send_wr *last, *refused;
	int error;

	if (ud_port->queued == ud_port->posted || load_acquire(&ud_port->failed))
		return;
	last = &ud_port->requests[(ud_port->queued - 1) % UD_PORT_SEND_DEPTH];
	last->next = NULL;
	last->send_flags |= IBV_SEND_SIGNALED;
	error = verbs_post_send(ud_port->qp,
				&ud_port->requests[ud_port->posted % UD_PORT_SEND_DEPTH], &refused);
	if (error) {
		ud_port_fail(ud_port, "posting gave error", error);
		return;
	}
	ud_port->posted = ud_port->queued;
	/*
	 * Afterwards, so that it delays no datagram, and every time, so that a failure shows soon.
	 */
	reap(ud_port);
}

/* False if the UD port has failed. */
static bool await_completed(struct ud_port *ud_port, uint64_t count)
{
	uint64_t start = 0;

	while (ud_port->completed < count && !load_acquire(&ud_port->failed)) {
		const uint64_t now = clock_now(), before = ud_port->completed;

		ud_port_push(ud_port);
		reap(ud_port);
		if (!start || ud_port->completed != before)
			start = now;
		else if (now - start > config.rdma.timeout)
			ud_port_fail(ud_port, "sends that did not end:",
				     (int)(ud_port->posted - ud_port->completed));
		else if (now - start > SPIN_TIME)
			sys_sleep(NAP);
	}
	return !load_acquire(&ud_port->failed);
}

void ud_port_flush(struct ud_port *ud_port)
{
	await_completed(ud_port, ud_port->posted);
}

/* Chains a request for a packet of that size. Returns the buffer to fill, or NULL on failure. */
static uint8_t *chain(struct ud_port *ud_port, const struct target *target, size_t size)
{
	const uint64_t index = ud_port->queued % UD_PORT_SEND_DEPTH;
	uint8_t *slot = ud_port_slot(ud_port, index);

	/* In halves, so that the device has work while the next half is filled. */
	if (ud_port->queued - ud_port->posted >= UD_PORT_SEND_DEPTH / 2)
		ud_port_push(ud_port);
	if (!await_completed(ud_port,
			     max_u64(ud_port->queued + 1, UD_PORT_SEND_DEPTH) - UD_PORT_SEND_DEPTH))
		return NULL;
	ud_port->pieces[index] =
		(struct ibv_sge){ (uintptr_t)slot, (uint32_t)size, ud_port->mr->lkey };
	ud_port->requests[index] =
		(struct ibv_send_wr){ .wr_id = ++ud_port->queued,
				      .next = &ud_port->requests[(index + 1) % UD_PORT_SEND_DEPTH],
				      .sg_list = &ud_port->pieces[index],
				      .num_sge = 1,
				      .opcode = IBV_WR_SEND,
				      .send_flags =
					      size <= ud_port->inline_size ? IBV_SEND_INLINE : 0,
				      .wr.ud = { target->ah, target->qp_num, RDMA_UDP_QKEY } };
	return slot;
}

bool ud_port_queue(struct ud_port *ud_port, const struct target *target, struct ud_header header,
		   const struct ud_group *group, const struct datagram *datagram)
{
	const size_t start = sizeof(header) + (group ? sizeof(*group) : 0);
	struct datagram rest = *datagram;

	header.size = (uint16_t)datagram->size;
	header.flags = datagram->flags;
	header.traffic_class = datagram->traffic_class;
	header.gap = datagram->gap;
	header.stride = (uint16_t)(target->mtu - start);
	header.index = 0;
	do {
		const size_t size = min_size(rest.size, header.stride);
		uint8_t *slot = chain(ud_port, target, start + size);

		if (!slot)
			return false;
		memcpy(slot, &header, sizeof(header));
		if (group)
			memcpy(slot + sizeof(header), group, sizeof(*group));
		datagram_take(&rest, slot + start, size);
		header.index++;
	} while (rest.size);
	return true;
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
	ud_port_push(ud_port);
}

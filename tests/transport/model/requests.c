/* What the device does with work requests, and what its completions say. */
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>

#include "transport/model/internal.h"

#define SIGNALS \
	(sizeof(((struct object *)NULL)->signalled) / sizeof(*((struct object *)NULL)->signalled))
#define LONGEST_CHAIN 256
/* Time for the peer to act on what it has seen so far. */
#define LATENESS_NS 1000000

static struct ibv_context_ops real;

static uint32_t size_of(const struct ibv_send_wr *request)
{
	return request->num_sge ? request->sg_list->length : 0;
}

static int post_piece(struct ibv_qp *qp, const struct loose_write *write, const void *bytes)
{
	struct ibv_sge piece = { (uintptr_t)bytes,
				 write->size < REAL_INLINE_SIZE ? write->size : REAL_INLINE_SIZE,
				 0 };
	struct ibv_send_wr *refused, request = { .sg_list = &piece,
						 .num_sge = 1,
						 .opcode = IBV_WR_RDMA_WRITE,
						 .send_flags = IBV_SEND_INLINE,
						 .wr.rdma = { write->address, write->key } };

	return real.post_send(qp, &request, &refused);
}

/*
 * Verbs let a write be placed after a later write, unless a completion, a fence behind a read, or a
 * request that takes a receive lies between them. One that merely continues it shows nothing.
 */
static bool overtakes(const struct object *object, const struct ibv_send_wr *request)
{
	const struct loose_write *loose = &object->loose;

	return request->opcode == IBV_WR_RDMA_WRITE && !(request->send_flags & IBV_SEND_FENCE) &&
	       loose->number > object->proven &&
	       request->wr.rdma.remote_addr != loose->address + loose->size;
}

/* The earlier write has left already, so its start is undone, and then done again. */
static int post_ahead(struct object *object, struct ibv_send_wr *request)
{
	static const uint8_t zeroes[REAL_INLINE_SIZE];
	struct ibv_send_wr *refused;
	int error = post_piece(object->qp, &object->loose, zeroes);

	model.counts.overtaken_writes++;
	if (!error)
		error = real.post_send(object->qp, request, &refused);
	nanosleep(&(struct timespec){ 0, LATENESS_NS }, NULL);
	return error ? error : post_piece(object->qp, &object->loose, object->loose.start);
}

static void note_placement(struct object *object, const struct ibv_send_wr *request)
{
	struct loose_write *loose = &object->loose;

	if (request->opcode == IBV_WR_RDMA_READ)
		return;
	loose->number =
		request->opcode == IBV_WR_RDMA_WRITE && size_of(request) ? object->posted : 0;
	if (!loose->number)
		return;
	loose->address = request->wr.rdma.remote_addr;
	loose->key = request->wr.rdma.rkey;
	loose->size = size_of(request);
	memcpy(loose->start, (const void *)(uintptr_t)request->sg_list->addr,
	       loose->size < REAL_INLINE_SIZE ? loose->size : REAL_INLINE_SIZE);
}

/* Makes of it what the lab's device can take. Returns an errno if the modelled one would not. */
static int admit(struct object *object, struct ibv_send_wr *request)
{
	const unsigned int flags = request->send_flags;

	if (object->posted - object->completed >= object->send_depth ||
	    (flags & IBV_SEND_INLINE && size_of(request) > object->inline_size))
		return ENOMEM;
	object->posted++;
	model.counts.requests++;
	model.counts.reads += request->opcode == IBV_WR_RDMA_READ;
	model.counts.fences += (flags & IBV_SEND_FENCE) != 0;
	model.counts.signals += (flags & IBV_SEND_SIGNALED) != 0;
	model.counts.inlined += (flags & IBV_SEND_INLINE) != 0;
	if (flags & IBV_SEND_SIGNALED) {
		object->signalled[object->signals_posted % SIGNALS].number = object->posted;
		object->signalled[object->signals_posted % SIGNALS].is_read =
			request->opcode == IBV_WR_RDMA_READ;
		object->signals_posted++;
	}
	if (size_of(request) > REAL_INLINE_SIZE)
		request->send_flags &= ~(unsigned int)IBV_SEND_INLINE;
	if (model.profile->ignores_fence_on_write && request->opcode != IBV_WR_SEND)
		request->send_flags &= ~(unsigned int)IBV_SEND_FENCE;
	return 0;
}

/* Objects in a thread domain have no lock: see ibv_alloc_td(3). */
static struct object *begin_post(struct ibv_qp *qp)
{
	struct object *object = object_of(qp);

	if (object->in_thread_domain && atomic_exchange(&object->is_posting, true))
		model_fail("two threads posted at once within a thread domain");
	return object;
}

static int post_chain(struct object *object, struct ibv_send_wr *first,
		      struct ibv_send_wr **refused)
{
	struct ibv_send_wr chain[LONGEST_CHAIN], *bad = NULL;
	size_t count = 0;
	int error = 0;

	for (*refused = first; *refused && !error; *refused = (*refused)->next, count++) {
		chain[count] = **refused;
		chain[count].next = (*refused)->next ? &chain[count + 1] : NULL;
		error = count + 1 < LONGEST_CHAIN ? admit(object, &chain[count]) : ENOMEM;
	}
	if (error || !count)
		model_fail("a request was too long to inline, or the queue was full");
	if (object->qp->qp_type != IBV_QPT_RC)
		return real.post_send(object->qp, chain, &bad);
	error = overtakes(object, chain) ? post_ahead(object, chain)
					 : real.post_send(object->qp, chain, &bad);
	note_placement(object, &chain[count - 1]);
	*refused = bad ? first : NULL;
	return error;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	struct object *object = begin_post(qp);
	const int error = post_chain(object, first, refused);

	model.counts.posts++;
	model.counts.shared_doorbell_posts += object->shares_doorbell;
	object->is_posting = false;
	return error;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	struct object *object = begin_post(qp);
	const int error = real.post_recv(qp, first, refused);

	object->is_posting = false;
	return error;
}

/* On iWARP a completed write has only reached the local TCP stack. */
static void note_completion(struct object *sender)
{
	const uint64_t index = sender->signals_polled++ % SIGNALS;

	sender->completed = sender->signalled[index].number;
	if (!model.profile->iwarp || sender->signalled[index].is_read)
		sender->proven = sender->completed;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
	const int count = real.poll_cq(cq, room, entries);

	for (struct ibv_wc *entry = entries; entry < entries + count; entry++) {
		if (entry->status != IBV_WC_SUCCESS)
			continue;
		if (!(entry->opcode & IBV_WC_RECV) && object_of(cq)->sender)
			note_completion(object_of(cq)->sender);
		if (!(entry->wc_flags & IBV_WC_GRH))
			continue;
		entry->sl = model.profile->packet_type ? model.profile->packet_type : entry->sl;
		/* The lab's numbers have no upper bits to lose, so it gets a wrong one instead. */
		entry->src_qp ^= model.profile->garbles_source_qp ? 0x80000 : 0;
	}
	return count;
}

void requests_take_over(struct ibv_context *context)
{
	real = context->ops;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
	context->ops.poll_cq = poll_cq;
}

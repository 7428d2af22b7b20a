/* A link's rings without their transport, kept until the bytes in them have been read. */
#include "ring/memory.h"
#include "session/ring_pool.h"
#include "tcp/internal.h"

static struct ring_control closed;

static void consumed(struct link *link, uint64_t old_head)
{
	(void)old_head;
	if (!link->former_ops)
		stream_restore_linger(container_of(link, struct stream, remnant));
}

static void seal_rx(struct link *link)
{
	ring_close(&link->rx);
}

static ssize_t settle_rx(struct link *link, int fd)
{
	return link->former_ops->settle_rx(link, fd);
}

static void tend(struct link *link, int fd)
{
	/* Not after a reset, which the kernel has yet to report itself. */
	if (link_has_unread(link) && sys_has_fin(fd, false))
		link_judge_fin(link, fd);
	link->awaits_reader = link_has_unread(link);
}

static void unmap(struct link *link)
{
	if (link->block)
		ring_block_put(link->block);
	else
		memory_unmap(link->mapping, link->mapping_size);
	for (enum direction direction = RX; direction <= TX; direction++)
		if (link->apart[direction].iov_len)
			memory_unmap(link->apart[direction].iov_base,
				     link->apart[direction].iov_len);
}

static const struct link_ops remnant_ops = {
	.consumed = consumed,
	.seal_rx = seal_rx,
	.settle_rx = settle_rx,
	.kernel_readable = link_judge_fin,
	.tend = tend,
	.close = unmap,
};

static void take_over(struct stream *stream, char *mapping, const struct iovec apart[2],
		      enum reason reason)
{
	const struct link *link = stream->link;
	const char *old = link->mapping;
	void *data = apart[RX].iov_len ? apart[RX].iov_base
				       : mapping + ((const char *)link->rx.data - old);
	void *shared_tx = link->shared_tx ? mapping + ((const char *)link->shared_tx - old) : NULL;

	stream->remnant = (struct link){
		.ops = &remnant_ops,
		.former_ops = link->ops,
		.rx = { (void *)(mapping + ((const char *)link->rx.control - old)), data,
			link->rx.size },
		.tx = { .control = &closed },
		.shared_tx = shared_tx,
		.abandoned = link->abandoned,
		.reset_given = link->reset_given,
		.path = link->path,
		.ended = (uint8_t)reason,
		.rx_unsettled = link->rx_unsettled,
		.mapping = mapping,
		.mapping_size = link->mapping_size,
		.apart = { apart[RX], apart[TX] },
		.block = link->block,
	};
	stream->link = &stream->remnant;
	stream->side[TX].settling = false;
}

bool remnant_replace(struct stream *stream, enum reason reason)
{
	struct link *link = stream->link;
	struct iovec apart[2] = { [RX] = link->apart[RX] };
	char *mapping;

	if (link == &stream->remnant)
		return true;
	/* The same pages, not a copy: forked children may share the read cursor. */
	mapping = link->block ? link->mapping : memory_map_again(link->mapping, link->mapping_size);
	if (!mapping)
		return false;
	if (apart[RX].iov_len &&
	    !(apart[RX].iov_base = memory_map_again(apart[RX].iov_base, apart[RX].iov_len))) {
		memory_unmap(mapping, link->mapping_size);
		return false;
	}
	if (link->block)
		ring_block_hold(link->block);
	link->is_outlived = true;
	take_over(stream, mapping, apart, reason);
	link->ops->close(link);
	return true;
}

void remnant_inherit(struct stream *stream)
{
	if (stream->link != &stream->remnant)
		take_over(stream, stream->link->mapping, stream->link->apart, REASON_SHARED);
}

void remnant_create(struct stream *stream, struct ring_control *control, uint32_t size)
{
	stream->remnant = (struct link){
		.ops = &remnant_ops,
		.rx = { control, (uint8_t *)(control + 1), size },
		.tx = { .control = &closed },
		.ended = REASON_HANDED_OFF,
		.mapping = control,
		.mapping_size = sizeof(*control) + size,
	};
	stream->link = &stream->remnant;
}

/* Adds what the rings have carried to the kernel's description of a connection. */
#include <linux/tcp.h>

#include "tcp/internal.h"

uint64_t stream_ring_arrivals(const struct stream *stream)
{
	const struct link *link = stream->link;

	return stream->side[RX].earlier_bytes +
	       (link ? ring_position(load_acquire(&link->rx.control->tail)) : 0);
}

static void lower_age(uint32_t *milliseconds, uint64_t time, uint64_t now)
{
	/* A spin goes by the exact clock, which is ahead of the coarse one. */
	if (time)
		*milliseconds =
			(uint32_t)min_u64(*milliseconds, (now - min_u64(time, now)) / MILLISECOND);
}

void stream_complete_info(struct stream *stream, struct tcp_info *info)
{
	struct stream_side *rx = &stream->side[RX];
	const struct stream_side *tx = &stream->side[TX];
	uint64_t now, sent, arrived;

	stream_lock(stream);
	now = clock_coarse();
	if (stream->link)
		link_progress(stream->link);
	sent = tx->earlier_bytes + tx->position;
	arrived = stream_ring_arrivals(stream);
	/* Nothing records when unread bytes came, so they count from when they are first seen. */
	if (arrived != rx->reported_bytes && stream_ring_unread(stream))
		rx->last_active = now;
	rx->reported_bytes = arrived;
	info->tcpi_bytes_sent += sent;
	info->tcpi_bytes_acked += sent;
	info->tcpi_bytes_received += arrived;
	lower_age(&info->tcpi_last_data_sent, tx->last_active, now);
	lower_age(&info->tcpi_last_data_recv, rx->last_active, now);
	lower_age(&info->tcpi_last_ack_recv, max_u64(rx->last_active, tx->last_active), now);
	stream_unlock(stream);
}

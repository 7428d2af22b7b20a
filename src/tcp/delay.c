/* Finds how long a stream's bytes waited before they were read. In doubt that errs low. */
#include <linux/tcp.h>

#include "base/sys.h"
#include "tcp/internal.h"

/*
 * The marks tell of the last few sends. For a reader that is further behind, a stamp on the first
 * byte after an earlier look does.
 */
static uint64_t ring_arrival(const struct stream *stream, size_t size)
{
	struct ring_control *control = stream->link->rx.control;
	const uint64_t head = load_relaxed(&control->head);
	const int mark = ring_find_mark(control, head + 1);
	uint64_t arrival = mark < 0 ? FOREVER : load_relaxed(&control->marks[mark].time);

	if (load_relaxed(&control->stamp_position) - head < size && load_relaxed(&control->stamp))
		arrival = min_u64(arrival, load_relaxed(&control->stamp));
	if (load_relaxed(&control->stamp_wanted) < head + size)
		store_relaxed(&control->stamp_wanted, stream->side[RX].position);
	return arrival == FOREVER ? 0 : arrival;
}

/* The kernel knows only when the latest bytes came, and only to a tick of its clock. */
static uint64_t kernel_arrival(const struct stream *stream)
{
	struct tcp_info info = { 0 };
	struct timespec resolution = { 0 };
	uint64_t age, tick;

	sys_getsockopt(stream_fd(stream), IPPROTO_TCP, TCP_INFO, &info, sizeof(info));
	age = info.tcpi_last_data_recv * MILLISECOND;
	if (age)
		sys_call(SYS_clock_getres, CLOCK_MONOTONIC_COARSE, &resolution);
	tick = clock_from_timespec(&resolution);
	return tick && age > tick ? clock_wall() - (age - tick) : 0;
}

void stream_time_read(struct stream *stream, bool by_ring, size_t size)
{
	stats_count_delay(stream->stats,
			  by_ring ? ring_arrival(stream, size) : kernel_arrival(stream));
}

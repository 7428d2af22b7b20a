/* From the outcomes of trials to figures and ratios. */
#include <string.h>

#include "plan.h"

/* Near and far cores differ about fourfold. */
#define LIKE_DISTANCE 1.4

static void add_paths(struct series *series, const struct outcome ends[2])
{
	const uint64_t fast_idle_sockets = ends[END_CLIENT].fast_idle_sockets;

	for (size_t end = END_CLIENT; end <= END_SERVER; end++) {
		const struct outcome *outcome = &ends[end];

		series->bytes += outcome->bytes;
		series->fast_bytes += min_u64(outcome->fast_bytes, outcome->bytes);
		series->handled_bytes += outcome->handled_bytes;
		series->in_place_bytes += min_u64(outcome->in_place_bytes, outcome->handled_bytes);
		if (outcome->path != PATH_KERNEL)
			series->path = (enum path)outcome->path;
		else
			memcpy(series->reasons[end], outcome->reason, sizeof(outcome->reason));
	}
	if (!series->rounds || fast_idle_sockets < series->fast_idle_sockets)
		series->fast_idle_sockets = fast_idle_sockets;
}

void series_add(struct series *series, const struct trial *trial, const struct outcome ends[2],
		const struct histogram *histogram)
{
	const struct outcome *client = &ends[END_CLIENT], *server = &ends[END_SERVER];
	/* RDMA writes pass the floor's server by, so its client counts their completions. */
	const struct outcome *counter = trial->side == SIDE_FLOOR ? client : server;
	double *figure = &series->figures[series->rounds];

	if (test_is_timed(trial->test)) {
		*figure = histogram_quantile(histogram, 0.5) / 2;
		histogram_merge(&series->histogram, histogram);
		series->lost += client->unanswered;
	} else {
		*figure = (double)counter->received * SECOND / (double)counter->elapsed;
		series->lost += client->sent - min_u64(counter->received, client->sent);
	}
	series->sent += client->sent;
	series->cpu_times[series->rounds] = ((double)client->cpu_time + (double)server->cpu_time) /
					    (double)max_u64(counter->received, 1);
	series->send_times[series->rounds] =
		(double)client->send_time / (double)max_u64(client->sent, 1);
	series->distances[series->rounds] = (double)client->distance;
	add_paths(series, ends);
	series->rounds++;
}

double series_figure(const struct series *series)
{
	return figures_median(series->figures, series->rounds);
}

double series_cpu_time(const struct series *series)
{
	return figures_median(series->cpu_times, series->rounds);
}

double series_send_time(const struct series *series)
{
	return figures_median(series->send_times, series->rounds);
}

double series_distance(const struct series *series)
{
	return figures_median(series->distances, series->rounds);
}

double series_quantile(const struct series *series, double share)
{
	const struct histogram *histogram = &series->histogram;

	return (share < 1 ? histogram_quantile(histogram, share) : (double)histogram->max) / 2;
}

double row_speed_ratio(const struct row *row, enum side side, enum side other)
{
	const bool less_is_faster = test_is_timed(row->test);
	const struct series *above = &row->sides[less_is_faster ? other : side];
	const struct series *below = &row->sides[less_is_faster ? side : other];

	return figures_ratio(above->figures, below->figures,
			     min_size(above->rounds, below->rounds));
}

double row_added_time(const struct row *row, enum side side)
{
	const struct series *series = &row->sides[side];
	double added[MAX_ROUNDS];

	for (size_t round = 0; round < series->rounds; round++)
		added[round] = series->figures[round] - row->sides[SIDE_SHUNT].figures[round];
	return figures_median(added, series->rounds);
}

/* The figure of the nearest round in time that has such a distance, or 0. */
static double find_like(const struct series *series, size_t round, double distance)
{
	for (size_t turn = 0; turn < 2 * series->rounds; turn++) {
		const size_t other = turn % 2 ? round - (turn + 1) / 2 : round + turn / 2;

		if (other < series->rounds && series->distances[other] < LIKE_DISTANCE * distance &&
		    distance < LIKE_DISTANCE * series->distances[other])
			return series->figures[other];
	}
	return 0;
}

double row_times_ring(const struct row *row, enum side side)
{
	const struct series *series = &row->sides[side];
	double ring[MAX_ROUNDS];

	for (size_t round = 0; round < series->rounds; round++)
		ring[round] = find_like(&row->sides[SIDE_RING], round, series->distances[round]);
	return figures_ratio(series->figures, ring, series->rounds);
}

/* What a run is to measure, and what it found. */
#pragma once

#include "../figures.h"
#include "histogram.h"
#include "stats/reason.h"
#include "trial.h"

#define MAX_ROUNDS 100

enum end {
	END_CLIENT,
	END_SERVER
};

/* One side of a row, through all rounds. */
struct series {
	size_t rounds;
	/* The median in nanoseconds for a test that is timed; otherwise so many a second. */
	double figures[MAX_ROUNDS];
	/* Nanoseconds at both ends together, for each message or connection. */
	double cpu_times[MAX_ROUNDS];
	double send_times[MAX_ROUNDS]; /* likewise, of a feed's sender alone */
	double distances[MAX_ROUNDS];  /* between the CPUs at the time, or 0 */
	struct histogram histogram;
	uint64_t sent, lost;
	uint64_t bytes, fast_bytes;
	uint64_t handled_bytes, in_place_bytes;
	enum path path;
	/* Why each end was last on the kernel; empty if it never was. */
	char reasons[2][sizeof(((struct outcome *)NULL)->reason)];
	uint64_t fast_idle_sockets; /* in the round with the fewest */
};

struct row {
	enum test test;
	enum protocol protocol;
	uint64_t size;
	size_t members;
	bool is_segmented;
	enum reader reader;
	struct series sides[SIDE_COUNT];
};

struct plan {
	struct row *rows;
	size_t row_count;
	uint64_t time, rounds, idle_sockets;
	int cpus[2];	  /* by end */
	const char *host; /* NULL when both ends are here */
	uint16_t port;
	/* Why there is no floor; empty if there is one. */
	struct message no_floor;
	struct message no_veth; /* likewise, for TEST_PLAIN */
};

/* Fills in the rows. Exits if a trial fails. */
void plan_run(struct plan *plan);
void plan_print(const struct plan *plan);
void plan_print_json(const struct plan *plan);

void series_add(struct series *series, const struct trial *trial, const struct outcome ends[2],
		const struct histogram *histogram);
/* These are medians over the rounds. */
double series_figure(const struct series *series);
double series_cpu_time(const struct series *series);
double series_send_time(const struct series *series);
/* How many times faster the side was than the other, round by round. 0 without both. */
double row_speed_ratio(const struct row *row, enum side side, enum side other);
/* How many nanoseconds longer the side took than SIDE_SHUNT, round by round. */
double row_added_time(const struct row *row, enum side side);
/* Its time over the bare ring's, in rounds when the CPUs were about as far apart. 0 with none. */
double row_times_ring(const struct row *row, enum side side);
double series_distance(const struct series *series);
/* One way, over the samples of all rounds. */
double series_quantile(const struct series *series, double share);

static inline bool series_is_all_fast(const struct series *series)
{
	return series->fast_bytes && series->fast_bytes >= series->bytes;
}

static inline double series_in_place_share(const struct series *series)
{
	return (double)series->in_place_bytes / (double)max_u64(series->handled_bytes, 1);
}

/* Such as "TCP 64 B". */
struct message row_title(const struct row *row);
const char *side_title(enum side side);
void rows_print_notes(const struct plan *plan, const struct row *rows, size_t count);
void plan_print_drift(const struct plan *plan);
void row_print_histogram(const struct row *row);

static inline struct message format_time(double nanoseconds)
{
	return format_amount(nanoseconds, "ns");
}

/* One line on stderr that is rewritten in place, if that is a terminal. */
void progress_show(size_t done, size_t total, const char *text);
void progress_clear(void);

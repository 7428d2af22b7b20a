/* Many connections, too little locked memory for them all, and little time between signals. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include "transport/rdma/hosts/hosts.h"

#define BATCH 10

/* A few at a time, since making a link takes long under emulation. */
static void upgrade_batch(const struct end *ends, size_t count, bool all_must_be_fast)
{
	while (hosts_ping_all(ends, count) < count) {
		bool short_of_memory = false;

		for (size_t i = 0; i < count; i++)
			short_of_memory |=
				!strcmp(status_of(ends[i].fd).reason, "no_locked_memory");
		short_of_memory |= hosts_trade(short_of_memory) != 0;
		if (short_of_memory && !all_must_be_fast)
			break;
		usleep(20000);
	}
}

static void connect_batch(struct end *ends, size_t count, bool all_must_be_fast)
{
	for (size_t i = 0; i < count; i++)
		ends[i] = hosts_connect();
	upgrade_batch(ends, count, all_must_be_fast);
}

TEST_IN_C(Limits, OrdinaryUserGetsAHundredFastAndIdleOnesGiveWay)
{
	const struct rlimit limit = { 8 * MIB, 8 * MIB };
	static struct end ends[260];
	const size_t count = sizeof(ends) / sizeof(*ends);
	struct end late;
	size_t fast;

	case_restart_with("SHUNT_UPGRADE_AFTER_CALLS=0", NULL);
	hosts_begin();
	MUST(setrlimit(RLIMIT_MEMLOCK, &limit));
	MUST(setuid(NOBODY));
	for (size_t first = 0; first < count; first += BATCH)
		connect_batch(ends + first, BATCH, false);
	/* In a slow first round, each link that comes back turns out the next in line. */
	while ((fast = hosts_ping_all(ends, count)) < 100)
		usleep(20000);
	printf("%zu of %zu connections are fast\n", fast, count);
	CHECK(fast < count);
	CHECK((size_t)process_status("VmPin") * KIB > 7 * MIB);
	late = hosts_connect_fast();
	hosts_exchange(&late, 64 * KIB);
	hosts_ping_all(ends, count);
	hosts_end();
}

static volatile sig_atomic_t ticks;

static void count_tick(int number)
{
	(void)number;
	ticks = ticks + 1;
}

/* As under a profiler. */
TEST_IN_C(Limits, FrequentSignalsKeepNoConnectionOnTheKernel)
{
	const struct sigaction action = { .sa_handler = count_tick, .sa_flags = SA_RESTART };
	const struct itimerval timer = { { 0, 2000 }, { 0, 2000 } };
	struct end ends[BATCH];

	hosts_begin();
	MUST(sigaction(SIGALRM, &action, NULL));
	MUST(setitimer(ITIMER_REAL, &timer, NULL));
	connect_batch(ends, BATCH, true);
	MUST(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
	CHECK(ticks);
	hosts_end();
}

/* SHUNT_TEST_CONNECTIONS=1000 makes this the measure of scale. */
TEST_IN_C(Limits, ManyConnectionsAllTurnFastAndLeaveNothingBehind)
{
	const size_t count = test_number("SHUNT_TEST_CONNECTIONS", 30);
	struct end *ends;

	case_restart_with("SHUNT_UPGRADE_AFTER_CALLS=0", NULL);
	hosts_begin();
	ends = calloc(count, sizeof(*ends));
	CHECK(ends && count % BATCH == 0);
	for (size_t first = 0; first < count; first += BATCH)
		connect_batch(ends + first, BATCH, true);
	for (size_t first = 0; first < count; first += BATCH)
		CHECK_EQ(hosts_ping_all(ends + first, BATCH), BATCH);
	printf("%zu fast connections lock %ld KiB\n", count, process_status("VmPin"));
	/* This can take the emulated link longer than rdma.timeout, but all must come back. */
	printf("%zu are fast after a ping on all at once\n", hosts_ping_all(ends, count));
	for (size_t first = 0; first < count; first += BATCH)
		upgrade_batch(ends + first, BATCH, true);
	for (size_t i = 0; i < count; i++)
		end_close(&ends[i]);
	AWAIT(process_status("VmPin") == 0);
	free(ends);
	hosts_end();
}

/* What a fast port needs of the transport, by counts that do not depend on the lab's speed. */
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "transport/model/cases.h"

#define BATCH 10
#define LINKS 100
#define BURST 1000

static size_t pinned(void)
{
	return (size_t)process_status("VmPin") * KIB;
}

static void become_ordinary_user(void)
{
	const struct rlimit limit = { 8 * MIB, 8 * MIB };

	MUST(setrlimit(RLIMIT_MEMLOCK, &limit));
	MUST(setuid(NOBODY));
}

/* Both ends have a larger ring for each direction. */
static void exchange_until_grown(const struct end *end, size_t before, size_t ring)
{
	for (int round = 0;; round++) {
		const bool has_grown = pinned() >= before + 2 * ring;

		if (hosts_trade(has_grown) && has_grown)
			return;
		CHECK(round < 40);
		hosts_ping(end, 512 * KIB);
	}
}

/* Only a ring of that size takes it all while nobody reads. It may still be changing. */
static bool rings_hold(const struct end *end, size_t size)
{
	uint64_t before;
	bool holds;

	hosts_ping(end, 256 * KIB);
	end_make_fast(end, !is_server);
	before = status_of(end->fd).fast_bytes_sent;
	for (int turn = 0; turn < 2; turn++) {
		if (turn == is_server)
			end_send(end, size);
		/* The kernel's buffers take what the ring does not. */
		hosts_meet();
		if (turn != is_server)
			end_receive(end, size);
	}
	holds = status_of(end->fd).fast_bytes_sent - before == size;
	return hosts_trade(holds) && holds;
}

TEST_IN_C(Sizing, BusyRingGrowsForAnOrdinaryUserAndIdleOneShrinks)
{
	struct end end;
	size_t before;

	case_restart_with("SHUNT_STREAM_STALL=5s", NULL);
	hosts_begin();
	become_ordinary_user();
	end = hosts_connect_fast();
	before = pinned();
	for (int turn = 0; turn < 2; turn++) {
		for (int round = 0; exchange_until_grown(&end, before, MIB), !rings_hold(&end, MIB);
		     round++)
			CHECK(round < 3);
		AWAIT(pinned() == before);
		hosts_meet();
		end_make_fast(&end, !is_server);
	}
	hosts_end();
}

TEST_IN_C(Sizing, AHundredLinksFitAfterOneThatHasGrown)
{
	static struct end ends[LINKS];

	case_restart_with("SHUNT_UPGRADE_AFTER_CALLS=0", "SHUNT_STREAM_STALL=5s", NULL);
	hosts_begin();
	become_ordinary_user();
	ends[0] = hosts_connect_fast();
	exchange_until_grown(ends, pinned(), MIB);
	for (size_t first = 0; first < LINKS; first += BATCH) {
		for (size_t i = first + !first; i < first + BATCH; i++)
			ends[i] = hosts_connect();
		for (int round = 0; hosts_ping_all(ends + first, BATCH) < BATCH;
		     round++, usleep(20000))
			CHECK(round < 500);
	}
	/* The first is on the kernel for a moment when its ring shrinks. */
	for (int round = 0; hosts_ping_all(ends, LINKS) < LINKS; round++)
		CHECK(round < 10);
	printf("%d links pin %zu KiB\n", LINKS, pinned() / KIB);
	CHECK_EQ(the_model()->counts.shared_doorbell_posts, 0);
	hosts_end();
}

/* The worker proves a link alive with a read, at most ten times a second. */
static void check_no_read_or_fence(const struct end *end, void (*stream)(const struct end *))
{
	const struct model_counts *counts = &the_model()->counts;
	const uint64_t upgrades = status_of(end->fd).upgrades, start = time_now_ms();
	const uint64_t reads = counts->reads, requests = counts->requests;

	stream(end);
	printf("%lu reads among %lu requests in %lu ms\n", counts->reads - reads,
	       counts->requests - requests, time_now_ms() - start);
	CHECK(counts->reads - reads <= (time_now_ms() - start) / 100 + 1);
	CHECK_EQ(counts->fences, 0);
	CHECK_EQ(status_of(end->fd).upgrades, upgrades);
	hosts_meet();
}

/* Two pieces are under way in each direction. With more, both ends might wait for room. */
static void stream_both_ways(const struct end *end)
{
	end_send(end, 12 * KIB);
	for (int i = 0; i < 170; i++) {
		end_send(end, 12 * KIB);
		end_receive(end, 12 * KIB);
	}
	end_receive(end, 12 * KIB);
}

static void stream_one_way(const struct end *end)
{
	(is_server ? end_receive : end_send)(end, 2 * MIB);
}

/* The reader is never a whole queue of receives behind, however it is scheduled. */
static void stream_messages(const struct end *end)
{
	for (int i = 1; i <= 3 * BURST; i++) {
		(is_server ? end_receive : end_send)(end, 64);
		if (i % 100 == 0)
			hosts_meet();
	}
}

TEST_IN_C(Sizing, SteadyStreamHasNoFenceOrRead)
{
	struct end end;

	case_restart_with("SHUNT_RING_SIZE=64K", "SHUNT_STREAM_STALL=5s", NULL);
	hosts_begin();
	end = hosts_connect_fast();
	check_no_read_or_fence(&end, stream_both_ways);
	check_no_read_or_fence(&end, stream_one_way);
	check_no_read_or_fence(&end, stream_messages);
	hosts_end();
}

static void check_burst(void)
{
	const struct model_counts *counts;
	struct traffic before;
	uint64_t requests;
	struct end end;

	hosts_begin();
	end = hosts_connect_fast();
	counts = &the_model()->counts;
	before = traffic_of(end.fd);
	requests = counts->requests;
	hosts_meet();
	for (int i = 0; i < BURST && !is_server; i++)
		end_send(&end, 32);
	hosts_meet();
	if (is_server)
		end_receive(&end, (size_t)BURST * 32);
	hosts_meet();
	if (!is_server) {
		printf("%lu requests for %d sends\n", counts->requests - requests, BURST);
		traffic_check_sent(end.fd, &before, (size_t)BURST * 32);
		/* iWARP has no immediate data, so a send follows each write. */
		CHECK(counts->requests - requests <=
		      (fabric_is_iwarp() ? 2U : 1U) * BURST * 11 / 10);
	}
	hosts_end();
}

TEST_IN_C(Sizing, BurstToABusyReaderCostsOneRequestASend)
{
	check_burst();
}

/* As a process with many links has. */
TEST_IN_C(Sizing, BurstCostsNoMoreWithFewCredits)
{
	case_restart_with("SHUNT_RDMA_RECEIVE_DEPTH=32", NULL);
	check_burst();
}

TEST_IN_C(Sizing, DatagramsAreSignalledSeldomAndABatchIsOneChain)
{
	static const char bytes[64];
	struct iovec part = { (void *)bytes, sizeof(bytes) };
	const struct model_counts *counts;
	struct mmsghdr batch[32];
	uint64_t signals, posts, start;
	struct flow_end flow;

	case_restart_with(flow_rule_for_group(), NULL);
	hosts_begin();
	flow = flow_open(GROUP);
	if (is_server || model_is("bnxt_re")) {
		hosts_end();
		return;
	}
	for (size_t i = 0; i < 32; i++)
		batch[i].msg_hdr =
			(struct msghdr){ &flow.to, sizeof(flow.to), &part, 1, NULL, 0, 0 };
	/* A group's sender has no lease to renew, so all that it posts is datagrams. */
	AWAIT((sendmmsg(flow.fd, batch, 1, 0), status_of(flow.fd).fast_bytes_sent));
	counts = &the_model()->counts;
	start = status_of(flow.fd).fast_bytes_sent;
	signals = counts->signals;
	for (int i = 0; i < 320; i++)
		CHECK_EQ(sendmmsg(flow.fd, batch, 1, 0), 1);
	CHECK_EQ(counts->signals - signals, 10);
	posts = counts->posts;
	CHECK_EQ(sendmmsg(flow.fd, batch, 32, 0), 32);
	CHECK_EQ(counts->posts - posts, 1);
	CHECK_EQ(status_of(flow.fd).fast_bytes_sent - start, 352 * sizeof(bytes));
	hosts_end();
}

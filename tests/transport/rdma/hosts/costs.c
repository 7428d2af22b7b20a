/* What a send and a receive cost the calling thread, from the wrapper down to the provider. */
#include <dlfcn.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport/rdma/hosts/flows.h"
#include "transport/rdma/hosts/stores.h"
#include "transport/rdma/stopped_clock.h"

#define SIZE 64
/* Several times what it takes a UDP socket to meet another often enough, and to move. */
#define EXCHANGES 1000
#define TRACING "/sys/kernel/tracing"

static int open_call_counter(void)
{
	const struct perf_event_attr event = {
		.type = PERF_TYPE_TRACEPOINT,
		.size = sizeof(event),
		.config = shell("[ -d " TRACING "/events ] || mount -t tracefs none " TRACING "; "
				"cat " TRACING "/events/raw_syscalls/sys_enter/id")
	};
	const long fd = KERNEL_CALL(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
	char filter[32];

	CHECK(fd >= 0);
	/* But for meeting shunt-rdma at the link's lock, as may happen once in one of its ticks. */
	snprintf(filter, sizeof(filter), "id != %d", SYS_futex);
	CHECK_EQ(KERNEL_CALL(SYS_ioctl, fd, PERF_EVENT_IOC_SET_FILTER, filter), 0);
	return (int)fd;
}

/* This thread's system calls since the last time. */
static uint64_t new_calls(int counter)
{
	static uint64_t total;
	const uint64_t before = total;

	CHECK_EQ(KERNEL_CALL(SYS_read, counter, &total, sizeof(total)), sizeof(total));
	return total - before - 1;
}

/* A software device takes each work request by a system call, where a NIC has a doorbell. */
TEST_IN_C(Costs, RequestAndAwaitedReplyMakeNoSystemCallOfShuntsOwn)
{
	char bytes[SIZE] = "";
	struct end end;
	int counter;

	hosts_begin();
	counter = open_call_counter();
	end = hosts_connect_fast();
	if (!is_server)
		clock_stop();
	hosts_ping(&end, SIZE);
	for (int i = 0; i < 100 && is_server; i++) {
		CHECK_EQ(recv(end.fd, bytes, SIZE, 0), SIZE);
		usleep(2000);
		CHECK_EQ(send(end.fd, bytes, SIZE, 0), SIZE);
	}
	new_calls(counter);
	for (int i = 0; i < 100 && !is_server; i++) {
		CHECK_EQ(send(end.fd, bytes, SIZE, 0), SIZE);
		/* On iWARP there are two requests, and one call may serve for both. */
		if (fabric_is_iwarp())
			CHECK(new_calls(counter) <= 2);
		else
			CHECK_EQ(new_calls(counter), 1);
		CHECK_EQ(recv(end.fd, bytes, SIZE, 0), SIZE);
		CHECK_EQ(new_calls(counter), 0);
	}
	clock_restart();
	hosts_end();
}

static void send_ten(int fd)
{
	static const char bytes[SIZE];

	for (int i = 0; i < 10; i++)
		CHECK_EQ(send(fd, bytes, SIZE, 0), SIZE);
}

static void receive_ten(int fd)
{
	char bytes[SIZE];

	for (int i = 0; i < 10; i++)
		CHECK_EQ(recv(fd, bytes, SIZE, MSG_DONTWAIT), SIZE);
}

static void fail_at(uintptr_t writer)
{
	Dl_info object = { .dli_fname = "no object" };

	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	dladdr((const void *)writer, &object);
	CASE_FAIL("both wrote to one line, at %#lx in %s", writer - (uintptr_t)object.dli_fbase,
		  object.dli_fname);
}

/* A lock is a written line too. The first turn of each does what is done only once. */
static void check_no_common_line(void (*move_ten)(int fd), const int fds[2])
{
	struct shunt_status before;
	struct stores stores[2];

	clock_stop();
	move_ten(fds[0]);
	move_ten(fds[1]);
	before = status_of(fds[0]);
	for (int i = 0; i < 2; i++)
		stores_record(&stores[i], move_ten, fds[i]);
	clock_restart();
	CHECK_EQ(status_of(fds[0]).fast_bytes_sent + status_of(fds[0]).fast_bytes_received,
		 before.fast_bytes_sent + before.fast_bytes_received + (uint64_t)10 * SIZE);
	/* At least the socket's lock, its ring and its counters. */
	CHECK(stores[0].count >= 3 && stores[1].count >= 3);
	for (size_t i = 0; i < stores[0].count; i++)
		if (stores_include(&stores[1], stores[0].lines[i]))
			fail_at(stores[0].writers[i]);
}

static void begin_with_short_queues(void)
{
	case_restart_with("SHUNT_RDMA_SEND_DEPTH=16", "SHUNT_RDMA_TIMEOUT=60s",
			  flow_rule_for_group(), NULL);
	hosts_begin();
	if (fabric_is_iwarp())
		case_skip("Soft-iWARP cannot post while the process's memory is read-only");
}

static void check_sockets_share_nothing(const int fds[2], bool of_senders)
{
	if (!is_server && of_senders)
		check_no_common_line(send_ten, fds);
	for (int i = 0; i < 4 && !is_server && !of_senders; i++)
		send_ten(fds[i % 2]);
	/* Whoever polls hands a lease's renewal to shunt-rdma, under that thread's lock. */
	if (!is_server)
		clock_stop_for_all();
	hosts_meet();
	if (is_server && !of_senders) {
		usleep(100000);
		check_no_common_line(receive_ten, fds);
	}
	hosts_meet();
	clock_restart();
	hosts_end();
}

/* Each socket is set up by a thread of its own, whose share of the device it then keeps. */
static void check_threads_share_nothing(void *(*open_fast)(void *fd), bool of_senders)
{
	int fds[2];

	begin_with_short_queues();
	for (int i = 0; i < 2; i++) {
		pthread_t thread;

		CHECK_EQ(pthread_create(&thread, NULL, open_fast, &fds[i]), 0);
		CHECK_EQ(pthread_join(thread, NULL), 0);
	}
	check_sockets_share_nothing(fds, of_senders);
}

static void *open_stream(void *fd)
{
	*(int *)fd = hosts_connect_fast().fd;
	return NULL;
}

static const char *destination = SERVER_ADDRESS;

static void *open_flow(void *fd)
{
	struct flow_end flow = flow_open(destination);
	const struct ip_mreq membership = { .imr_multiaddr = flow.to.sin_addr };

	if (!is_server)
		MUST(connect(flow.fd, (const struct sockaddr *)&flow.to, sizeof(flow.to)));
	else if (IN_MULTICAST(ntohl(flow.to.sin_addr.s_addr)))
		MUST(setsockopt(flow.fd, SOL_IP, IP_ADD_MEMBERSHIP, &membership,
				sizeof(membership)));
	hosts_meet();
	flow_make_fast(&flow);
	*(int *)fd = flow.fd;
	return NULL;
}

/* Ten sends go through the housekeeping of so short a queue. */
TEST_IN_C(Costs, SendsOnTwoConnectionsWriteNoCommonCacheLine)
{
	check_threads_share_nothing(open_stream, true);
}

TEST_IN_C(Costs, ReceivesOnTwoThreadsConnectionsWriteNoCommonCacheLine)
{
	check_threads_share_nothing(open_stream, false);
}

static _Atomic bool one_has_moved;

/* The client's thread says in each ping whether it is the last. */
static void *ping_until_one_has_moved(void *argument)
{
	const int fd = *(const int *)argument;
	const uint64_t upgrades = status_of(fd).upgrades;
	char said = false;

	for (int settled = 0; !said;) {
		said = (char)(settled == 200);
		if (is_server)
			CHECK_EQ(recv(fd, &said, 1, 0), 1);
		CHECK_EQ(send(fd, &said, 1, 0), 1);
		if (!is_server)
			CHECK_EQ(recv(fd, &said, 1, 0), 1);
		if (status_of(fd).upgrades != upgrades)
			one_has_moved = true;
		settled = one_has_moved && status_is_fast(fd) ? settled + 1 : 0;
	}
	return NULL;
}

/* Both sockets are set up by this thread, and then each is used by another. */
static void check_passed_on_share_nothing(void *(*open_fast)(void *fd), void *(*use)(void *fd),
					  bool of_senders)
{
	pthread_t threads[2];
	int fds[2];

	begin_with_short_queues();
	for (int i = 0; i < 2; i++)
		open_fast(&fds[i]);
	for (int i = 0; i < 2; i++)
		CHECK_EQ(pthread_create(&threads[i], NULL, use, &fds[i]), 0);
	for (int i = 0; i < 2; i++)
		CHECK_EQ(pthread_join(threads[i], NULL), 0);
	hosts_meet();
	check_sockets_share_nothing(fds, of_senders);
}

TEST_IN_C(Costs, ConnectionsThatPassToOtherThreadsComeToWriteNoCommonCacheLine)
{
	check_passed_on_share_nothing(open_stream, ping_until_one_has_moved, false);
}

TEST_IN_C(Costs, SendsOnTwoThreadsUdpSocketsWriteNoCommonCacheLine)
{
	check_threads_share_nothing(open_flow, true);
}

TEST_IN_C(Costs, ReceivesOnTwoThreadsUdpSocketsWriteNoCommonCacheLine)
{
	check_threads_share_nothing(open_flow, false);
}

static void *exchange_for_a_while(void *argument)
{
	const int fd = *(const int *)argument;

	for (uint32_t number = 0, heard; number < EXCHANGES; number++) {
		if (is_server) {
			CHECK_EQ(recv(fd, &heard, sizeof(heard), 0), sizeof(heard));
			CHECK_EQ(heard, number);
		} else {
			CHECK_EQ(send(fd, &number, sizeof(number), 0), sizeof(number));
			usleep(4000);
		}
	}
	return NULL;
}

TEST_IN_C(Costs, SendersThatPassToOtherThreadsComeToWriteNoCommonCacheLine)
{
	check_passed_on_share_nothing(open_flow, exchange_for_a_while, true);
}

TEST_IN_C(Costs, ReceiversThatPassToOtherThreadsComeToWriteNoCommonCacheLine)
{
	check_passed_on_share_nothing(open_flow, exchange_for_a_while, false);
}

TEST_IN_C(Costs, AGroupsSendersThatPassToOtherThreadsComeToWriteNoCommonCacheLine)
{
	destination = GROUP;
	check_passed_on_share_nothing(open_flow, exchange_for_a_while, true);
}

TEST_IN_C(Costs, MembersThatPassToOtherThreadsComeToWriteNoCommonCacheLine)
{
	destination = GROUP;
	check_passed_on_share_nothing(open_flow, exchange_for_a_while, false);
}

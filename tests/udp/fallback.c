/* UDP sockets that stay on the kernel, and what looking for a fast path costs them. */
#include "udp/pair.h"

TEST_IN_C(DatagramFallback, APlainReceiverGetsEverythingAndTheSenderSaysWhy)
{
	struct pair pair = pair_open(NET_IPV4);
	uint8_t bytes[SMALL];

	do {
		pair_send(&pair, SMALL);
		CHECK_EQ(KERNEL_CALL(SYS_read, pair.receiver, bytes, SMALL), SMALL);
		pattern_check(bytes, SMALL, pair.received++, 0);
		usleep(5000);
	} while (test_has_shunt() && strcmp(status_of(pair.sender).reason, "no_answer") != 0);
}

TEST_IN_C(DatagramFallback, ASenderThatComesLongAfterAPlainOneIsUpgraded)
{
	struct pair plain = pair_open(NET_IPV4), late = pair_beside(&plain);

	do {
		pair_send_plainly(&plain, SMALL);
		pair_receive(&plain, SMALL);
		usleep(5000);
	} while (test_has_shunt() && strcmp(status_of(plain.receiver).reason, "no_answer") != 0);
	pair_make_fast(&late);
}

TEST_IN_C(DatagramFallback, OneShotTrafficOpensNothing)
{
	struct pair server = pair_open(NET_IPV4);
	size_t descriptors = 0;

	for (int i = 0; i < 100; i++) {
		struct pair query = pair_beside(&server), answer;

		pair_exchange(&query, SMALL);
		answer = pair_reversed(&query);
		pair_exchange(&answer, SMALL);
		status_check_reason(query.sender, "young");
		close(query.sender);
		if (i == 20)
			descriptors = folder_size("/proc/self/fd");
	}
	CHECK_EQ(folder_size("/proc/self/fd"), descriptors);
	CHECK_EQ(status_of(server.receiver).upgrades, 0);
}

TEST_IN_C(ShmDatagramFallback, OneShotTrafficMakesNoCallToLookForAPeer)
{
	struct pair pair = pair_open(NET_IPV4);
	uint64_t before;

	call_count_start();
	before = call_count();
	for (int i = 0; i < 3; i++)
		pair_exchange(&pair, SMALL);
	CHECK_EQ(call_count() - before, 6);
}

TEST_IN_C(ShmDatagramFallback, NothingLeaksAsSocketsComeAndGo)
{
	size_t descriptors = 0;
	long memory = 0;

	for (int i = 0; i < 60; i++) {
		const struct pair pair = pair_fast(NET_IPV4);

		pair_close(&pair);
		if (i == 9) {
			descriptors = folder_size("/proc/self/fd");
			memory = process_status("VmSize");
		}
	}
	CHECK_EQ(folder_size("/proc/self/fd"), descriptors);
	CHECK(test_is_sanitized() || process_status("VmSize") - memory < 2048);
}

TEST_IN_C(ShmDatagramFallback, SendingFailsWhereTheOperatorDemandsAFastPath)
{
	struct pair plain, fast;
	char byte;

	case_restart_with("SHUNT_ON_FALLBACK=fail", "SHUNT_LOG_FILE=/dev/null", NULL);
	plain = pair_open(NET_IPV4);
	fast = pair_fast(NET_IPV4);
	while (test_has_shunt() &&
	       sendto(plain.sender, "x", 1, 0, &plain.to.any, plain.to.size) == 1) {
		CHECK_EQ(KERNEL_CALL(SYS_read, plain.receiver, &byte, 1), 1);
		usleep(5000);
	}
	CHECK(!test_has_shunt() || errno == ENOLINK);
	pair_exchange_fast(&fast, SMALL);
}

TEST_IN_C(ShmDatagramFallback, ARuleKeepsASocketOnTheKernel)
{
	struct pair pair;

	case_restart_with("SHUNT_PATH=kernel", NULL);
	pair = pair_open(NET_IPV4);
	pair_exchange_slow(&pair);
	status_check_reason(pair.sender, "rule");
	status_check_reason(pair.receiver, "rule");
}

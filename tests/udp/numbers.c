/*
 * Low descriptor numbers are the program's alone, while a route is set up and while it is renewed.
 */
#include "harness/numbers.h"
#include "udp/pair.h"

/* Several leases. */
#define RENEWING_MS 500

static void upgrade_while(void (*check)(int lowest))
{
	struct pair pair = pair_open(NET_IPV4);
	const int lowest = number_lowest_free();
	uint64_t until;

	do {
		pair_exchange(&pair, SMALL);
		check(lowest);
	} while (test_has_shunt() && !status_of(pair.sender).fast_bytes_sent);
	until = time_now_ms() + RENEWING_MS;
	while (test_path() == SHUNT_PATH_RDMA && time_now_ms() < until) {
		pair_exchange(&pair, SMALL);
		check(lowest);
	}
	pair_exchange_fast(&pair, SMALL);
}

TEST_IN_C(DatagramNumbers, OpenGetsTheLowestDuringAnUpgrade)
{
	upgrade_while(number_check_reopening);
}

TEST_IN_C(DatagramNumbers, Dup2OntoTheLowestHoldsDuringAnUpgrade)
{
	upgrade_while(number_check_replacing);
}

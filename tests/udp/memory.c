/* A sender's memory follows its use. */
#include "udp/pair.h"

#define IDLE_SIZE ((size_t)32 * 1024)
#define SIZE 1000

TEST_IN_C(ShmDatagramMemory, StaysSmallWhileTheReceiverKeepsUp)
{
	struct pair pair = pair_fast(NET_IPV4);

	for (int round = 0; round < 2000; round++)
		pair_exchange(&pair, SIZE);
	pair_exchange_fast(&pair, SIZE);
	CHECK(rings_resident() <= IDLE_SIZE);
}

TEST_IN_C(ShmDatagramMemory, GoesBackAfterABurst)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct pollfd input = { pair.receiver, POLLIN, 0 };

	for (int burst = 0; burst < 2; burst++) {
		for (int i = 0; i < 60; i++)
			pair_send(&pair, SIZE);
		CHECK_EQ(rings_resident() > IDLE_SIZE, test_has_shunt());
		for (int i = 0; i < 60; i++)
			pair_receive(&pair, SIZE);
		AWAIT(!poll(&input, 1, 100) && rings_resident() <= IDLE_SIZE);
		pair_exchange_fast(&pair, SIZE);
	}
}

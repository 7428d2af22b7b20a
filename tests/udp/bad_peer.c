/* The guards of the shared-memory path: who may claim to be an end, and what a ring may hold. */
#include <stdio.h>
#include <stdlib.h>

#include "transport/shm/datagram.h"
#include "udp/pair.h"

#define OTHER_USER 12345

static uint64_t cookie_of(int fd)
{
	uint64_t cookie = 0;

	MUST(getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){ sizeof(cookie) }));
	return cookie;
}

static struct endpoint endpoint_at(uint8_t first_byte, uint16_t port)
{
	return (struct endpoint){ { [10] = 0xff, [11] = 0xff, [12] = first_byte, [15] = 1 },
				  htons(port) };
}

/* Tells the pair's receiver that datagrams from that source are to come. */
static uint32_t claim(struct pair *pair, struct endpoint source, uid_t user)
{
	const struct name name = name_of_rx(cookie_of(pair->receiver));
	const struct shm_claim message = { source, endpoint_at(127, net_port(pair->receiver)), 64 };
	const int fd = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
	const uid_t own = geteuid();
	uint32_t verdict;

	MUST(seteuid(user));
	MUST(connect(fd, (const struct sockaddr *)&name.address, name.size));
	MUST(seteuid(own));
	CHECK_EQ(write(fd, &message, sizeof(message)), sizeof(message));
	while (recv(fd, &verdict, sizeof(verdict), MSG_DONTWAIT) < 0)
		pair_exchange(pair, SMALL);
	close(fd);
	return verdict;
}

TEST_IN_C(ShmDatagramGuard, OnlyTheOwnerOfASourceThatTheKernelDeliversIsAdmitted)
{
	struct pair pair = pair_fast(NET_IPV4);
	const int silent = net_socket(NET_IPV4, SOCK_DGRAM);
	const uint16_t port = net_port(pair.sender);

	if (!test_has_shunt())
		return;
	process_require_root();
	CHECK_EQ(claim(&pair, endpoint_at(127, port), geteuid()), SHM_ADMITTED);
	CHECK_EQ(claim(&pair, endpoint_at(127, port), OTHER_USER), SHM_UNVERIFIED);
	/* The sender is bound to every address, but this one is not the host's. */
	CHECK_EQ(claim(&pair, endpoint_at(10, port), geteuid()), SHM_UNVERIFIED);
	CHECK_EQ(claim(&pair, endpoint_at(127, 1), geteuid()), SHM_UNVERIFIED);
	CHECK_EQ(claim(&pair, endpoint_at(127, net_bind(silent, NET_IPV4, 0)), geteuid()),
		 SHM_NOT_YET);
	pair_exchange_fast(&pair, SMALL);
}

TEST_IN_C(ShmDatagramGuard, AnotherUserAtTheReceiversNameIsToldNothing)
{
	struct pair pair = pair_open(NET_IPV4);
	const struct name name = name_of_rx(cookie_of(pair.receiver));
	const int squatter = MUST(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
	char byte;

	process_require_root();
	MUST(seteuid(OTHER_USER));
	MUST(bind(squatter, (const struct sockaddr *)&name.address, name.size));
	MUST(listen(squatter, 128));
	MUST(seteuid(0));
	pair_await_reason(&pair, pair.sender, "peer_unverified");
	pair_exchange_slow(&pair);
	for (int fd; (fd = accept(squatter, NULL, NULL)) >= 0; close(fd))
		CHECK_EQ(read(fd, &byte, 1), 0);
}

/* The one ring that this process has, which both of its ends map. */
static struct dgram_ring_control *find_ring(size_t *size)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	uintptr_t start = 0;
	char line[512], *rest;

	while (!start && fgets(line, sizeof(line), maps)) {
		if (!strstr(line, "memfd:shunt-link"))
			continue;
		start = strtoul(line, &rest, 16);
		*size = strtoul(rest + 1, NULL, 16) - start;
	}
	fclose(maps);
	CHECK(start);
	return (struct dgram_ring_control *)start; /* NOLINT(performance-no-int-to-ptr) */
}

static void spoil(struct dgram_ring_control *control, size_t size, uint64_t *random)
{
	_Atomic uint64_t *words[] = { &control->tail, &control->head };
	const uint64_t head = control->head;
	const size_t data_size = size - DGRAM_RING_HEADER_SIZE, offset = head % data_size;

	pattern_fill((char *)control + DGRAM_RING_HEADER_SIZE + offset,
		     min_size(random_below(random, 400), data_size - offset), *random, 0);
	if (random_below(random, 2))
		control->tail = ring_advance(RING_OPEN, head + random_size(random, 2 * data_size));
	if (!random_below(random, 3))
		*words[random_below(random, 2)] = random_next(random) >> random_below(random, 64);
	if (!random_below(random, 3))
		control->capacity = control->slot = (uint32_t)random_next(random);
}

TEST_IN_C(ShmDatagramGuard, ASpoiltLaneHarmsNeitherEndNorAnotherSender)
{
	static uint8_t bytes[DATAGRAM_MAX_SIZE + 1];

	for (uint64_t seed = 1; test_has_shunt() && seed <= 150; seed++) {
		struct pair pair = pair_fast(NET_IPV4), other = pair_beside(&pair);
		uint64_t random = seed;
		size_t size = 0;
		struct dgram_ring_control *control = find_ring(&size);

		if (seed % 2)
			pair_make_fast(&other);
		pair_send(&pair, SMALL);
		spoil(control, size, &random);
		if (seed % 3 == 0)
			pair_send(&pair, random_size(&random, LARGEST));
		for (ssize_t got = 0; got >= 0;) {
			got = recv(pair.receiver, bytes, sizeof(bytes), MSG_DONTWAIT | MSG_TRUNC);
			CHECK(got <= DATAGRAM_MAX_SIZE && (got >= 0 || errno == EAGAIN));
		}
		pair_exchange(&other, SMALL);
		close(other.sender);
		pair_close(&pair);
	}
}

/* What a program reads from a ring that changes size. The client writes. */
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "transport/model/cases.h"

/* Under a limit of 8 MiB on locked memory. */
#define FIRST_RING (64 * KIB)
#define LARGE_RING MIB

/*
 * Sends while nobody reads, in a round that has ended before the reader looks. Returns whether the
 * ring took it all.
 */
static bool play_unseen_round(const struct end *end, size_t size)
{
	bool is_fast = true;

	/* This welcomes the writer. */
	if (is_server)
		CHECK_EQ(end_try_receive(end, 1, MSG_DONTWAIT), -1);
	hosts_meet();
	if (!is_server) {
		const uint64_t before = status_of(end->fd).fast_bytes_sent;

		end_send(end, size);
		is_fast = status_of(end->fd).fast_bytes_sent - before == size;
		MUST(shunt_seal(end->fd));
	}
	is_fast &= hosts_trade(is_fast);
	if (is_server) {
		MUST(shunt_seal(end->fd));
		end_receive(end, size);
	}
	return is_fast;
}

static void grow_unseen(const struct end *end, long pinned)
{
	bool has_grown;

	do {
		play_unseen_round(end, FIRST_RING);
		has_grown = (size_t)(process_status("VmPin") - pinned) * KIB >= LARGE_RING;
		has_grown &= hosts_trade(has_grown);
	} while (!has_grown);
	AWAIT(play_unseen_round(end, FIRST_RING + 1));
}

static void read_in_place(const struct end *end)
{
	char spare[100];
	const void *bytes;

	end_make_fast(end, !is_server);
	if (!is_server)
		end_send_fast(end, sizeof(spare));
	if (is_server) {
		net_await(end->fd, POLLIN);
		CHECK_EQ(shunt_receive(end->fd, &bytes, spare, sizeof(spare), 0), sizeof(spare));
		CHECK(bytes != spare);
		end_received(end, bytes, sizeof(spare));
		MUST(shunt_release(end->fd, bytes));
	}
	hosts_meet();
}

/* The second large ring is mapped where the first was, and the reader sees none open between. */
TEST_IN_C(Growth, ReadInPlaceFollowsARingThatGrowsAgain)
{
	struct end end;
	long pinned;

	hosts_begin();
	process_limit(RLIMIT_MEMLOCK, 8 * MIB);
	MUST(setuid(NOBODY));
	end = hosts_connect_fast();
	pinned = process_status("VmPin");
	grow_unseen(&end, pinned);
	read_in_place(&end);
	AWAIT(process_status("VmPin") == pinned);
	hosts_meet();
	grow_unseen(&end, pinned);
	read_in_place(&end);
	hosts_end();
}

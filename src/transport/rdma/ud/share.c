#include "transport/rdma/ud/share.h"

#include "base/at_fork.h"
#include "base/sys.h"
#include "transport/rdma/device/pinned.h"

/* Each has ports of its own, so there is one for this much of the limit on locked memory. */
#define LIMIT_FOR_EACH ((size_t)2 << 20)

static _Atomic(struct ud_share *) shares[HOME_COUNT];
static _Atomic uint32_t share_count;
static struct lock move_lock;

static void poll_ports(struct poller *poller, bool waits)
{
	struct ud_share *share = container_of(poller, struct ud_share, poller);

	if (waits)
		ud_share_drain(share);
	else
		ud_share_try_drain(share);
}

static struct ud_share *find_other(uint32_t index, bool with_port)
{
	for (uint32_t i = 1; i < HOME_COUNT; i++) {
		struct ud_share *share = shares[(index + i) % HOME_COUNT];

		if (share && (!with_port || share->has_port))
			return share;
	}
	return NULL;
}

/* A shared lock is better than a port with few receives, or none. NULL asks for a new share. */
static struct ud_share *choose(uint32_t index)
{
	struct ud_share *own = shares[index], *other;

	if (own && own->has_port)
		return own;
	other = find_other(index, true);
	if (other && pinned_room() < LIMIT_FOR_EACH)
		return other;
	return own || share_count < pinned_limit() / LIMIT_FOR_EACH ? own
								    : find_other(index, false);
}

struct ud_share *ud_share_of(uint32_t home)
{
	const uint32_t index = (uint32_t)__builtin_ctz(home);
	struct ud_share *share = choose(index), *other = NULL;

	if (!share) {
		share = sys_map(sizeof(*share), -1);
		if (!share)
			return NULL;
		share->poller.poll = poll_ports;
		list_init(&share->ports);
		list_init(&share->speakers_by_age);
		if (atomic_compare_exchange_strong(&shares[index], &other, share)) {
			share_count++;
		} else {
			sys_unmap(share, sizeof(*share));
			share = other;
		}
	}
	share->poller.homes |= home;
	return share;
}

bool ud_share_begin_move(struct ud_share *from, struct ud_share *to)
{
	bool may_move;

	lock_take(&move_lock);
	may_move = from != to && from->arrivals <= 0 && to->arrivals >= 0;
	from->arrivals -= may_move;
	to->arrivals += may_move;
	lock_drop(&move_lock);
	return may_move;
}

void ud_share_end_move(struct ud_share *from, struct ud_share *to)
{
	from->arrivals++;
	to->arrivals--;
}

void ud_retire_token(struct ud_share *share, uint64_t token)
{
	share->retired_tokens[share->retired_count++ % RETIRED_TOKENS] = token;
}

bool ud_token_is_retired(const struct ud_share *share, uint64_t token)
{
	for (size_t i = 0; i < min_size(share->retired_count, RETIRED_TOKENS); i++)
		if (share->retired_tokens[i] == token)
			return true;
	return false;
}

static void reset_in_child(void)
{
	for (size_t i = 0; i < HOME_COUNT; i++) {
		if (shares[i])
			sys_unmap(shares[i], sizeof(struct ud_share));
		shares[i] = NULL;
	}
	share_count = 0;
	lock_reset(&move_lock);
}
AT_FORK(reset_in_child);

/* A UDP socket's life, and the upkeep that decides what may leave the kernel. */
#include "base/sys.h"
#include "udp/route.h"
#include "udp/dup_filter.h"

/* A socket in use is looked after this often, or once a tick of the coarse clock. */
#define UPKEEP_INTERVAL (2 * MILLISECOND)
/* With no sender on its way, only a newcomer or an operator's command can matter. */
#define IDLE_UPKEEP_INTERVAL (10 * MILLISECOND)

void dgram_lock(struct dgram *dgram)
{
	lock_take(&dgram->side[RX].lock);
	lock_take(&dgram->side[TX].lock);
}

void dgram_unlock(struct dgram *dgram)
{
	lock_drop(&dgram->side[TX].lock);
	lock_drop(&dgram->side[RX].lock);
}

void dgram_init(struct dgram *dgram, int fd)
{
	const size_t kept = offsetof(struct dgram_side, kept);

	dgram_lock(dgram);
	for (enum direction direction = RX; direction <= TX; direction++)
		memset((char *)&dgram->side[direction] + kept, 0, sizeof(struct dgram_side) - kept);
	pollable_init(&dgram->pollable, fd, dgram_poll);
	socket_watch_init(&dgram->watch, &dgram->pollable, POLL_INPUT | POLLRDHUP | POLL_ALWAYS);
	sink_init(dgram);
	dgram->stats = &stats_unlisted;
	dgram->next_upkeep = FOREVER;
	dgram->young = true;
	dgram->reason = REASON_YOUNG;
	dgram_unlock(dgram);
}

enum reason dgram_choose_path(const struct policy *policy, const struct endpoint *remote,
			      bool is_local, enum path *path)
{
	*path = is_local && policy->path != ALLOW_RDMA ? PATH_SHM : PATH_RDMA;
	if (policy->path == ALLOW_KERNEL || (policy->path == ALLOW_SHM && !is_local))
		return REASON_RULE;
	if (endpoint_is_link_local(remote))
		return REASON_LINK_LOCAL;
	if (*path == PATH_SHM)
		return REASON_NONE;
	return config_is_rdma_peer(remote) ? barrier_for_rdma : REASON_NOT_RDMA_PEER;
}

static void apply_options(struct dgram *dgram, bool tx_channels_are_wrong)
{
	const uint32_t capacity = (uint32_t)dgram->options.value[DGRAM_RCVBUF];

	dgram_want_upkeep(dgram);
	if (tx_channels_are_wrong)
		routes_close(dgram, false);
	if (capacity == load_relaxed(&dgram->sink.capacity))
		return;
	dgram_keep_order(dgram);
	lock_take(&dgram->sink_lock);
	store_relaxed(&dgram->sink.capacity, capacity);
	/* The writer of a ring that is outgrown makes or asks for another. */
	queue_for_each(ring, &dgram->queue)
		if (!dgram_ring_set_capacity(ring, capacity) && !ring->inherited)
			dgram_ring_close(ring);
	lock_drop(&dgram->sink_lock);
}

static void read_options(struct dgram *dgram)
{
	apply_options(dgram, options_read(&dgram->options, dgram_fd(dgram)));
	/* SIGIO comes only from the kernel's queue. */
	if (sys_fcntl(dgram_fd(dgram), F_GETFL, 0) & O_ASYNC)
		dgram_hold(dgram, POLLIN, REASON_SOCKET_OPTION);
}

/* Only now, so that a socket with a single exchange costs no more than its entry in the table. */
static void come_of_age(struct dgram *dgram)
{
	dgram->young = false;
	read_options(dgram);
	if (dgram->holders.shared)
		groups_discover(dgram);
}

static enum reason find_barrier(struct dgram *dgram, uint64_t now)
{
	if (!config.valid)
		return REASON_BAD_CONFIG;
	if (barrier_for_process)
		return barrier_for_process;
	if (stats_is_disabled())
		return REASON_DISABLED;
	return holders_check(&dgram->holders, dgram_fd(dgram), now);
}

static enum reason why_kept(const struct dgram *dgram, enum direction direction)
{
	const struct dgram_side *side = &dgram->side[direction];

	if (side->stdio_users)
		return REASON_STDIO;
	return side->kept ? side->kept : dgram->options.keeps[direction];
}

static void set_barriers(struct dgram *dgram, enum reason barrier)
{
	dgram->barrier = barrier;
	for (enum direction direction = RX; direction <= TX; direction++) {
		struct dgram_side *side = &dgram->side[direction];
		const enum reason kept = why_kept(dgram, direction);
		const enum reason reason = kept ? kept : barrier;

		if (reason == side->barrier)
			continue;
		side->barrier = reason;
		if (direction == TX && reason != REASON_SHUTDOWN)
			routes_recall(dgram);
		if (direction == TX)
			routes_close(dgram, false);
		if (reason)
			dgram_set_reason(dgram, reason, NULL, NULL);
	}
}

static void review(struct dgram *dgram)
{
	const uint64_t now = clock_coarse();
	enum reason barrier;

	if (dgram->stats == &stats_unlisted && !process_is_sandboxed)
		dgram_list(dgram);
	if (dgram->young && !process_is_sandboxed)
		come_of_age(dgram);
	barrier = find_barrier(dgram, now);
	/* Another holder may have changed anything. */
	if (dgram->barrier && !barrier) {
		read_options(dgram);
		groups_discover(dgram);
	} else if (!barrier && !dgram->options.flow.local.port) {
		apply_options(dgram, options_read_addresses(&dgram->options, dgram_fd(dgram)));
	}
	set_barriers(dgram, barrier);
	store_relaxed(&dgram->next_upkeep,
		      now + (dgram->pollable.managed ? UPKEEP_INTERVAL : IDLE_UPKEEP_INTERVAL));
	rx_channels_revoke(dgram, dgram->side[RX].barrier);
	groups_review(dgram, now);
	rx_channels_review(dgram, now);
	routes_review(dgram, now);
}

bool dgram_upkeep(struct dgram *dgram)
{
	bool was_managed, turned;

	dgram_lock(dgram);
	was_managed = dgram->pollable.managed;
	if (!dgram->closed && dgram_is_due(dgram))
		review(dgram);
	turned = was_managed != dgram->pollable.managed;
	dgram_unlock(dgram);
	return turned;
}

void dgram_refresh(struct dgram *dgram)
{
	dgram_lock(dgram);
	if (!dgram->young) {
		dgram->sender.next_sweep = 0;
		dgram_want_upkeep(dgram);
	}
	dgram_unlock(dgram);
}

void dgram_addresses_changed(struct dgram *dgram, const struct endpoint *remote)
{
	bool has_groups = remote && endpoint_is_multicast(remote);
	struct endpoint local;

	if (!dgram->young)
		apply_options(dgram, options_read_addresses(&dgram->options, dgram_fd(dgram)));
	if (!config.rule_count)
		return;
	/* A thread that is waiting in the kernel when another joins a group would not hear it. */
	if (!remote && !endpoint_of_socket(&local, dgram_fd(dgram), SYS_getsockname)) {
		has_groups = (endpoint_is_wildcard(&local) || endpoint_is_multicast(&local)) &&
			     config_has_groups_at(&local);
		dgram->receiver.expects_groups = has_groups && config_wants_rdma();
	}
	if (has_groups)
		dgram_want_upkeep(dgram);
}

void dgram_adopted(struct dgram *dgram)
{
	dgram->sender.group_interface = INTERFACE_UNKNOWN;
	carry_collect(dgram);
	/* It may be in groups already, and a reader that blocked in the kernel would miss them. */
	dgram_addresses_changed(dgram, NULL);
}

bool dgram_follows_option(int level, int name)
{
	return !option_is_harmless(level, name);
}

void dgram_option_set(struct dgram *dgram, int level, int name, const void *value, socklen_t size)
{
	const bool sets_interface = level == SOL_IP && name == IP_MULTICAST_IF;
	struct ip_mreqn request = { 0 };
	bool changed;

	if (option_is_membership(level, name))
		groups_note_option(dgram, level, name, value, size);
	else if (!option_matters(level, name))
		dgram_hold(dgram, BOTH_DIRECTIONS, REASON_SOCKET_OPTION);
	if (sets_interface) {
		if (size >= sizeof(request))
			memcpy(&request, value, sizeof(request));
		dgram->sender.group_interface = request.imr_ifindex;
	}
	if (dgram->young)
		return;
	changed = options_update(&dgram->options, dgram_fd(dgram), level, name) || sets_interface;
	if (changed)
		routes_recall(dgram);
	apply_options(dgram, changed);
}

/* Whether some reader may now look only in the kernel socket. */
static bool hides_queue(enum reason reason)
{
	return reason == REASON_KERNEL_CALL || reason == REASON_IO_URING ||
	       reason == REASON_UNSEEN_CALLS;
}

void dgram_bar(struct dgram *dgram, enum reason reason)
{
	const enum reason before = dgram->side[RX].barrier;

	if (dgram->young)
		return;
	set_barriers(dgram, reason);
	if (dgram->side[RX].barrier != before && hides_queue(dgram->side[RX].barrier))
		dgram_requeue(dgram, dgram_fd(dgram), true);
	/* The child may exec, by when later datagrams would be in the kernel socket. */
	else if (reason == REASON_SHARED && !before)
		dgram_requeue(dgram, dgram_fd(dgram), false);
	rx_channels_revoke(dgram, dgram->side[RX].barrier);
	dgram_want_upkeep(dgram);
}

void dgram_hand_off(struct dgram *dgram, int fd, bool in_vfork_child)
{
	if (dgram->young)
		return;
	groups_report_silence(dgram, REASON_HANDED_OFF);
	/* The next program would read again what this one has had over RDMA. */
	if (dgram->receiver.dup_filter && !in_vfork_child)
		dgram_purge_duplicates(dgram);
	sink_set_refusal(dgram, REASON_HANDED_OFF);
	dgram_requeue(dgram, fd, true);
	dgram_want_upkeep(dgram);
	if (!in_vfork_child)
		dgram_bar(dgram, REASON_HANDED_OFF);
	/* What was on its way over RDMA has come by now. */
	if (dgram->receiver.rx_channels[CHANNEL_RDMA])
		dgram_requeue(dgram, fd, true);
	carry_leave(dgram, fd);
}

static void apply_holds(struct dgram *dgram)
{
	if (!dgram->young)
		dgram_bar(dgram, dgram->barrier);
}

void dgram_hold(struct dgram *dgram, uint32_t directions, enum reason reason)
{
	for (enum direction direction = RX; direction <= TX; direction++)
		if (directions & direction_events(direction) && !dgram->side[direction].kept)
			dgram->side[direction].kept = reason;
	apply_holds(dgram);
}

void dgram_count_stdio(struct dgram *dgram, uint32_t directions, int change)
{
	for (enum direction direction = RX; direction <= TX; direction++)
		if (directions & direction_events(direction))
			dgram->side[direction].stdio_users += (uint32_t)change;
	apply_holds(dgram);
}

void dgram_retire(struct dgram *dgram, enum reason reason, bool only_rdma)
{
	struct rx_channel *rdma = dgram->receiver.rx_channels[CHANNEL_RDMA];

	if (dgram->young)
		return;
	if (!only_rdma)
		dgram_bar(dgram, reason);
	else if (rdma)
		rdma->ops->revoke(rdma);
	if (reason != REASON_SHUTDOWN && reason != REASON_HANDED_OFF)
		groups_report_silence(dgram, reason);
	routes_close(dgram, only_rdma);
	for (enum rx_channel_kind kind = only_rdma ? CHANNEL_RDMA : CHANNEL_SHM; kind < CHANNEL_KINDS; kind++)
		rx_channel_close(dgram, kind);
	dgram_want_upkeep(dgram);
}

void dgram_move(struct dgram *dgram, int fd)
{
	dgram_lock(dgram);
	socket_watch_move(&dgram->watch, fd);
	store_relaxed(&dgram->stats->fd, fd);
	dgram_unlock(dgram);
}

void dgram_close(struct dgram *dgram)
{
	dgram_lock(dgram);
	routes_free(dgram);
	/* Once close has returned, the port's next socket must get all that is sent. */
	if (dgram->receiver.rx_channels[CHANNEL_RDMA])
		dgram->receiver.rx_channels[CHANNEL_RDMA]->ops->revoke(dgram->receiver.rx_channels[CHANNEL_RDMA]);
	for (enum rx_channel_kind kind = CHANNEL_SHM; kind < CHANNEL_KINDS; kind++)
		rx_channel_close(dgram, kind);
	groups_free(dgram);
	rx_channels_free_rings(dgram, true);
	dup_filter_free(dgram->receiver.dup_filter);
	dgram->receiver.dup_filter = NULL;
	socket_watch_stop(&dgram->watch);
	if (dgram->stats != &stats_unlisted)
		stats_close(dgram->stats);
	dgram->stats = &stats_unlisted;
	dgram->side[RX].barrier = dgram->side[TX].barrier = REASON_SHUTDOWN;
	dgram->closed = true;
	dgram_unlock(dgram);
}

void dgram_inherit(struct dgram *dgram)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	lock_reset(&dgram->sink_lock);
	for (enum direction direction = RX; direction <= TX; direction++) {
		struct dgram_side *side = &dgram->side[direction];

		lock_reset(&side->lock);
		side->path = PATH_KERNEL;
		side->bytes = side->calls = 0;
	}
	dgram->stats = &stats_unlisted;
	dgram->listed = false;
	dgram->watch.active = false;
	routes_forget(dgram);
	memset(receiver->rx_channels, 0, sizeof(receiver->rx_channels));
	groups_forget_joins(dgram);
	receiver->own_ring = NULL;
	receiver->managed_until = receiver->rdma_until = 0;
	queue_for_each(ring, &dgram->queue) {
		ring->inherited = true;
		ring->release = NULL;
	}
	/* Its next upkeep gives it a record of its own. */
	if (!dgram->young)
		dgram_want_upkeep(dgram);
}

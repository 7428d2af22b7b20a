/* A UDP socket's life, and the upkeep that decides what may leave the kernel. */
#include "base/sys.h"
#include "ring/group_ring.h"
#include "session/owner.h"
#include "socket/polling.h"
#include "udp/dup_filter.h"
#include "udp/route.h"

/* A socket in use is looked after this often, or once a tick of the coarse clock. */
#define UPKEEP_INTERVAL (2 * MILLISECOND)
/* With no sender on its way, only a newcomer or an operator's command can matter. */
#define IDLE_UPKEEP_INTERVAL (10 * MILLISECOND)
/* After these, some reader may look only in the kernel socket. */
#define BLOCKERS_HIDING_QUEUE (BLOCKER_KERNEL_CALL | BLOCKER_IO_URING | BLOCKER_UNSEEN_CALLS)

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

void dgram_init(struct dgram *dgram, int fd, vet_function vet)
{
	const size_t kept = offsetof(struct dgram_side, blockers);

	dgram_lock(dgram);
	for (enum direction direction = RX; direction <= TX; direction++)
		memset((char *)&dgram->side[direction] + kept, 0, sizeof(struct dgram_side) - kept);
	pollable_init(&dgram->pollable, fd, dgram_poll);
	socket_watch_init(&dgram->watch, &dgram->pollable, POLL_INPUT | POLLRDHUP | POLL_ALWAYS);
	sink_init(dgram);
	dgram->stats = &stats_unlisted;
	dgram->next_upkeep = FOREVER;
	dgram->eligibility.vet = vet;
	dgram->reason = REASON_YOUNG;
	dgram->receiver.kernel_spin = config.policy.kernel_spin;
	dgram_unlock(dgram);
}

enum reason dgram_choose_transport(const struct policy *policy, const struct endpoint *remote,
				   bool is_local, const struct transport **transport)
{
	const enum reason reason = eligibility_choose(policy, remote, is_local, transport);

	return reason != REASON_RULE && endpoint_is_link_local(remote) ? REASON_LINK_LOCAL : reason;
}

void dgram_note_policy(struct dgram *dgram, const struct policy *policy)
{
	if (policy->kernel_spin == config.policy.kernel_spin ||
	    policy->kernel_spin == dgram->receiver.kernel_spin)
		return;
	dgram->receiver.kernel_spin = policy->kernel_spin;
	dgram_want_upkeep(dgram);
}

/* A connected socket that waits for answers is a client, whose rule names the server's port. */
static void find_kernel_spin(struct dgram *dgram, const struct endpoint *remote)
{
	struct flow flow = { 0 };

	if (remote)
		flow.remote = *remote;
	if (endpoint_of_socket(&flow.local, dgram_fd(dgram), SYS_getsockname))
		return;
	for (enum role role = remote ? ROLE_CLIENT : ROLE_SERVER; role <= ROLE_SERVER; role++) {
		const struct policy policy =
			config_policy(IPPROTO_UDP, role, &flow, flow.remote.port != 0);

		dgram_note_policy(dgram, &policy);
	}
}

static void apply_options(struct dgram *dgram, bool tx_channels_are_wrong)
{
	const uint32_t capacity = (uint32_t)dgram->options.value[DGRAM_RCVBUF];

	dgram_want_upkeep(dgram);
	rx_channels_follow_options(dgram);
	if (tx_channels_are_wrong)
		routes_close(dgram, false);
	if (capacity == load_relaxed(&dgram->sink.capacity))
		return;
	/* A group's ring grows only with this end's help, and the program may be away by then. */
	if (group_ring_size_for(capacity) >
	    group_ring_size_for(load_relaxed(&dgram->sink.capacity)))
		local_groups_release(dgram, dgram_fd(dgram), NULL);
	dgram_progress(dgram);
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
	stamps_note_options(dgram);
	/* SIGIO comes only from the kernel's queue. */
	if (sys_fcntl(dgram_fd(dgram), F_GETFL, 0) & O_ASYNC)
		dgram_hold_for_option(dgram, POLLIN, SOCKET_OPTION_ASYNC);
}

/* Only now, so that a socket with a single exchange costs no more than its entry in the table. */
static void come_of_age(struct dgram *dgram)
{
	dgram->state = DGRAM_MATURE;
	read_options(dgram);
	if (dgram->eligibility.holders.shared)
		groups_discover(dgram);
}

/* Returns whether those of receiving have changed. */
static bool apply_blockers(struct dgram *dgram, uint32_t barred)
{
	const uint32_t before = dgram->side[RX].blockers;
	const enum reason old_reason = blockers_reason(before | dgram->side[TX].blockers);

	dgram->eligibility.barred = barred;
	for (enum direction direction = RX; direction <= TX; direction++) {
		const uint32_t blockers =
			barred | eligibility_kept(&dgram->eligibility, direction) |
			(dgram->options.keeps[direction] ? BLOCKER_SOCKET_OPTION : 0);

		if (blockers == dgram->side[direction].blockers)
			continue;
		dgram->side[direction].blockers = blockers;
		if (direction == RX)
			dgram->receiver.fails = false;
		if (direction == TX && !(blockers & BLOCKERS_ENDING))
			routes_recall(dgram);
		if (direction == TX)
			routes_close(dgram, false);
		if (blockers)
			dgram_set_reason(dgram, blockers_reason(blockers), NULL, NULL);
	}
	/* A cause that has passed is not to be blamed until the next one comes. */
	if (old_reason && dgram->reason == old_reason && !dgram->side[RX].blockers &&
	    !dgram->side[TX].blockers)
		dgram_set_reason(dgram, REASON_YOUNG, NULL, NULL);
	return dgram->side[RX].blockers != before;
}

/* An exit needs no care: publishers see the process go. */
static void release_groups_if_barred(struct dgram *dgram)
{
	if (dgram->side[RX].blockers & ~(uint32_t)BLOCKER_EXIT)
		local_groups_release(dgram, dgram_fd(dgram), NULL);
}

static void trim(struct timer *timer)
{
	struct dgram *dgram = container_of(timer, struct dgram, idle_timer);

	/* The control thread would hold up a call that is under way, or spinning. */
	if (this_thread.is_control &&
	    (lock_is_held(&dgram->side[RX].lock) || lock_is_held(&dgram->side[TX].lock))) {
		timer_start(timer, trim);
		return;
	}
	dgram_lock(dgram);
	/* Another holder may be the one that writes the socket's own ring. */
	if (dgram->state == DGRAM_MATURE && !dgram->eligibility.holders.shared) {
		bool idle = routes_trim(dgram);

		lock_take(&dgram->sink_lock);
		queue_for_each(ring, &dgram->queue)
			idle &= dgram_ring_trim(ring);
		lock_drop(&dgram->sink_lock);
		/* The very next datagram has to start the timer again. */
		if (idle)
			dgram_want_upkeep(dgram);
		else
			timer_start(timer, trim);
	}
	dgram_unlock(dgram);
}

static void attend(struct dgram *dgram)
{
	if (atomic_exchange(&dgram->receiver.needs_attention, false))
		shared_port_attend(dgram);
}

void dgram_attend(struct dgram *dgram)
{
	if (!load_relaxed(&dgram->receiver.needs_attention))
		return;
	dgram_lock(dgram);
	if (dgram->state == DGRAM_MATURE) {
		attend(dgram);
		local_groups_attend(dgram);
	}
	dgram_unlock(dgram);
}

static void review(struct dgram *dgram)
{
	const uint64_t now = clock_coarse();
	uint32_t barred;

	if (dgram->stats == &stats_unlisted && !process_is_sandboxed)
		dgram_list(dgram);
	if (dgram->state == DGRAM_YOUNG && !process_is_sandboxed)
		come_of_age(dgram);
	barred = eligibility_review(&dgram->eligibility, &dgram->pollable, now);
	/* Another holder may have changed anything. */
	if (dgram->eligibility.barred && !barred) {
		read_options(dgram);
		groups_discover(dgram);
	} else if (!barred && !dgram->options.flow.local.port) {
		apply_options(dgram, options_read_addresses(&dgram->options, dgram_fd(dgram)));
	}
	if (apply_blockers(dgram, barred))
		release_groups_if_barred(dgram);
	store_relaxed(&dgram->next_upkeep,
		      now + (dgram->pollable.managed ? UPKEEP_INTERVAL : IDLE_UPKEEP_INTERVAL));
	rx_channels_revoke(dgram, shared_port_review(dgram, now)
					  ? blockers_reason(dgram->side[RX].blockers)
					  : REASON_PORT_SHARED);
	attend(dgram);
	groups_show_presence(dgram);
	groups_review(dgram, now);
	rx_channels_review(dgram, now);
	routes_review(dgram, now);
	dgram_publish(dgram);
	label_review(dgram);
	if (dgram->queue.count || dgram->sender.tx_channel_count)
		timer_start(&dgram->idle_timer, trim);
}

bool dgram_upkeep(struct dgram *dgram)
{
	bool was_managed, is_news = false;

	dgram_lock(dgram);
	was_managed = dgram->pollable.managed;
	if (dgram->state != DGRAM_CLOSED && dgram_is_due(dgram)) {
		review(dgram);
		is_news = polling_set(&dgram->pollable, dgram->stats, dgram->receiver.kernel_spin,
				      dgram->eligibility.barred);
	}
	is_news |= was_managed != dgram->pollable.managed;
	if (is_news && dgram->pollable.kernel_spin)
		wait_queue_wake(&dgram->pollable.waiters);
	dgram_unlock(dgram);
	return is_news;
}

bool dgram_is_settling(struct dgram *dgram)
{
	bool is_settling;

	dgram_lock(dgram);
	is_settling =
		holders_may_leave_soon(&dgram->eligibility.holders) || routes_are_settling(dgram);
	dgram_unlock(dgram);
	return is_settling;
}

void dgram_refresh(struct dgram *dgram)
{
	dgram_lock(dgram);
	if (dgram->state != DGRAM_YOUNG) {
		dgram->sender.next_sweep = 0;
		dgram_want_upkeep(dgram);
	}
	dgram_unlock(dgram);
}

void dgram_addresses_changed(struct dgram *dgram, const struct endpoint *remote)
{
	bool has_groups = remote && endpoint_is_multicast(remote);
	struct endpoint local;

	local_groups_release(dgram, dgram_fd(dgram), NULL);
	if (dgram->state != DGRAM_YOUNG)
		apply_options(dgram, options_read_addresses(&dgram->options, dgram_fd(dgram)));
	if (config.rules_set_polling)
		find_kernel_spin(dgram, remote);
	if (dgram->receiver.kernel_spin)
		dgram_want_upkeep(dgram);
	if (!config.rule_count)
		return;
	/* A thread that is waiting in the kernel when another joins a group would not hear it. */
	if (!remote && !endpoint_of_socket(&local, dgram_fd(dgram), SYS_getsockname)) {
		has_groups = (endpoint_is_wildcard(&local) || endpoint_is_multicast(&local)) &&
			     config_has_groups_at(&local, false);
		dgram->receiver.expects_groups =
			has_groups && config_wants_rdma() && config_has_groups_at(&local, true);
	}
	if (has_groups)
		dgram_want_upkeep(dgram);
}

void dgram_adopted(struct dgram *dgram)
{
	dgram->sender.group_interface = INTERFACE_UNKNOWN;
	dgram->options.may_reuse = dgram->receiver.local.may_have_joined = true;
	dgram->receiver.local.is_flagged =
		config.rule_count && port_user_is_flagged(dgram_fd(dgram));
	carry_collect(dgram);
	/* It may be in groups already, and a reader that blocked in the kernel would miss them. */
	dgram_addresses_changed(dgram, NULL);
}

bool dgram_follows_option(int level, int name)
{
	return !option_is_harmless(level, name);
}

/* A socket has one filter, and a fast member needs it. */
bool dgram_minds_option(int level, int name, bool sets)
{
	return level == SOL_SOCKET &&
	       (name == SO_ATTACH_FILTER ||
		(sets &&
		 (name == SO_ATTACH_BPF || name == SO_DETACH_FILTER || name == SO_LOCK_FILTER ||
		  name == SO_BINDTODEVICE || name == SO_BINDTOIFINDEX)));
}

void dgram_expect_option(struct dgram *dgram)
{
	local_groups_release(dgram, dgram_fd(dgram), NULL);
}

void dgram_option_set(struct dgram *dgram, int level, int name, const void *value, socklen_t size)
{
	const bool sets_interface = level == SOL_IP && name == IP_MULTICAST_IF;
	struct ip_mreqn request = { 0 };
	bool changed;

	options_note(&dgram->options, dgram_fd(dgram), level, name);
	if (stamping_is_option(level, name))
		stamps_note_options(dgram);
	if (option_is_membership(level, name))
		groups_note_option(dgram, level, name, value, size);
	else if (!option_matters(level, name))
		dgram_hold_for_option(dgram, BOTH_DIRECTIONS, SOCKET_OPTION_ID(level, name));
	if (sets_interface) {
		if (size >= sizeof(request))
			memcpy(&request, value, sizeof(request));
		dgram->sender.group_interface = request.imr_ifindex;
	}
	if (dgram->state == DGRAM_YOUNG)
		return;
	changed = options_update(&dgram->options, dgram_fd(dgram), level, name) || sets_interface;
	if (changed)
		routes_recall(dgram);
	if (tap_is_on() && level == SOL_UDP && name == UDP_CORK)
		dgram_tap_uncork(dgram);
	apply_options(dgram, changed);
}

void dgram_bar(struct dgram *dgram, uint32_t blockers)
{
	const uint32_t before = dgram->side[RX].blockers;
	bool has_changed;

	if (dgram->state == DGRAM_YOUNG)
		return;
	has_changed = apply_blockers(dgram, blockers);
	if (dgram->side[RX].blockers & ~before & BLOCKERS_HIDING_QUEUE)
		dgram_requeue(dgram, dgram_fd(dgram), true);
	/* The child may exec, by when later datagrams would be in the kernel socket. */
	else if (blockers == BLOCKER_SHARED && !before)
		dgram_requeue(dgram, dgram_fd(dgram), false);
	if (has_changed)
		release_groups_if_barred(dgram);
	if (blockers)
		groups_flag(dgram, dgram_fd(dgram));
	rx_channels_revoke(dgram, blockers_reason(dgram->side[RX].blockers));
	dgram_want_upkeep(dgram);
}

void dgram_expect_fork(struct dgram *dgram)
{
	dgram_bar(dgram, BLOCKER_SHARED);
	/* RDMA goes on bringing a group's datagrams, which the child reads from the same ring. */
	if (!process_is_sandboxed && !dgram->receiver.rx_channels[CHANNEL_GROUPS])
		carry_leave(dgram, dgram_fd(dgram), false);
}

void dgram_hand_off(struct dgram *dgram, int fd, bool in_vfork_child)
{
	if (dgram->state == DGRAM_YOUNG)
		return;
	groups_flag(dgram, fd);
	groups_report_silence(dgram, REASON_HANDED_OFF);
	/* The next program would read again what this one has had over RDMA. */
	if (dgram->receiver.dup_filter && !in_vfork_child)
		copies_purge(dgram);
	sink_set_refusal(dgram, REASON_HANDED_OFF);
	dgram_requeue(dgram, fd, true);
	local_groups_release(dgram, fd, NULL);
	dgram_want_upkeep(dgram);
	if (!in_vfork_child)
		dgram_bar(dgram, BLOCKER_HANDED_OFF);
	/* What was on its way over RDMA has come by now. */
	if (dgram->receiver.rx_channels[CHANNEL_FABRIC])
		dgram_requeue(dgram, fd, true);
	carry_leave(dgram, fd, true);
}

static void apply_holds(struct dgram *dgram)
{
	if (dgram->state != DGRAM_YOUNG)
		dgram_bar(dgram, dgram->eligibility.barred);
}

void dgram_hold(struct dgram *dgram, uint32_t directions, enum blocker blocker)
{
	eligibility_hold(&dgram->eligibility, directions, blocker, FOREVER);
	apply_holds(dgram);
}

void dgram_hold_for_option(struct dgram *dgram, uint32_t directions, uint32_t option)
{
	eligibility_blame(&dgram->eligibility, option);
	dgram_hold(dgram, directions, BLOCKER_SOCKET_OPTION);
}

void dgram_count_stdio(struct dgram *dgram, uint32_t directions, int change)
{
	eligibility_count_stdio(&dgram->eligibility, directions, change);
	apply_holds(dgram);
}

void dgram_retire(struct dgram *dgram, uint32_t blockers, bool only_devices)
{
	struct rx_channel *fabric = dgram->receiver.rx_channels[CHANNEL_FABRIC];

	if (dgram->state == DGRAM_YOUNG)
		return;
	if (!only_devices)
		dgram_bar(dgram, blockers);
	else if (fabric)
		fabric->ops->revoke(fabric);
	if (blockers & ~(BLOCKERS_ENDING | BLOCKER_HANDED_OFF))
		groups_report_silence(dgram, blockers_reason(blockers));
	routes_close(dgram, only_devices);
	for (enum rx_channel_kind kind = only_devices ? CHANNEL_FABRIC : CHANNEL_LOCAL;
	     kind < CHANNEL_KINDS; kind++)
		rx_channel_close(dgram, kind);
	if (!only_devices)
		shared_port_close(dgram);
	if (blockers & (BLOCKER_EXIT | BLOCKER_HANDED_OFF))
		carry_let_go(dgram);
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
	timer_stop(&dgram->idle_timer);
	routes_free(dgram);
	/* Once close has returned, the port's next socket must get all that is sent. */
	if (dgram->receiver.rx_channels[CHANNEL_FABRIC])
		dgram->receiver.rx_channels[CHANNEL_FABRIC]->ops->revoke(
			dgram->receiver.rx_channels[CHANNEL_FABRIC]);
	for (enum rx_channel_kind kind = CHANNEL_LOCAL; kind < CHANNEL_KINDS; kind++)
		rx_channel_close(dgram, kind);
	shared_port_close(dgram);
	local_groups_close(dgram);
	groups_free(dgram);
	rx_channels_free_rings(dgram, true);
	dup_filter_free(dgram->receiver.dup_filter);
	dgram->receiver.dup_filter = NULL;
	socket_watch_stop(&dgram->watch);
	label_review(dgram);
	if (dgram->stats != &stats_unlisted)
		stats_close(dgram->stats);
	dgram->stats = &stats_unlisted;
	dgram->side[RX].blockers = dgram->side[TX].blockers = BLOCKER_SHUTDOWN;
	dgram->state = DGRAM_CLOSED;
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
	dgram->label.given = (struct stats_label){ 0 };
	dgram->idle_timer = (struct timer){ 0 };
	dgram->watch.active = false;
	routes_forget(dgram);
	error_queue_free(&dgram->errors);
	dgram->kept_error = 0;
	memset(receiver->rx_channels, 0, sizeof(receiver->rx_channels));
	local_groups_forget(dgram);
	groups_forget(dgram);
	receiver->port = (struct shared_port){ .is_exposed = true };
	receiver->own_ring = NULL;
	receiver->open_path = PATH_KERNEL;
	receiver->managed_until = receiver->fabric_until = 0;
	queue_for_each(ring, &dgram->queue) {
		ring->inherited = true;
		ring->file.is_maker = false;
		if (!ring->file.inode)
			ring->release = NULL;
	}
	/* Its next upkeep gives it a record of its own. */
	if (dgram->state != DGRAM_YOUNG)
		dgram_want_upkeep(dgram);
}

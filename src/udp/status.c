/* Keeps a UDP socket's path and reason where `shunt stat`, the log and the API can see them. */
#include "base/log.h"
#include "udp/internal.h"

uint32_t dgram_blamed_option(const struct dgram *dgram)
{
	const uint32_t *keeps = dgram->options.keeps;

	if (dgram->eligibility.option)
		return dgram->eligibility.option;
	if (keeps[RX] || keeps[TX])
		return keeps[RX] ? keeps[RX] : keeps[TX];
	return load_relaxed(&dgram->flow_option);
}

enum reason dgram_blame(struct dgram *dgram, uint32_t option)
{
	store_relaxed(&dgram->flow_option, option);
	return REASON_SOCKET_OPTION;
}

void dgram_publish(const struct dgram *dgram)
{
	const struct direction_stats *sides = dgram->stats->direction;
	const bool fast = load_relaxed(&sides[RX].path) || load_relaxed(&sides[TX].path);

	store_relaxed(&dgram->stats->option, dgram_blamed_option(dgram));
	stats_set_reason(dgram->stats, fast ? REASON_NONE : dgram->reason);
}

void dgram_set_path(struct dgram *dgram, enum direction direction, enum path path,
		    enum reason cause)
{
	struct dgram_side *side = &dgram->side[direction];

	if (side->path == path)
		return;
	if (!side->path) {
		dgram->stats->upgrades++;
		log_info("fd %d: UDP %s upgraded to %s", dgram_fd(dgram),
			 direction == RX ? "receiving" : "sending", path_name(path));
	}
	/* What a return to the kernel will mean, unless a cause is named for it. */
	if (path && !dgram->side[!direction].blockers)
		dgram->reason = REASON_PEER_LEFT;
	if (path)
		dgram->logged = REASON_NONE;
	side->path = path;
	if (side->blockers)
		cause = blockers_reason(side->blockers);
	stats_set_path(dgram->stats, direction, path, cause ? cause : REASON_PEER_LEFT);
	dgram_publish(dgram);
}

/* Whether an operator who asked for a fast path would call this a fallback. */
bool reason_is_missed_path(enum reason reason, const struct policy *policy)
{
	if (reason == REASON_RULE)
		return policy->path != ALLOW_KERNEL;
	return reason != REASON_IDLE && reason_is_fallback(reason);
}

static NOINLINE void log_fallback(const struct dgram *dgram, enum reason reason,
				  const struct flow *flow, const struct policy *policy)
{
	char local[ENDPOINT_TEXT_SIZE], remote[ENDPOINT_TEXT_SIZE], cause[SOCKET_OPTION_CAUSE_SIZE];

	log_write(policy->on_fallback == FALLBACK_QUIET ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR,
		  "fd %d UDP %s -> %s: on the kernel: %s (%s)", dgram_fd(dgram),
		  endpoint_format(&flow->local, local), endpoint_format(&flow->remote, remote),
		  reason_name(reason),
		  socket_option_cause(reason, dgram_blamed_option(dgram), cause));
}

void dgram_set_reason(struct dgram *dgram, enum reason reason, const struct flow *flow,
		      const struct policy *policy)
{
	bool is_news = atomic_exchange(&dgram->reason, reason) != reason &&
		       log_threshold >= LOG_LEVEL_INFO;

	if (!policy)
		policy = &config.policy;
	if (reason_is_missed_path(reason, policy)) {
		/* The reason may have been set before it was known which rule it falls under. */
		if (policy->on_fallback != FALLBACK_QUIET)
			is_news = atomic_exchange(&dgram->logged, reason) != reason;
		if (is_news)
			log_fallback(dgram, reason, flow ? flow : &dgram->options.flow, policy);
	}
	dgram_publish(dgram);
}

void dgram_lose_input(struct dgram *dgram, enum reason reason, const struct flow *flow)
{
	dgram->receiver.loss = reason;
	dgram_set_reason(dgram, reason, flow, NULL);
}

bool reason_fails(enum reason reason, const struct policy *policy)
{
	return policy->on_fallback == FALLBACK_FAIL && reason_is_missed_path(reason, policy) &&
	       !reason_is_passing(reason);
}

void dgram_refuse(struct dgram *dgram, enum reason reason, const struct flow *flow,
		  const struct policy *policy)
{
	dgram_set_reason(dgram, reason, flow, policy);
	dgram->receiver.fails |= reason_fails(reason, policy);
}

void dgram_count_kernel(struct dgram *dgram, enum direction direction, unsigned int calls,
			size_t size)
{
	struct direction_stats *stats = &dgram->stats->direction[direction];
	struct dgram_side *side = &dgram->side[direction];

	if (likely(dgram->listed)) {
		stats_add(&stats->kernel_calls, calls);
		stats_add(&stats->kernel_bytes, size);
		return;
	}
	side->calls += calls;
	side->bytes += size;
	if (side->calls >= config.upgrade.after_calls && !process_is_sandboxed)
		dgram_want_upkeep(dgram);
}

void dgram_list(struct dgram *dgram)
{
	dgram->stats = (dgram->listed ? stats_try_open : stats_open)(dgram_fd(dgram), IPPROTO_UDP);
	dgram->listed = true;
	for (enum direction direction = RX; direction <= TX; direction++) {
		const struct dgram_side *side = &dgram->side[direction];

		dgram_count_kernel(dgram, direction, side->calls, side->bytes);
		stats_set_path(dgram->stats, direction, side->path, REASON_NONE);
	}
	dgram_publish(dgram);
}

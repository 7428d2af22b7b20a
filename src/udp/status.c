/* Keeps a UDP socket's path and reason where `shunt stat`, the log and the API can see them. */
#include "base/log.h"
#include "session/owner.h"
#include "udp/internal.h"

/* Every fast sender begins with the kernel, and has a lease or a lookup to renew now and then. */
#define KERNEL_RUN_PATIENCE SECOND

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

enum reason dgram_explain_silence(const struct dgram *dgram, const struct endpoint *source)
{
	return dgram->reason != REASON_NO_ANSWER && source->port && owner_has_closed(source)
		       ? REASON_PEER_LEFT
		       : REASON_NO_ANSWER;
}

static uint64_t fast_reads(const struct dgram *dgram)
{
	return load_relaxed(&dgram->stats->direction[RX].fast_calls);
}

void dgram_set_open_path(struct dgram *dgram, enum path path)
{
	struct dgram_receiver *receiver = &dgram->receiver;

	if (path && !receiver->open_path)
		receiver->loss = REASON_NONE;
	if (path != receiver->open_path || fast_reads(dgram) != receiver->kernel_run.fast_calls)
		receiver->kernel_run = (struct kernel_run){ 0 };
	receiver->open_path = path;
	if (!receiver->kernel_run.verdict)
		dgram_set_path(dgram, RX, path, receiver->loss);
}

static enum reason judge_kernel_run(const struct dgram *dgram, uint64_t now)
{
	const struct dgram_receiver *receiver = &dgram->receiver;

	if (now - receiver->kernel_run.since >= KERNEL_RUN_PATIENCE)
		return receiver->copies.last_fast &&
				       now - receiver->copies.last_fast < KERNEL_RUN_PATIENCE
			       ? REASON_MIRROR_FIRST
			       : REASON_NO_FAST_SENDER;
	/* A join, unlike the other ways in, does not show that there is a fast sender. */
	return !fast_reads(dgram) && groups_are_joined(dgram) ? REASON_OFFERED : REASON_NONE;
}

/* All the work is the kernel's reads', so that the fast ones have none. */
static void extend_kernel_run(struct dgram *dgram)
{
	struct kernel_run *run = &dgram->receiver.kernel_run;
	const uint64_t now = clock_coarse();
	enum reason verdict;

	if (!run->since || run->fast_calls != fast_reads(dgram))
		*run = (struct kernel_run){ now, fast_reads(dgram), REASON_NONE };
	verdict = judge_kernel_run(dgram, now);
	if (!verdict || (verdict == run->verdict && dgram->reason != REASON_OFFERED))
		return;
	run->verdict = verdict;
	dgram_set_reason(dgram, verdict, NULL, NULL);
	dgram_set_path(dgram, RX, PATH_KERNEL, verdict);
}

void dgram_count_kernel(struct dgram *dgram, enum direction direction, unsigned int calls,
			size_t size)
{
	struct direction_stats *stats = &dgram->stats->direction[direction];
	struct dgram_side *side = &dgram->side[direction];

	if (unlikely(!load_relaxed(&dgram->label.first_use)) && calls) {
		store_relaxed(&dgram->label.first_use, (uint8_t)(1 + direction));
		if (dgram->listed)
			dgram_want_upkeep(dgram);
	}
	if (likely(dgram->listed)) {
		stats_add(&stats->kernel_calls, calls);
		stats_add(&stats->kernel_bytes, size);
		if (direction == RX && dgram->receiver.open_path && dgram->stats != &stats_unlisted)
			extend_kernel_run(dgram);
		return;
	}
	side->calls += calls;
	side->bytes += size;
	if (side->calls >= config.upgrade.after_calls && !process_is_sandboxed)
		dgram_want_upkeep(dgram);
}

void dgram_list(struct dgram *dgram)
{
	dgram->stats =
		(dgram->listed ? stats_try_open : stats_open)(dgram_fd(dgram), IPPROTO_UDP, 0);
	dgram->listed = true;
	for (enum direction direction = RX; direction <= TX; direction++) {
		const struct dgram_side *side = &dgram->side[direction];

		dgram_count_kernel(dgram, direction, side->calls, side->bytes);
		stats_set_path(dgram->stats, direction, side->path, REASON_NONE);
	}
	dgram_publish(dgram);
}

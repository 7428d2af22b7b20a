/* Why an offer really failed. A transport sees only silence, which may have an innocent cause. */
#include "base/sys.h"
#include "tcp/internal.h"
#include "tcp/position.h"

/* Less than any offer lives. One that fails sooner has met a peer under Shunt on its way out. */
#define SHORTEST_SILENCE (250 * MILLISECOND)
/* A peer that has closed answers with a reset, so one that takes this many is still reading. */
#define SENDS_AFTER_FIN 16
/* A peer makes its own offer only within a call, and only after several. */
#define CALLS_TO_ANSWER 16

static uint32_t calls_of(const struct stream *stream)
{
	return load_relaxed(&stream->side[RX].calls) + load_relaxed(&stream->side[TX].calls);
}

void verdict_note_offer(struct stream *stream, uint64_t now)
{
	stream->offered_at = now;
	stream->calls_at_offer = calls_of(stream);
}

static bool peer_has_closed(struct stream *stream)
{
	const uint32_t sends = load_relaxed(&stream->side[TX].calls) + 1;
	const int state = tcp_state(stream_fd(stream));

	if (state != STATE_CLOSE_WAIT)
		return state >= 0 && state != STATE_ESTABLISHED && state != STATE_FIN_WAIT1 &&
		       state != STATE_FIN_WAIT2;
	if (!stream->sends_at_fin)
		stream->sends_at_fin = sends;
	return sends - stream->sends_at_fin < SENDS_AFTER_FIN;
}

/* Two ends that only look for each other never meet, so their silence does not refute these. */
static bool shows_at_meeting(enum reason reason)
{
	switch (reason) {
	case REASON_PEER_UNVERIFIED:
	case REASON_VERSION:
	case REASON_PROTOCOL:
	case REASON_KEY_MISMATCH:
	case REASON_NO_TCP_DIAG:
	case REASON_NO_ENTROPY:
	case REASON_NO_MEMORY:
	case REASON_NO_LOCKED_MEMORY:
	case REASON_NO_QUEUE_PAIRS:
	case REASON_PEER_SHORTAGE:
		return true;
	default:
		return false;
	}
}

static enum reason judge_silence(struct stream *stream, enum reason reason, uint64_t now)
{
	const uint32_t kept = stream->eligibility.kept[TX] & ~BLOCKERS_ENDING;

	/* The peer may have the same cause, and give up the link before this end sees why. */
	if (reason == REASON_NO_ANSWER && kept)
		return blockers_reason(kept);
	if (reason == stream->reason ||
	    (stream->only_looked && reason == REASON_NO_ANSWER && shows_at_meeting(stream->reason)))
		return stream->reason;
	if (peer_has_closed(stream))
		return REASON_PEER_LEFT;
	if (reason != REASON_NO_ANSWER || stream->only_looked)
		return reason;
	if (now - stream->offered_at < SHORTEST_SILENCE)
		return REASON_PEER_LEFT;
	/* The second offer, which follows at once, has the last word. */
	return stream->failed_offers == 1 &&
			       calls_of(stream) - stream->calls_at_offer < CALLS_TO_ANSWER
		       ? REASON_OFFERED
		       : reason;
}

enum reason verdict_on_offer(struct stream *stream, enum reason reason, uint64_t now)
{
	struct endpoint remote;

	/* Nor does the kernel name the owner of a socket that has closed. */
	if (reason == REASON_NO_ANSWER || reason == REASON_PEER_UNVERIFIED)
		return judge_silence(stream, reason, now);
	if (reason == stream->reason ||
	    !(stream->peer_is_remote || stream->policy.path == ALLOW_RDMA) ||
	    endpoint_of_socket(&remote, stream_fd(stream), SYS_getpeername))
		return reason;
	return eligibility_explain(reason, stream->reason, &stream->policy, &remote, 0);
}

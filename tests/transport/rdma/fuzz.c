/*
 * A libFuzzer target for all that an RC peer controls: the handshake, notes, immediates, probe
 * results and the resume header. It tests parsing only, so the queue pair is a dummy and nothing is
 * sent.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "transport/rdma/rc/rc.h"

#define RING_SIZE 4096
#define LARGE_SIZE (4 * RING_SIZE)
#define DEPTH 8

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct input {
	const uint8_t *data;
	size_t size;
};

/* In place of life.c's, which would stop the queue pair. */
void rc_break(struct rc *rc, enum reason reason)
{
	if (!rc->broken)
		rc->broken = (uint8_t)reason;
}

void rc_break_fabric(struct rc *rc)
{
	rc_break(rc, REASON_LINK_FAILED);
}

static void take(struct input *input, void *to, size_t size)
{
	const size_t count = min_size(size, input->size);

	memset(to, 0, size);
	memcpy(to, input->data, count);
	input->data += count;
	input->size -= count;
}

/* Mostly small, so that the input gets past the range checks. */
static uint64_t take_number(struct input *input)
{
	uint64_t number = 0;
	uint8_t width;

	take(input, &width, 1);
	take(input, &number, width < 128 ? 1 : width < 240 ? 2 : 8);
	return number;
}

/* Out of line, so that a stack trace shows which check failed. */
static NOINLINE void require(bool condition)
{
	if (!condition)
		abort();
}

static void fuzz_handshake(struct input *input)
{
	struct wire_transcript transcript;

	take(input, &transcript, sizeof(transcript));
	wire_sign_request(&transcript);
	wire_sign_reply(&transcript);
	if (!wire_check_request(&transcript, 0) && !wire_check_reply(&transcript, 0))
		require(transcript.reply.prefix.ring_shift >= WIRE_MIN_RING_SHIFT &&
			transcript.reply.prefix.ring_shift <= WIRE_MAX_RING_SHIFT);
	wire_check_hello(&transcript);
	wire_check_rejection(&transcript);
}

static void peer_writes_note(struct rc *rc, struct input *input)
{
	struct wire_note *note = &rc->queues.scratch->control.note;
	const uint64_t value = take_number(input);
	const size_t offset = take_number(input) % (offsetof(struct wire_note, checksum) / 4) * 4;

	memcpy((char *)note + offset, &value, offset % 8 ? 4 : 8);
	note->checksum = wire_note_checksum(note);
}

static void peer_rings(struct rc *rc, struct input *input)
{
	struct ibv_wc entry = { .opcode = IBV_WC_RECV_RDMA_WITH_IMM };

	take(input, &entry.imm_data, sizeof(entry.imm_data));
	entry.byte_len = (uint32_t)take_number(input);
	rc_received(&rc->cq_client, &entry, 1);
}

static void act(struct rc *rc, struct input *input)
{
	struct ring_control *control = rc->link.rx.control;

	switch (take_number(input) % 8) {
	case 0:
		peer_writes_note(rc, input);
		return;
	case 1:
		peer_rings(rc, input);
		return;
	case 2:
		rc->sending.seen.intent = wire_scramble(take_number(input));
		rc->sending.probes_done = rc->sending.probes_posted = rc->sending.probes_wanted;
		break;
	case 3:
		control->head = ring_position(control->tail);
		rc_begin_welcome(rc);
		break;
	case 4:
		rc_begin_seal_rx(rc);
		break;
	case 5:
		rc_begin_open(rc, 0);
		break;
	case 6:
		if (rc->tx.stage == TX_OPEN)
			rc->tx.committed = rc->tx.intent =
				min_u64(rc->tx.committed + min_u64(take_number(input), RING_SIZE),
					max_u64(rc->tx.head, rc->tx.round_start) + RING_SIZE);
		break;
	default:
		rc_begin_seal_tx(rc);
	}
	rc_advance(rc);
}

static void check_cursors(const struct rc *rc)
{
	const struct ring_control *rx = rc->link.rx.control, *tx = rc->link.tx.control;

	require(ring_position(rx->tail) - rx->head <= rc->link.rx.size);
	require(rc->link.rx.size <= LARGE_SIZE && rc->link.tx.size <= LARGE_SIZE);
	require((rx->tail & (RING_OPEN | RING_WELCOME)) != (RING_OPEN | RING_WELCOME));
	require(tx->head <= rc->tx.committed);
	require(rc->resume_out.header.end - rc->resume_out.header.start <= rc->link.tx.size);
}

static void resume(struct rc *rc, struct input *input)
{
	struct wire_resume header = { .start = take_number(input), .end = take_number(input) };
	int ends[2];

	require(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	header.nonce[0] = take_number(input) == 1;
	require(write(ends[1], &header, take_number(input) % (sizeof(header) + 1)) >= 0);
	require(write(ends[1], input->data, input->size) >= 0);
	if (rc->link.tx_unsettled)
		rc_settle_tx(&rc->link, ends[0]);
	shutdown(ends[1], SHUT_WR);
	for (int turn = 0; rc->link.rx_unsettled && rc_settle_rx(&rc->link, ends[0]) == -EAGAIN;)
		require(++turn < 3);
	close(ends[0]);
	close(ends[1]);
}

static int take_receives(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	(void)qp, (void)first, (void)refused;
	return 0;
}

static void fuzz_link(struct input *input)
{
	static uint8_t rings[2 * RING_SIZE], large[2][LARGE_SIZE];
	static struct ibv_mr region;
	static struct wire_imm imms[DEPTH];
	static struct ibv_context context = { .ops.post_recv = take_receives };
	static struct ibv_qp qp = { .context = &context };
	struct rc_controls controls = { 0 };
	struct rc_scratch scratch = { 0 };
	struct list jobs = LIST_INIT(jobs);
	struct rc rc = { .link = { .rx = { &controls.rx, rings, RING_SIZE },
				   .tx = { &controls.tx, rings + RING_SIZE, RING_SIZE },
				   .mapping = rings },
			 .queues = { .qp.handle = &qp,
				     .mr = &region,
				     .imms = imms,
				     .scratch = &scratch,
				     .ring_size = RING_SIZE,
				     .receive_depth = DEPTH },
			 .connected = true,
			 .armed = true };

	/* There is no worker, so the job looks as if it were posted already. */
	list_append(&jobs, &rc.job.node);
	if (take_number(input) % 2) {
		rc.rx.large = (struct rc_large_ring){ large[RX], LARGE_SIZE, &region };
		rc.tx.large = (struct rc_large_ring){ large[TX], LARGE_SIZE, &region };
		rc.own.writer_ring.size = LARGE_SIZE;
	}
	for (uint64_t steps = take_number(input) % 64; steps && !rc.broken; steps--) {
		act(&rc, input);
		check_cursors(&rc);
	}
	rc_break(&rc, REASON_LINK_FAILED);
	rc_abandon_rounds(&rc);
	resume(&rc, input);
	check_cursors(&rc);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_handshake(&(struct input){ data, size });
	fuzz_link(&(struct input){ data, size });
	return 0;
}

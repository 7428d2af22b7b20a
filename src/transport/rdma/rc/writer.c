/* The writing end of a round: open, follow the reader, end. */
#include "transport/rdma/rc/cursors.h"

static void set_tx_word(const struct rc *rc, uint64_t state)
{
	atomic_store(&rc->link.tx.control->tail, ring_advance(state, rc->tx.committed));
}

static void close_tx(struct rc *rc)
{
	rc->tx.stage = TX_CLOSED;
	rc_end_shortcuts(rc);
	rc->own.writer_phase = WIRE_CLOSED;
	rc->own.writer_end = rc->tx.committed;
	set_tx_word(rc, 0);
	rc_wake_writer(rc);
}

static void confirm_tx(struct rc *rc)
{
	rc->tx.stage = TX_CONFIRMING;
	rc->own.writer_phase = WIRE_CLOSED;
	rc->own.writer_end = rc->tx.committed;
	rc->tx.ticket = rc_announce(rc, NOTE_WITH_IMM);
}

/* The reader has every byte up to the end that it names. */
static void reader_closed(struct rc *rc)
{
	struct rc_transmitting *tx = &rc->tx;

	if (rc->peer.reader_end != tx->committed && rc->peer.reader_end != tx->intent) {
		rc_break(rc, REASON_PROTOCOL);
		return;
	}
	tx->committed = tx->intent = rc->peer.reader_end;
	/* It has fetched what was not posted, which need only be counted. */
	rc->own.quiet_tail += tx->committed - tx->sent;
	tx->told += tx->committed - tx->sent;
	tx->sent = tx->committed;
	rc_expose(&rc->queues.scratch->control.probe_area.intent, wire_scramble(tx->intent));
	/* The link is about to go, perhaps before the reader has learnt that its note landed. */
	if (rc->evicting && tx->stage != TX_CONFIRMING)
		confirm_tx(rc);
	else if (!rc->evicting || rc_is_proven(rc, tx->ticket))
		close_tx(rc);
}

static void tx_note_landed(struct rc *rc)
{
	struct rc_transmitting *tx = &rc->tx;

	if (tx->stage == TX_OPENING) {
		tx->stage = TX_OPEN;
		set_tx_word(rc, RING_OPEN);
	} else if (tx->stage == TX_ENDING) {
		confirm_tx(rc);
	} else if (tx->stage == TX_CONFIRMING) {
		close_tx(rc);
	}
}

void rc_follow_reader(struct rc *rc)
{
	const struct wire_note *peer = &rc->peer;
	struct rc_transmitting *tx = &rc->tx;

	if ((tx->stage == TX_OPEN || tx->stage == TX_DECIDING) && rc_reader_is_sealing(rc))
		store_relaxed(&rc->link.tx_is_growing, rc_awaits_growth(rc));
	if (tx->stage >= TX_OPEN && rc_reader_has_closed(rc))
		reader_closed(rc);
	else if ((tx->stage == TX_WELCOME || tx->stage == TX_OPENING) && rc_reader_is_sealing(rc))
		close_tx(rc);
	else if (rc_is_proven(rc, tx->ticket))
		tx_note_landed(rc);
	if (tx->stage == TX_CLOSED && peer->reader_round != tx->round) {
		tx->round = peer->reader_round;
		if (peer->reader_phase == WIRE_OPEN && !rc->evicting) {
			tx->stage = TX_WELCOME;
			set_tx_word(rc, RING_WELCOME);
			rc_wake_writer(rc);
		}
	}
	store_relaxed(&rc->link.tx.control->kernel_read, peer->kernel_read);
	rc_take_head(rc);
}

/* False if the reader has chosen one that is no longer on offer. It will see that, and seal. */
static bool take_readers_ring(struct rc *rc)
{
	const struct wire_ring *ring = &rc->peer.reader_ring;
	const struct rc_large_ring *large = &rc->tx.large;
	struct rc_sending *sending = &rc->sending;

	if (ring->size && (!large->mr || rc->tx.is_shrinking || ring->size > large->size ||
			   ring->size < rc->queues.ring_size || !is_power_of_two(ring->size)))
		return false;
	rc_choose_ring(rc, TX, ring->size);
	sending->remote_ring = ring->size ? ring->address : rc->queues.peer.address;
	sending->piece.lkey = (ring->size ? large->mr : rc->queues.mr)->lkey;
	sending->request = (struct ibv_send_wr){
		.sg_list = &sending->piece,
		.num_sge = 1,
		.wr.rdma.rkey = ring->size ? ring->key : rc->queues.peer.key,
	};
	return true;
}

bool rc_begin_open(struct rc *rc, uint64_t kernel_start)
{
	if (rc->tx.stage != TX_WELCOME || rc->evicting || !take_readers_ring(rc))
		return false;
	rc->tx.stage = TX_OPENING;
	rc->tx.round_start = rc->tx.committed;
	rc->own.writer_round = rc->tx.round;
	rc->own.writer_phase = WIRE_OPEN;
	rc->own.kernel_start = kernel_start;
	store_relaxed(&rc->link.tx.control->kernel_start, kernel_start);
	rc->tx.ticket = rc_announce(rc, NOTE_WITH_IMM);
	return true;
}

void rc_begin_seal_tx(struct rc *rc)
{
	if (rc->tx.stage != TX_OPEN)
		return;
	rc->tx.stage = TX_ENDING;
	rc_end_shortcuts(rc);
	rc->sending.before_note = rc->sending.posted;
	rc->own.writer_phase = WIRE_CLOSING;
	rc->own.writer_end = rc->tx.committed;
	rc->tx.ticket = rc_announce(rc, NOTE_WITH_IMM);
}

void rc_abandon_tx(struct rc *rc)
{
	struct rc_transmitting *tx = &rc->tx;

	tx->left_unread = load_relaxed(&rc->broken) == REASON_PEER_LEFT && rc_may_have_unread(rc) &&
			  !rc->peer.shut_down && !rc->link.rx_unsettled;
	if (tx->stage >= TX_OPEN && tx->stage != TX_CONFIRMING) {
		tx->committed = tx->intent;
		/* What the stream may have overwritten, the reader has said that it has. */
		rc->resume_out.header.start = max_u64(tx->head, tx->round_start);
		rc->resume_out.header.end = tx->committed;
		rc->resume_out.size =
			sizeof(struct wire_resume) + tx->committed - rc->resume_out.header.start;
	}
	/* The second keeps the stream from dropping the link before the verdict. */
	if (rc->resume_out.size || tx->left_unread)
		atomic_store(&rc->link.tx_unsettled, true);
	close_tx(rc);
}

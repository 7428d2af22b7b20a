/*
 * A link over one RC queue pair. The application's threads drive it; the worker steps in when they
 * are away. Either may take any step, so every wait is a stage that whoever comes next moves on.
 *
 *   setup.c    what the rendezvous does to a link
 *   queues.c   makes and destroys the verbs objects
 *   post.c     turns what is due into work requests, and takes their completions
 *   cursors.h  shows the stream how far the peer has written and read
 *   news.c     takes in the peer's notes and immediate data
 *   reader.c   opens and closes the rx ring
 *   writer.c   opens and closes the tx ring
 *   ops.c      what the stream calls
 *   growth.c   gives a busy direction a larger ring, and takes it back
 *   resume.c   moves undelivered bytes to the TCP connection after a failure
 *   life.c     the end of a link
 *   health.c   deadlines, eviction, and what else is due while nobody calls
 */
#pragma once

#include "base/direction.h"
#include "transport/rdma/device/qp.h"
#include "transport/rdma/rc/setup.h"

/* The longest that bytes wait in the ring after their reader has returned credits. */
#define RETRY_PAUSE_WITH_BYTES MILLISECOND

enum rx_stage {
	RX_CLOSED,
	RX_WELCOME,   /* and open, once rx.opened */
	RX_SEALING,   /* SEAL is on its way; the probe behind it brings the writer's intent */
	RX_PULLING,   /* reading what has not arrived out of the writer's ring */
	RX_CONFIRMING /* telling the writer that nothing is missing */
};

enum tx_stage {
	TX_CLOSED,
	TX_WELCOME,
	TX_OPENING, /* no byte is committed until the reader is known to have kernel_start */
	TX_OPEN,
	TX_DECIDING, /* a commit crossed the reader's SEAL, and the reader says whether it counts */
	TX_ENDING,   /* END is on its way */
	TX_CONFIRMING /* telling the reader that no resume header will come */
};

enum note_urgency {
	NOTE_NONE,
	NOTE_QUIET,
	NOTE_WITH_IMM
};

/* The registered memory behind the rings. The peer can write here too, to its own harm only. */
struct rc_scratch {
	struct wire_control control;
	/* Work requests' own bytes. Only one of each kind is under way, or its bytes do not matter.
	 */
	struct wire_probe_area probed;
	struct wire_note note;
	struct wire_hello hello;
	uint64_t ignored;
	uint8_t backlogs_begun;
};

/* Only the worker sets these, and the stream's thread takes the memory into use and out of it. */
struct rc_large_ring {
	uint8_t *data;
	uint32_t size;
	struct ibv_mr *mr; /* NULL once no round may use it */
};

struct rc_queues {
	struct device *device;
	struct rdma_cm_id *id;
	struct qp qp;
	struct ibv_mr *mr;
	struct ibv_cq *send_cq;
	struct shared_cq *receive_cq;
	uint32_t send_depth, receive_depth;
	/* Of each of the two rings that the link starts with. */
	uint32_t ring_size;
	bool iwarp;
	/* It could not be destroyed, and its completions go on naming this object. */
	bool has_stray_qp;
	/* The listener's port's, as an enum ibv_mtu; 0 if it is not known. */
	uint8_t mtu_limit;
	struct rc_scratch *scratch;
	/* For iWARP: one for each place in the send queue, and in the receive queue. */
	struct wire_imm *sent_imms, *imms;
	struct wire_region peer;
};

struct rc_sending {
	/* Counts of work requests. `proven` ones are known to have reached the peer. */
	uint32_t posted, completed, proven, last_signalled, last_read, last_probe;
	/* The next note waits until this one is proven. */
	uint32_t before_note;
	uint32_t unsignalled_bytes;
	bool signal_next, pull_due, nudge_due;
	/* An immediate is owed: to return room or credits, or for a note that went without. */
	bool imm_due;
	/* Bytes are not to wait for a credit any longer. */
	bool flush_due;
	/* While credits are lacking: when the worker looks next, or 0, and what it saw last. */
	uint64_t retry_time, retry_pause, committed_at_retry;
	unsigned int retries;
	enum note_urgency note_due;
	/*
	 * A probe is a read of the peer's probe area. It proves that all posted before it is in
	 * place.
	 */
	uint64_t probes_wanted, probes_posted, probes_done;
	uint64_t probe_time, round_trip;
	/* A probe has gone unanswered since then, by rc_wait_clock(). 0 once anything is proven. */
	uint64_t silent_since;
	/* The probe's result, out of the peer's reach. */
	struct wire_probe_area seen;
	/* Receives of the peer's: granted by immediate or at the start, and used. */
	uint64_t granted, rung;
	/* For ring bytes, so that a send fills in only what changes. A round's start sets the rest.
	 */
	struct ibv_send_wr request, *refused;
	struct ibv_sge piece;
	uint64_t remote_ring;
	/* See rc_ready_post(). Whatever could spoil that sets the size to 0. */
	uint32_t ready_size, ready_flags;
};

struct rc_receiving {
	enum rx_stage stage;
	bool opened, saw_end;
	unsigned int bad_intents;
	uint64_t ticket, seal_ticket, round_start, tail, pull_from, pull_to;
	/* Totals from immediates. */
	uint64_t rung_bytes, imms_heard;
	/* Receives: posted after the first lot, and how many of those the peer was told of. */
	uint64_t reposted, announced_receives;
	/* Until that many are heard, one need only move the tail. Whatever spoils that sets it to
	 * 0. */
	uint64_t usual_until;
	_Atomic uint64_t announced_head;
	/* The last report of reading from the kernel. The stream's receive lock guards these. */
	uint64_t kernel_read_time, kernel_read_told;
	/* No other process can be reading the ring, since it had nothing when the round ended. */
	bool closed_empty;
	struct rc_large_ring large;
	/* The size of the writer's offer that the worker was last told of. */
	uint32_t offered;
	/* A probe of a backlogged writer from which nothing comes, or 0. */
	uint64_t backlog_ticket;
};

struct rc_transmitting {
	enum tx_stage stage;
	uint64_t round, ticket, shut_down_ticket, confirm_ticket;
	/* In rising order: known to the reader, told by a posted immediate or note, posted, ... */
	uint64_t delivered, told, sent, committed, intent;
	uint64_t round_start, head;
	uint64_t rung_head;
	struct rc_large_ring large;
	/* The ring has been nearly full since the worker last looked. */
	bool was_full;
	/* No further round may use the large ring. */
	bool is_shrinking;
	uint8_t backlogs_begun;
	/* The peer vanished with bytes unread. Cleared once the TCP connection has shown why. */
	_Atomic bool left_unread;
	/* Where a resend to that reader began, as tcpi_bytes_acked counts; 0 before it. */
	_Atomic uint64_t resend_start;
};

/* The stream's lock for that direction guards each of these two. */
struct rc_resume_out {
	struct wire_resume header;
	/* Bytes moved through the TCP socket so far, and in all, the header's included. */
	uint64_t done, size;
};

struct rc_resume_in {
	struct wire_resume header;
	uint64_t done;
	uint8_t nonce[WIRE_NONCE_SIZE];
	/* The reader may or may not get a header; it has every byte already. */
	bool optional, complete;
	bool settled, lost;
	uint64_t doubt_since;
};

/* The end of the mapping, which is not registered. A forked child shares it. */
struct rc_controls {
	struct ring_control rx, tx;
	struct rc_resume_in resume;
	_Atomic uint64_t device_marks[RING_MARKS];
};

static inline struct rc_resume_in *rc_resume_in(const struct link *link)
{
	return &container_of(link->rx.control, struct rc_controls, rx)->resume;
}

struct rc {
	alignas(CACHE_LINE) struct link link;
	/*
	 * Comes after a receive queue's lock. Guards the rest, apart from the worker's own fields.
	 */
	struct lock lock;
	/* The checksum of `peer`, for a look without the lock. */
	_Atomic uint64_t peer_checksum;
	/* Something waits for a send completion, or a note for rc_advance(). */
	_Atomic bool waiting;
	/* enum reason: nothing more is posted, and the link is about to end. */
	_Atomic uint8_t broken;
	/* The stream may set link.ended too, so it cannot tell whether rc_end() is done. */
	_Atomic uint64_t end_time;
	bool connected, peer_changed, armed, collected, closed, released;
	/* The worker is sealing both rings, to give the link's resources to another. */
	bool evicting;
	/* The worker is ending a round, to change its ring. */
	bool resizing;
	/* A vfork child, which cannot post, waits for the worker to seal. */
	bool delegated;
	/* The peer has been given its time to explain a FIN. */
	bool awaited_death;
	struct wire_note own, peer;
	struct rc_queues queues;
	struct rc_sending sending;
	struct rc_receiving rx;
	struct rc_transmitting tx;
	struct rc_resume_out resume_out;
	/* It brings no bytes and the peer has ended, so it waits for the application's next write.
	 */
	_Atomic bool header_is_moot;
	/* For the stream's upkeep: the home that the link was made for, and who uses it now. */
	uint32_t home;
	struct crowding crowding;
	uint64_t tail_at_look;
	struct cq_client cq_client;
	struct job job;
	struct endpoint remote;
	void (*needs_attention)(struct wait_queue *waiters);

	/* The worker's own. */
	struct list node;
	struct device_user user;
	struct fabric_client fabric_client;
	/* Told of send completions and failures until the link is connected. */
	struct job *handshake;
	uint32_t last_proven, stalled_ticks;
	uint64_t last_traffic, idle_ticks, last_tail, last_announced;
	bool may_grow;
	uint64_t last_committed, busy_bytes, needed_time, next_growth;
};

/* queues.c: worker only. */

/* Destroys the verbs objects. The rings stay mapped. */
void rc_release(struct rc *rc);
/* Any thread, once released. */
void rc_free(struct rc *rc);

/* growth.c: worker only, without the lock, apart from the last three. */

/* At each tick: decides whether tx is to grow or shrink. */
void rc_review_size(struct rc *rc);
/* Takes every step of that, and of following the peer's, that is possible without waiting. */
void rc_resize(struct rc *rc);
/* Begins to take back a large ring whose memory another link needs. False if it has none. */
bool rc_give_up_growth(struct rc *rc);
void rc_release_large_rings(struct rc *rc);
/* With the lock and the stream's, between rounds: uses that much of the large ring, or with 0 none.
 */
void rc_choose_ring(struct rc *rc, enum direction direction, uint32_t size);
/* With the lock: whether a large ring is on offer that tx does not use yet. */
bool rc_awaits_growth(const struct rc *rc);
bool rc_is_resizing(const struct rc *rc, enum direction direction);

/* post.c: these need the lock. */

/* Posts all that is due and fits. */
void rc_post_due(struct rc *rc);
/* Tells the reader that bytes may stay unposted, in room that is kept for that. */
void rc_post_backlog(struct rc *rc);
/* Has the worker look for credits soon, unless it will. */
void rc_retry_soon(struct rc *rc);
/* For the worker: starts the requests that another thread could queue but not announce. */
void rc_nudge(struct rc *rc);
void rc_take_completions(struct rc *rc);
/* Asks for a note and a probe behind it. Returns the ticket that rc_is_proven() takes. */
uint64_t rc_announce(struct rc *rc, enum note_urgency urgency);
void rc_post_hello(struct rc *rc, const struct wire_hello *hello);
/* `first` counts the receives that were posted before. */
void rc_post_receives(struct rc *rc, uint64_t first, uint32_t count);
void rc_completion_failed(struct rc *rc, const struct ibv_wc *entry);
/* Has the next send completion post the link's job. */
void rc_arm(struct rc *rc);

static inline bool rc_is_proven(const struct rc *rc, uint64_t ticket)
{
	return rc->sending.probes_done >= ticket;
}

/* Neither a send nor an immediate may take its shortcut until the next rc_advance(). */
static inline void rc_end_shortcuts(struct rc *rc)
{
	rc->sending.ready_size = 0;
	rc->rx.usual_until = 0;
}

static inline void rc_note_is_due(struct rc *rc, enum note_urgency urgency)
{
	if (rc->sending.note_due < urgency)
		rc->sending.note_due = urgency;
}

static inline uint64_t rc_credits(const struct rc *rc)
{
	return rc->sending.granted + rc->peer.quiet_receives - rc->sending.rung;
}

static inline bool rc_lacks_credit(const struct rc *rc)
{
	return !rc_credits(rc) && (rc->tx.sent != rc->tx.committed || rc->sending.imm_due);
}

/* Room and credits go back in an immediate, which need not wait for anything, or else in a note. */
static inline void rc_return_is_due(struct rc *rc, enum note_urgency urgency)
{
	if (rc_credits(rc))
		rc->sending.imm_due = true;
	else
		rc_note_is_due(rc, urgency);
}

static inline bool rc_peer_is_backlogged(const struct rc *rc)
{
	return *(const volatile uint8_t *)&rc->queues.scratch->control.backlogs_begun !=
	       rc->peer.backlogs_ended;
}

/* Time to take completions. */
static inline bool rc_send_queue_is_half_full(const struct rc *rc)
{
	return rc->sending.posted - rc->sending.completed >= rc->queues.send_depth / 2;
}

/* Enough receives are used up to make a batch. */
static inline bool rc_may_repost(const struct rc *rc)
{
	return rc->rx.imms_heard - rc->rx.reposted >= rc->queues.receive_depth / 4;
}

/* Something could not be posted yet. */
static inline bool rc_has_backlog(const struct rc *rc)
{
	return rc->tx.sent != rc->tx.committed || rc->sending.note_due || rc->sending.imm_due ||
	       rc->sending.pull_due || rc->sending.probes_wanted > rc->sending.probes_posted;
}

/* news.c: these need the lock, apart from the callback. */

/* Copies the peer's latest note, if there is a new one. */
void rc_read_note(struct rc *rc);
/* Takes every step that is possible without waiting. */
void rc_advance(struct rc *rc);
void rc_repost(struct rc *rc);
void rc_received(struct cq_client *client, const struct ibv_wc *entries, int count);
/* Closes both rings of a broken link, and works out what is in doubt. */
void rc_abandon_rounds(struct rc *rc);

/* reader.c and writer.c: these need the lock. What is begun goes on in rc_advance(). */

void rc_begin_welcome(struct rc *rc);
void rc_begin_seal_rx(struct rc *rc);
void rc_follow_writer(struct rc *rc);
void rc_abandon_rx(struct rc *rc);

/* False if tx is not welcome. */
bool rc_begin_open(struct rc *rc, uint64_t kernel_start);
void rc_begin_seal_tx(struct rc *rc);
void rc_follow_reader(struct rc *rc);
void rc_abandon_tx(struct rc *rc);

static inline bool rc_has_new_note(const struct rc *rc)
{
	const _Atomic uint64_t *word =
		(const _Atomic uint64_t *)&rc->queues.scratch->control.note.checksum;

	return atomic_load(word) != load_acquire(&rc->peer_checksum);
}

/* The reader has closed the round that tx is in. */
static inline bool rc_reader_has_closed(const struct rc *rc)
{
	return rc->peer.reader_round != rc->tx.round || rc->peer.reader_phase == WIRE_CLOSED;
}

static inline bool rc_rx_is_sealed(const struct rc *rc)
{
	return rc->rx.stage == RX_CLOSED &&
	       (rc_is_proven(rc, rc->rx.seal_ticket) || load_relaxed(&rc->end_time));
}

/* The reader has neither sealed nor said that it has read everything. */
static inline bool rc_may_have_unread(const struct rc *rc)
{
	return !rc->peer.sealed && rc->tx.head < rc->tx.committed;
}

/* The reader has at least begun to. */
static inline bool rc_reader_is_sealing(const struct rc *rc)
{
	return rc->peer.reader_round != rc->tx.round || rc->peer.reader_phase != WIRE_OPEN;
}

static inline bool rc_may_commit(const struct rc *rc)
{
	return rc->tx.stage == TX_OPEN && !rc_reader_is_sealing(rc) && !load_relaxed(&rc->broken);
}

/* On x86-64 a device sees what another processor would. Arm's usual barriers leave devices out. */
static inline void rc_include_device_in_order(void)
{
#if defined(__aarch64__)
	__asm__ volatile("dmb osh" : : : "memory");
#endif
}

/* Sequentially consistent: the note is looked at next, while the peer does the opposite. */
static inline void rc_expose(uint64_t *word, uint64_t value)
{
	rc_include_device_in_order();
	atomic_exchange((_Atomic uint64_t *)word, value);
	rc_include_device_in_order();
}

static inline void rc_signal(const struct rc *rc)
{
	if (rc->link.waiters)
		wait_queue_wake(rc->link.waiters);
}

/* ops.c */

extern const struct link_ops rc_ops;

/* resume.c */

bool rc_resume_has_arrived(const struct link *link, int fd);
ssize_t rc_settle_rx(struct link *link, int fd);
int rc_settle_tx(struct link *link, int fd);
void rc_tend_resume(struct link *link, int fd);
/* As sys_has_fin(). */
bool rc_has_fin(const struct rc *rc, int fd);
/* Sets link.abandoned if the TCP connection has ended as it would at the peer's death. */
void rc_judge_end(struct rc *rc, int fd);

/* health.c */

/* Worker: a link is watched from the end of its handshake to its own. */
void rc_watch(struct rc *rc);
void rc_unwatch(struct rc *rc);
/* Runs only while threads wait for peers, since other time is not held against those. */
uint64_t rc_wait_clock(void);
/* With no link's lock: starts every link's deadline, so that they run out together. */
void rc_probe_all(void);

/* life.c */

/* Needs the lock. Stops all posting and tells the worker. The first reason stays. */
void rc_break(struct rc *rc, enum reason reason);
/* The same, for a failure that should keep new links away from this peer for a while. */
void rc_break_fabric(struct rc *rc);
/* Without the lock: breaks the link if need be, and ends it. */
void rc_end(struct rc *rc, enum reason reason);
/* With no lock but the stream's: ends the link in an orderly way if its thread has changed. */
void rc_follow_home(struct rc *rc);
/* Worker: readies a link that rc_create() has made. */
void rc_init(struct rc *rc);

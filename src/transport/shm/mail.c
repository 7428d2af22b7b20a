/*
 * Offers between processes that have a session. One end mails its offer to the sessions that may
 * hold the other, and the process that does answers with a slot from their pool. Each checks the
 * other's mail against the kernel's word on who owns that end, as in a rendezvous.
 */
#include <errno.h>
#include <string.h>

#include "base/at_fork.h"
#include "base/hash.h"
#include "base/pool.h"
#include "base/sys.h"
#include "transport/shm/offer.h"

#define BUCKETS 512
/* The newest sessions are the likeliest to have new connections. */
#define SESSIONS_ASKED 32
/* With more than this, only those are asked that have served the same server before. */
#define FEW_SESSIONS 8
#define MAX_EARLY 16384
/* A round over thousands of connections can take seconds while they all upgrade. */
#define EARLY_LIFETIME (5 * OFFER_LIFETIME)

/* An offer that came before this end made its own, or that is for another process. */
struct early_mail {
	struct flow_entry key;
	struct list node;
	struct shm_mail content;
	struct session_identity from;
	uint32_t uid;
	uint64_t expires;
};

static struct pool early_pool = POOL_INIT(struct early_mail);
static struct flow_entry *offers[BUCKETS], *early[BUCKETS];
static struct list early_by_age = LIST_INIT(early_by_age);
static _Atomic size_t offer_count;
static size_t early_count;
static bool has_entries;

static struct flow_entry **bucket_of(struct flow_entry **table, const struct flow *flow)
{
	return &table[hash_bytes(0, flow, sizeof(*flow)) % BUCKETS];
}

static void enter(struct flow_entry **table, struct flow_entry *entry)
{
	struct flow_entry **bucket = bucket_of(table, &entry->flow);

	entry->next = *bucket;
	*bucket = entry;
	has_entries = true;
}

/* The newest with that flow. */
static struct flow_entry *find(struct flow_entry **table, const struct flow *flow)
{
	struct flow_entry *entry = *bucket_of(table, flow);

	while (entry && memcmp(&entry->flow, flow, sizeof(*flow)) != 0)
		entry = entry->next;
	return entry;
}

static void leave(struct flow_entry **table, const struct flow_entry *entry)
{
	struct flow_entry **place = bucket_of(table, &entry->flow);

	while (*place && *place != entry)
		place = &(*place)->next;
	if (*place)
		*place = entry->next;
}

static void discard(struct early_mail *mail)
{
	leave(early, &mail->key);
	list_remove(&mail->node);
	early_count--;
	pool_free(&early_pool, mail);
}

static void keep(const struct mail *mail, const struct flow *flow)
{
	const uint64_t now = clock_coarse();
	struct early_mail *kept;

	list_for_each_safe(node, &early_by_age) {
		struct early_mail *oldest = container_of(node, struct early_mail, node);

		if (now < oldest->expires && early_count < MAX_EARLY)
			break;
		discard(oldest);
	}
	kept = pool_alloc(&early_pool);
	if (!kept)
		return;
	*kept = (struct early_mail){ .key.flow = *flow,
				     .content = mail->content,
				     .from = mail->session->identity,
				     .uid = mail->uid,
				     .expires = now + EARLY_LIFETIME };
	enter(early, &kept->key);
	list_append(&early_by_age, &kept->node);
	early_count++;
}

static bool is_from_other_end(const struct shm_offer *offer, const struct mail *mail)
{
	struct owner owner;

	return !owner_find(&owner, &offer->key.flow) && owner.cookie == mail->content.cookie &&
	       owner_is_user(&owner, mail->uid);
}

static struct shm_mail mail_of(const struct shm_offer *offer, enum mail_kind kind)
{
	return (struct shm_mail){ .kind = (uint8_t)kind,
				  .ring_size = offer->handshake.ring_size,
				  .cookie = offer->handshake.own_cookie,
				  .flow = offer->key.flow };
}

/* Returns the new block's descriptor, or a negative errno. */
static int add_block(struct session *session, struct ring_slot *slot, uint8_t *spares)
{
	struct ring_pool *pool = &session->rings;
	int fd;

	*spares = (uint8_t)min_size(*spares, ring_pool_spares(pool, slot->ring_size, 0));
	/* A limit on the size of files may allow one slot. */
	while ((fd = sys_memfd("shunt-link", (1 + (size_t)*spares) *
						     ring_slot_size(slot->ring_size))) == -EFBIG &&
	       *spares)
		*spares = 0;
	slot->block_id = (++pool->last_id << 1 | session->identity.side) & INT32_MAX;
	if (fd < 0 || ring_pool_add(pool, slot, fd, *spares))
		return fd;
	sys_close(fd);
	return -ENOMEM;
}

static enum reason answer(struct shm_offer *offer, const struct mail *mail)
{
	struct session *session = mail->session;
	struct ring_slot slot = { .ring_size = agree_on_ring_size(SHM_MAX_RING,
								  offer->handshake.ring_size,
								  mail->content.ring_size) };
	struct shm_mail reply = mail_of(offer, MAIL_ANSWER);
	enum reason reason = REASON_NO_MEMORY;
	int fd = -1;

	if (!ring_pool_take(&session->rings, &slot)) {
		reply.spares = mail->content.spares;
		fd = add_block(session, &slot, &reply.spares);
		if (fd < 0)
			return reason_of_shortage(fd);
	}
	reply.block = slot.block_id;
	reply.slot = (uint16_t)slot.index;
	reply.ring_size = slot.ring_size;
	if (mail_attach(offer, session, &slot, SHM_HOST))
		reason = session_send(session, &reply, fd) ? REASON_TOO_MANY_OFFERS : REASON_NONE;
	if (reason && fd >= 0)
		ring_pool_retire(&session->rings, slot.block_id);
	if (fd >= 0)
		sys_close(fd);
	return reason;
}

static void take_offer(struct shm_offer *offer, const struct mail *mail)
{
	/* If both ends have asked, one of them answers. A rendezvous under way goes on. */
	if ((offer->has_mailed &&
	     endpoint_compare(&offer->key.flow.local, &offer->key.flow.remote) > 0) ||
	    offer->state > LISTENING || mail->session->client_count == READY_SLOTS)
		return;
	if (!is_from_other_end(offer, mail))
		return;
	offer_conclude(offer, answer(offer, mail));
	/* The peer had no room for the answer, so this end's next offer tries again. */
	if (offer->outcome == REASON_TOO_MANY_OFFERS)
		keep(mail, &offer->key.flow);
}

static bool is_as_asked(const struct shm_offer *offer, const struct mail *mail)
{
	const struct shm_mail *content = &mail->content;

	return offer && offer->has_mailed && is_ring_size(content->ring_size, SHM_MAX_RING) &&
	       (!offer->handshake.ring_size || content->ring_size <= offer->handshake.ring_size) &&
	       content->spares <= offer->spares && mail->session->client_count < READY_SLOTS &&
	       is_from_other_end(offer, mail);
}

static void take_answer(struct shm_offer *offer, const struct mail *mail)
{
	const struct shm_mail *content = &mail->content;
	struct ring_pool *pool = &mail->session->rings;
	struct ring_slot slot = { NULL, content->block, content->slot, content->ring_size, NULL };
	const bool is_wanted = is_as_asked(offer, mail);
	bool has_slot;

	if (is_wanted && mail->fd >= 0 &&
	    is_safe_memory(mail->fd, (1 + (size_t)content->spares) * ring_slot_size(slot.ring_size),
			   true))
		has_slot = ring_pool_add(pool, &slot, mail->fd, content->spares);
	else
		has_slot = ring_pool_find(pool, &slot);
	if (has_slot && is_wanted)
		offer_conclude(offer, mail_attach(offer, mail->session, &slot, SHM_GUEST)
					      ? REASON_NONE
					      : REASON_NO_MEMORY);
	else if (has_slot)
		shm_link_decline(&slot, SHM_GUEST);
	else if (is_wanted)
		offer_conclude(offer, mail->fd >= 0 ? REASON_NO_MEMORY : REASON_PEER_LEFT);
}

static void deliver(const struct mail *mail)
{
	const struct flow flow = { mail->content.flow.remote, mail->content.flow.local };
	struct flow_entry *entry = find(offers, &flow);
	struct shm_offer *offer = entry ? container_of(entry, struct shm_offer, key) : NULL;

	if (mail->content.kind == MAIL_ANSWER) {
		take_answer(offer, mail);
		return;
	}
	if (mail->content.block)
		ring_pool_retire(&mail->session->rings, mail->content.block);
	if (offer)
		take_offer(offer, mail);
	else
		keep(mail, &flow);
}

bool mail_attach(struct shm_offer *offer, struct session *session, const struct ring_slot *slot,
		 enum shm_side side)
{
	session->deliver = deliver;
	session->last_remote = offer->key.flow.remote;
	offer->link = shm_link_create(session, slot, side, offer->waiters);
	return offer->link;
}

static void ask(struct shm_offer *offer, struct session *session)
{
	struct shm_mail mail = mail_of(offer, MAIL_OFFER);
	int error;

	mail.spares = ring_pool_spares(&session->rings,
				       mail.ring_size ? mail.ring_size : SHM_DEFAULT_RING,
				       offer_count - 1);
	mail.block = session->rings.lacked;
	error = session_send(session, &mail, -1);
	offer->is_held_up |= error == -EAGAIN;
	if (error)
		return;
	session->rings.lacked = 0;
	offer->spares = (uint8_t)max_u64(offer->spares, mail.spares);
	offer->has_mailed = true;
}

void mail_ask(struct shm_offer *offer)
{
	struct session *sessions[SESSIONS_ASKED];
	size_t count = 0;

	offer->is_held_up = false;
	for (struct session *next = session_older(NULL); next && count < SESSIONS_ASKED;
	     next = session_older(next))
		if (next->deliver)
			sessions[count++] = next;
	for (size_t i = 0; i < count; i++)
		if (endpoint_equal(&sessions[i]->last_remote, &offer->key.flow.remote))
			ask(offer, sessions[i]);
	if (offer->has_mailed || offer->is_held_up || offer->only_look ||
	    (count > FEW_SESSIONS && !rendezvous_is_crowded()))
		return;
	for (size_t i = 0; i < count; i++)
		ask(offer, sessions[i]);
}

void mail_start(struct shm_offer *offer, bool asks)
{
	struct flow_entry *entry = find(early, &offer->key.flow);

	enter(offers, &offer->key);
	offer_count++;
	if (entry) {
		struct early_mail *kept = container_of(entry, struct early_mail, key);
		const struct mail mail = { kept->content, session_find(&kept->from), kept->uid,
					   -1 };

		discard(kept);
		if (mail.session)
			take_offer(offer, &mail);
	}
	if (asks && offer->outcome == REASON_OFFERED)
		mail_ask(offer);
}

bool mail_is_awaited(void)
{
	return offer_count;
}

void mail_end(struct shm_offer *offer)
{
	leave(offers, &offer->key);
	offer_count--;
}

static void reset_in_child(void)
{
	if (!has_entries)
		return;
	memset(offers, 0, sizeof(offers));
	memset(early, 0, sizeof(early));
	list_init(&early_by_age);
	offer_count = early_count = 0;
	has_entries = false;
}
AT_FORK(reset_in_child);

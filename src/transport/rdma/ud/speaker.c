/* The senders that a UD port has heard in its groups. */
#include <string.h>

#include "transport/rdma/ud/member.h"

/* Beyond this one that has been silent for long is forgotten, and with it only its gaps. */
#define MAX_SPEAKERS 4096
/* By then every queue pair that is to get a copy of a packet has got it. */
#define COPY_TIME SECOND

/* A sender that has been heard in a group. */
struct speaker {
	struct token_entry entry;
	struct list node;
	const struct ud_port *ud_port;
	struct ud_group group;
	struct inflow inflow;
	struct numbering numbering;
	struct token_entry **members; /* the bucket that its group's are in */
	bool has_spoken;	      /* since it went to the back of the list */
	/* For group_is_level(): since when it has been at that number. */
	uint32_t seen_next;
	uint64_t seen_since;
};

static struct pool speaker_pool = POOL_INIT(struct speaker);

static const struct endpoint *group_of(const struct speaker *speaker)
{
	return &speaker->inflow.arrival.flow.local;
}

static const struct endpoint *source_of(const struct speaker *speaker)
{
	return &speaker->inflow.arrival.flow.remote;
}

static struct endpoint endpoint_of(uint32_t address, uint16_t port)
{
	const struct sockaddr_in ipv4 = { .sin_family = AF_INET,
					  .sin_port = port,
					  .sin_addr.s_addr = address };
	struct endpoint endpoint;

	endpoint_from_sockaddr(&endpoint, (const struct sockaddr *)&ipv4, sizeof(ipv4));
	return endpoint;
}

static void drop_speaker(struct speaker *speaker)
{
	struct ud_share *share = speaker->ud_port->share;

	assembly_drop(&share->assembly, &speaker->numbering);
	token_remove(&share->speakers, &speaker->entry);
	list_remove(&speaker->node);
	pool_free(&speaker_pool, speaker);
	share->speaker_count--;
}

static void drop_silent_speaker(struct ud_share *share)
{
	for (;;) {
		struct speaker *first =
			container_of(share->speakers_by_age.next, struct speaker, node);

		if (!first->has_spoken) {
			drop_speaker(first);
			return;
		}
		first->has_spoken = false;
		list_remove(&first->node);
		list_append(&share->speakers_by_age, &first->node);
	}
}

static NOINLINE struct speaker *add_speaker(const struct receipt *receipt)
{
	const struct ud_group *group = &receipt->packet.group;
	const struct flow flow = { endpoint_of(group->group, group->group_port),
				   endpoint_of(group->source, group->source_port) };
	struct ud_share *share = receipt->ud_port->share;
	struct speaker *speaker;

	if (!group_is_address(&flow.local) || !receipt_is_from(receipt, &flow.remote) ||
	    ud_group_token(group) != receipt->packet.header.token)
		return NULL;
	if (share->speaker_count == MAX_SPEAKERS)
		drop_silent_speaker(share);
	speaker = pool_alloc(&speaker_pool);
	if (!speaker)
		return NULL;
	*speaker = (struct speaker){ .ud_port = receipt->ud_port,
				     .group = *group,
				     .inflow.arrival.flow = flow,
				     .members = token_bucket(&share->members,
							     member_key(&flow.local)) };
	token_add(&share->speakers, &speaker->entry, receipt->packet.header.token);
	list_append(&share->speakers_by_age, &speaker->node);
	share->speaker_count++;
	return speaker;
}

static ALWAYS_INLINE struct speaker *look_up(const struct ud_port *ud_port, uint64_t token,
					     const struct ud_group *group)
{
	token_for_each(entry, &ud_port->share->speakers, token) {
		struct speaker *speaker = container_of(entry, struct speaker, entry);

		if (speaker->ud_port == ud_port && !memcmp(&speaker->group, group, sizeof(*group)))
			return speaker;
	}
	return NULL;
}

/* NULL for a forgery. */
static struct speaker *find_speaker(const struct receipt *receipt)
{
	struct speaker *speaker =
		look_up(receipt->ud_port, receipt->packet.header.token, &receipt->packet.group);

	if (!speaker)
		return add_speaker(receipt);
	return receipt_is_from(receipt, source_of(speaker)) ? speaker : NULL;
}

/* Gives a whole datagram to the group's members on that UD port. */
static ALWAYS_INLINE void deliver(struct speaker *speaker, const struct receipt *receipt,
				  const uint8_t *bytes, uint32_t lost)
{
	struct inflow *inflow = &speaker->inflow;

	for (const struct token_entry *entry = *speaker->members; entry; entry = entry->next) {
		const struct member *member = container_of(entry, struct member, entry);
		const struct membership *membership = &member->membership;

		if (unlikely(!member_hears(member, receipt->ud_port, group_of(speaker))) ||
		    (receipt->packet.header.flags & DATAGRAM_NO_LOOP &&
		     endpoint_same_address(&membership->local, source_of(speaker))))
			continue;
		if (unlikely(inflow->arrival.interface != membership->interface)) {
			inflow->arrival.interface = membership->interface;
			inflow->filter_id = 0;
		}
		rx_channel_deliver(member->rx, inflow, receipt, bytes, lost);
	}
}

bool group_receive(const struct receipt *receipt)
{
	struct speaker *speaker;
	const uint8_t *bytes;

	if (!receipt_is_to_group(receipt))
		return false;
	speaker = find_speaker(receipt);
	if (!speaker)
		return false;
	speaker->has_spoken = true;
	bytes = receipt_assemble(receipt, &speaker->numbering);
	if (bytes)
		deliver(speaker, receipt, bytes,
			numbering_take(&speaker->numbering, receipt->packet.header.sequence));
	return true;
}

/* Tells the members that it goes on through the kernel. */
static void note_bypass(const struct speaker *speaker)
{
	for (const struct token_entry *entry = *speaker->members; entry; entry = entry->next) {
		const struct member *member = container_of(entry, struct member, entry);

		if (member_hears(member, speaker->ud_port, group_of(speaker)))
			rx_channel_note_bypass(member->rx);
	}
}

void group_note_flush(const struct receipt *receipt)
{
	const struct ud_header *header = &receipt->packet.header;

	if (header->flags & UD_MOVED)
		return;
	token_for_each(entry, &receipt->ud_port->share->speakers, header->token) {
		const struct speaker *speaker = container_of(entry, struct speaker, entry);

		if (speaker->ud_port == receipt->ud_port &&
		    receipt_is_from(receipt, source_of(speaker)))
			note_bypass(speaker);
	}
}

void group_drop_senders(const struct ud_port *ud_port, const struct endpoint *group)
{
	lock_take(&ud_port->share->receive_lock);
	list_for_each_safe(node, &ud_port->share->speakers_by_age) {
		struct speaker *speaker = container_of(node, struct speaker, node);

		if (speaker->ud_port == ud_port &&
		    !memcmp(group_of(speaker)->address, group->address, sizeof(group->address)))
			drop_speaker(speaker);
	}
	lock_drop(&ud_port->share->receive_lock);
}

/* With each sender, unless that has been silent for so long that no copy can be on its way. */
static bool has_caught_up(const struct ud_port *ud_port, const struct ud_port *with,
			  const struct endpoint *group)
{
	const uint64_t now = clock_now();
	bool has = true;

	list_for_each(node, &with->share->speakers_by_age) {
		struct speaker *speaker = container_of(node, struct speaker, node);
		const struct speaker *twin;

		if (speaker->ud_port != with || !endpoint_equal(group_of(speaker), group))
			continue;
		if (!speaker->seen_since || speaker->seen_next != speaker->numbering.next)
			speaker->seen_since = now;
		speaker->seen_next = speaker->numbering.next;
		twin = look_up(ud_port, speaker->entry.key, &speaker->group);
		has &= now - speaker->seen_since >= COPY_TIME ||
		       (twin && twin->numbering.known && speaker->numbering.known &&
			twin->numbering.next == speaker->numbering.next);
	}
	return has;
}

bool group_is_level(const struct ud_port *former, const struct ud_port *later,
		    const struct endpoint *group)
{
	const bool later_has = has_caught_up(later, former, group);

	return has_caught_up(former, later, group) && later_has;
}

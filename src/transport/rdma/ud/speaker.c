/* The senders that a UD port has heard in its groups. */
#include <string.h>

#include "transport/rdma/ud/ud.h"

/* Beyond this the one that has been silent longest is forgotten, and with it only its gaps. */
#define MAX_SPEAKERS 4096
/* By then every queue pair that is to get a copy of a packet has got it. */
#define COPY_TIME SECOND

/* A sender that has been heard in a group. */
struct speaker {
	struct token_entry entry;
	struct list node;
	const struct ud_port *ud_port;
	struct ud_group group;
	struct flow flow;
	struct numbering numbering;
	/* For group_is_level(): since when it has been at that number. */
	uint32_t seen_next;
	uint64_t seen_since;
};

static struct pool speaker_pool = POOL_INIT(struct speaker);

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

static struct speaker *add_speaker(const struct receipt *receipt)
{
	const struct ud_group *group = &receipt->packet.group;
	const struct flow flow = { endpoint_of(group->group, group->group_port),
				   endpoint_of(group->source, group->source_port) };
	struct speaker *speaker;

	if (!group_is_address(&flow.local) || !receipt_is_from(receipt, &flow.remote) ||
	    ud_group_token(group) != receipt->packet.header.token)
		return NULL;
	if (receipt->ud_port->share->speaker_count == MAX_SPEAKERS)
		drop_speaker(container_of(receipt->ud_port->share->speakers_by_age.next,
					  struct speaker, node));
	speaker = pool_alloc(&speaker_pool);
	if (!speaker)
		return NULL;
	*speaker = (struct speaker){ .ud_port = receipt->ud_port, .group = *group, .flow = flow };
	token_add(&receipt->ud_port->share->speakers, &speaker->entry,
		  receipt->packet.header.token);
	receipt->ud_port->share->speaker_count++;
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
	return receipt_is_from(receipt, &speaker->flow.remote) ? speaker : NULL;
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
	list_remove(&speaker->node);
	list_append(&receipt->ud_port->share->speakers_by_age, &speaker->node);
	bytes = receipt_assemble(receipt, &speaker->numbering);
	if (bytes)
		members_deliver(
			receipt, &speaker->flow, bytes,
			numbering_take(&speaker->numbering, receipt->packet.header.sequence));
	return true;
}

void group_note_flush(const struct receipt *receipt)
{
	const struct ud_header *header = &receipt->packet.header;

	if (header->flags & UD_MOVED)
		return;
	token_for_each(entry, &receipt->ud_port->share->speakers, header->token) {
		const struct speaker *speaker = container_of(entry, struct speaker, entry);

		if (speaker->ud_port == receipt->ud_port &&
		    receipt_is_from(receipt, &speaker->flow.remote))
			members_note_bypass(receipt->ud_port, &speaker->flow.local);
	}
}

void group_drop_senders(const struct ud_port *ud_port, const struct endpoint *group)
{
	lock_take(&ud_port->share->receive_lock);
	list_for_each_safe(node, &ud_port->share->speakers_by_age) {
		struct speaker *speaker = container_of(node, struct speaker, node);

		if (speaker->ud_port == ud_port &&
		    !memcmp(speaker->flow.local.address, group->address, sizeof(group->address)))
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

		if (speaker->ud_port != with || !endpoint_equal(&speaker->flow.local, group))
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

/*
 * The port and group that a UDP socket's counts are summed under. They are the whole socket's,
 * since counts for each group or destination would cost every datagram.
 */
#include "udp/internal.h"

static void tally_add(struct dgram *dgram, struct tally *tally, const struct endpoint *address)
{
	const struct tally old = *tally;

	if (!tally->is_used)
		tally->first = *address;
	tally->is_used = true;
	tally->has_group |= endpoint_is_multicast(address);
	tally->has_other_address |= !endpoint_same_address(&tally->first, address);
	tally->has_other_port |= tally->first.port != address->port;
	if (dgram->state != DGRAM_YOUNG && memcmp(&old, tally, sizeof(old)) != 0)
		dgram_want_upkeep(dgram);
}

void label_note_destination(struct dgram *dgram, const struct endpoint *destination)
{
	tally_add(dgram, &dgram->label.destinations, destination);
}

void label_note_membership(struct dgram *dgram, const struct endpoint *group, bool has_left)
{
	struct tally *joined = &dgram->label.joined;

	/* The label stays until the next join, since the group's datagrams may still be queued. */
	if (has_left)
		joined->is_used &= joined->has_other_address;
	else
		tally_add(dgram, joined, group);
}

static struct stats_label label_for(const struct tally *tally, uint16_t port)
{
	struct stats_label label = { .port = port, .protocol = IPPROTO_UDP };

	if (tally->has_group)
		label.groups = tally->has_other_address ? LABEL_OTHER_GROUPS : LABEL_ONE_GROUP;
	if (label.groups == LABEL_ONE_GROUP)
		memcpy(label.group, tally->first.address, sizeof(label.group));
	return label;
}

/* As in a rule, the port is the server's. A socket that sends before it receives is a client. */
static struct stats_label find_label(const struct dgram *dgram)
{
	const struct tally *destinations = &dgram->label.destinations;
	const struct endpoint *bound = &dgram->options.flow.local;
	const uint8_t first_use = load_relaxed(&dgram->label.first_use);

	if (endpoint_is_multicast(bound))
		return label_for(&(struct tally){ *bound, .has_group = true }, bound->port);
	if (bound->port && (dgram->label.joined.has_group || first_use == 1 + RX))
		return label_for(&dgram->label.joined, bound->port);
	if (destinations->is_used)
		return label_for(destinations,
				 destinations->has_other_port ? 0 : destinations->first.port);
	return dgram->label.given;
}

void label_review(struct dgram *dgram)
{
	const struct stats_label label = find_label(dgram);

	if (dgram->stats == &stats_unlisted || !memcmp(&label, &dgram->label.given, sizeof(label)))
		return;
	dgram->label.given = label;
	stats_relabel(dgram->stats, &label);
}

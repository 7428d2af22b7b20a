/* Finds what a connection has carried and the file lacks, from the kernel's counts and each end's.
 */
#include "connection.h"

#include <inttypes.h>

bool end_has_ended(const struct converter *converter, const struct end *end)
{
	for (size_t i = 0; end && !end->is_closed && i < end->holder_count; i++)
		if (convert_has_process(converter, end->holders[i].writer))
			return false;
	return true;
}

static uint64_t unexplained(const struct end *end, enum direction direction)
{
	const struct account *account = end ? &end->accounts[direction] : NULL;

	return account && account->is_counted && !end->has_used_rdma
		       ? excess(excess(account->last_count, account->first_count),
				account->explained)
		       : 0;
}

/* Only now, since a count may be ahead of a call that another process has yet to tell of. */
static uint64_t unseen_bytes(const struct converter *converter, const struct connection *connection,
			     int way)
{
	const struct end *sender = connection->ends[way], *reader = connection->ends[!way];
	const struct end *source = connection->ways[way].source;
	uint64_t bytes = max_u64(source && source != sender ? 0 : unexplained(sender, TX),
				 source && source != reader ? 0 : unexplained(reader, RX));

	if (sender && reader && source == sender && are_lined_up(connection, way) &&
	    end_has_ended(converter, sender))
		bytes = max_u64(bytes,
				excess(reader->accounts[RX].total, sender->accounts[TX].total));
	return bytes;
}

static uint64_t told(const struct end *end, enum direction direction)
{
	return end->accounts[direction].total - end->accounts[direction].start;
}

/* What the end that was left out has told of beyond the other. */
static uint64_t unplaced_bytes(const struct converter *converter,
			       const struct connection *connection, int way)
{
	const struct end *sender = connection->ends[way], *reader = connection->ends[!way];

	if (!sender || !reader || are_lined_up(connection, way))
		return 0;
	if (connection->ways[way].source == reader)
		return excess(told(sender, TX), told(reader, RX));
	/* A sender that still runs has more files to come. */
	return converter->is_recording && !end_has_ended(converter, sender)
		       ? 0
		       : excess(told(reader, RX), told(sender, TX));
}

void connection_report_loss(struct converter *converter, const struct connection *connection,
			    int way)
{
	const uint64_t unseen = unseen_bytes(converter, connection, way);
	const uint64_t unplaced = unplaced_bytes(converter, connection, way);
	char from[ENDPOINT_TEXT_SIZE], to[ENDPOINT_TEXT_SIZE];

	if (unseen || unplaced)
		convert_warn(
			converter, "%s > %s: missed %" PRIu64 " bytes that %s",
			endpoint_format(&connection->key.endpoints[way], from),
			endpoint_format(&connection->key.endpoints[!way], to),
			max_u64(unseen, unplaced),
			unseen ? "were moved by a process or a call that the capture could not see"
			       : "only one end told of, at an unknown place");
}

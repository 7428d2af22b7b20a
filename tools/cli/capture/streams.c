/*
 * TCP. Each direction of a connection is taken from one of its ends, and the other end's copy is
 * left out. If both know their place in the stream, that is the sender, and the reader adds what
 * was sent before the capture. Otherwise it is the first to tell of it. Sequence numbers count the
 * bytes that were told of or missed, by every process that held that end.
 */
#include <netinet/tcp.h>
#include <search.h>
#include <stdlib.h>

#include "../cli.h"
#include "base/clock.h"
#include "base/hash.h"
#include "connection.h"

/* Beyond so many, a connection is forgotten though nobody has seen it close. */
#define MAX_CONNECTIONS 100000

#define END_KEY_SIZE (offsetof(struct end_key, flow) + sizeof(struct flow))
#define CONNECTION_KEY_SIZE (offsetof(struct connection_key, endpoints) + sizeof(struct flow))

static int compare_ends(const void *a, const void *b)
{
	return memcmp(a, b, END_KEY_SIZE);
}

static int compare_connections(const void *a, const void *b)
{
	return memcmp(a, b, CONNECTION_KEY_SIZE);
}

static int side_of(const struct flow *flow)
{
	return endpoint_compare(&flow->local, &flow->remote) > 0;
}

static int way_of(const struct capture_record *record)
{
	return side_of(&record->flow) ^ (record->direction == RX);
}

static void unindex(struct streams *streams, struct connection *connection)
{
	if (connection->is_indexed)
		tdelete(connection, &streams->connections, compare_connections);
	connection->is_indexed = false;
}

static struct connection *join(struct converter *converter, const struct event *event)
{
	struct streams *streams = &converter->streams;
	const struct capture_record *record = &event->record;
	const int side = side_of(&record->flow);
	struct connection_key key = { 0 };
	struct connection **known, *connection;
	uint64_t numbers;

	key.network = endpoint_is_loopback(&record->flow.local) ? event->process->network : 0;
	key.endpoints[side] = record->flow.local;
	key.endpoints[!side] = record->flow.remote;
	known = tfind(&key, &streams->connections, compare_connections);
	if (known && !(*known)->ends[side])
		return *known;
	connection = cli_allocate(1, sizeof(*connection));
	connection->key = key;
	/* Only a handshake tells Wireshark that the addresses serve another connection. */
	connection->client = known || record->flags & CAPTURE_OPENING
				     ? side ^ !!(record->flags & CAPTURE_SERVER)
				     : -1;
	numbers = hash_word(record->connection, 1);
	connection->ways[0].base = (uint32_t)numbers;
	connection->ways[1].base = (uint32_t)(numbers >> 32);
	if (known)
		unindex(streams, *known);
	convert_insert(&streams->connections, connection, compare_connections);
	connection->is_indexed = true;
	list_append(&streams->all, &connection->node);
	streams->count++;
	return connection;
}

static struct end *find_end(struct converter *converter, const struct event *event)
{
	struct streams *streams = &converter->streams;
	const struct end_key key = { event->record.socket, event->record.flow };
	struct end **known = tfind(&key, &streams->ends, compare_ends), *end;

	if (known)
		return *known;
	end = cli_allocate(1, sizeof(*end));
	end->key = key;
	end->connection = join(converter, event);
	end->connection->ends[side_of(&key.flow)] = end;
	convert_insert(&streams->ends, end, compare_ends);
	return end;
}

static struct holder *find_holder(struct end *end, uint64_t writer)
{
	struct holder *holder;

	for (size_t i = 0; i < end->holder_count; i++)
		if (end->holders[i].writer == writer)
			return &end->holders[i];
	holder = APPEND(end->holders, end->holder_count);
	holder->writer = writer;
	return holder;
}

static uint32_t next_sequence(const struct way *way)
{
	return way->base + (uint32_t)way->position + way->has_fin;
}

/* `packet` has its sequence number. */
static void emit(struct converter *converter, const struct event *event,
		 const struct connection *connection, int way, struct packet packet)
{
	packet.protocol = IPPROTO_TCP;
	packet.source = &connection->key.endpoints[way];
	packet.destination = &connection->key.endpoints[!way];
	packet.acknowledgement = connection->is_shown ? next_sequence(&connection->ways[!way])
						      : connection->ways[!way].base;
	convert_emit(converter, event, &packet);
}

static void show_start(struct converter *converter, const struct event *event,
		       struct connection *connection)
{
	static const uint8_t handshake[] = { TH_SYN, TH_SYN | TH_ACK, TH_ACK };
	struct event step = *event;

	step.record.path = PATH_KERNEL;
	for (int i = 0; connection->client >= 0 && i < (int)ARRAY_SIZE(handshake); i++) {
		const int way = connection->client ^ (i % 2);
		const uint32_t sequence = connection->ways[way].base - !!(handshake[i] & TH_SYN);

		step.record.direction = way == side_of(&event->record.flow) ? TX : RX;
		emit(converter, &step, connection, way,
		     (struct packet){ .sequence = sequence, .tcp_flags = handshake[i] });
	}
	connection->is_shown = true;
}

/* A reader may be the first to tell of a send, and then the sender takes over. */
static void choose_source(struct end *end, const struct capture_record *record, uint64_t position)
{
	struct way *way = &end->connection->ways[way_of(record)];

	if (way->source == end || (way->source && (record->direction == RX ||
						   !are_lined_up(end->connection, way_of(record)))))
		return;
	/* Numbers that follow no earlier part's must not seem to repeat them. */
	if (!end->accounts[record->direction].is_exact && end->connection->client < 0)
		way->base += (uint32_t)hash_word(record->time, 0) / 4;
	way->source = end;
	way->start = way->position = max_u64(way->position, position);
}

/* `position` is that of the record's first byte. */
static void take_bytes(struct converter *converter, const struct event *event, struct end *end,
		       uint64_t position)
{
	const struct capture_record *record = &event->record;
	struct connection *connection = end->connection;
	struct way *way = &connection->ways[way_of(record)];
	uint64_t from = position, to = position + record->length;
	size_t skipped;

	choose_source(end, record, position);
	if (way->source == end)
		from = max_u64(from, way->position);
	else
		to = are_lined_up(connection, way_of(record)) ? min_u64(to, way->start) : from;
	if (from >= to)
		return;
	if (!connection->is_shown)
		show_start(converter, event, connection);
	skipped = min_u64(from - position, record->size);
	emit(converter, event, connection, way_of(record),
	     (struct packet){ .sequence = way->base + (uint32_t)from,
			      .tcp_flags = TH_PUSH | TH_ACK,
			      .payload = event->payload + skipped,
			      .size = min_u64(record->size - skipped, to - from),
			      .length = to - from });
	way->position = max_u64(way->position, to);
}

static void take_end(struct converter *converter, const struct event *event, struct end *end,
		     uint64_t position)
{
	const struct capture_record *record = &event->record;
	const bool is_fin = record->kind == CAPTURE_FIN;
	struct connection *connection = end->connection;
	struct way *way = &connection->ways[way_of(record)];

	if (end->accounts[record->direction].is_exact)
		choose_source(end, record, position);
	if (!connection->is_shown || connection->is_reset ||
	    (is_fin && (way->has_fin || (way->source && way->source != end))))
		return;
	if (way->source == end)
		way->position = max_u64(way->position, position);
	emit(converter, event, connection, way_of(record),
	     (struct packet){ .sequence = next_sequence(way),
			      .tcp_flags = TH_ACK | (is_fin ? TH_FIN : TH_RST) });
	way->has_fin |= is_fin;
	connection->is_reset = !is_fin;
}

static void take_count(struct account *account, const struct event *event)
{
	uint64_t count;

	memcpy(&count, event->payload, sizeof(count));
	if (!account->is_counted) {
		account->first_count = count + !!(event->record.flags & CAPTURE_CUT);
		account->explained = 0;
	}
	account->is_counted = true;
	account->last_count = max_u64(account->last_count, count);
}

static void forget(struct converter *converter, struct connection *connection)
{
	connection_report_loss(converter, connection, 0);
	connection_report_loss(converter, connection, 1);
	for (int side = 0; side < 2; side++) {
		struct end *end = connection->ends[side];

		if (!end)
			continue;
		tdelete(end, &converter->streams.ends, compare_ends);
		free(end->holders);
		free(end);
	}
	unindex(&converter->streams, connection);
	list_remove(&connection->node);
	converter->streams.count--;
	free(connection);
}

static void take_close(struct converter *converter, const struct event *event, struct end *end,
		       struct holder *holder)
{
	struct connection *connection = end->connection;
	const struct end *peer = connection->ends[!side_of(&end->key.flow)];

	*holder = end->holders[--end->holder_count];
	end->is_closed |= event->record.flags & CAPTURE_LAST;
	if (end->is_closed && peer && peer->is_closed)
		forget(converter, connection);
}

/* What the holder has missed before this record. */
static uint64_t gap_before(const struct capture_record *record, const struct account *account,
			   const struct holder *holder)
{
	if (account->is_exact && record->flags & CAPTURE_EXACT)
		return excess(record->offset, account->total);
	return holder->has_next[record->direction]
		       ? excess(record->offset, holder->next[record->direction])
		       : 0;
}

static void begin(const struct converter *converter, struct account *account,
		  const struct capture_record *record)
{
	/* A close says nothing of either direction. */
	if (account->has_begun || record->kind == CAPTURE_CLOSE)
		return;
	account->has_begun = true;
	account->is_exact = record->flags & CAPTURE_EXACT;
	account->start = account->total = account->is_exact ? record->offset : 0;
	account->is_counted = converter->is_recording && record->flags & CAPTURE_FROM_START;
}

void streams_take(struct converter *converter, const struct event *event)
{
	const struct capture_record *record = &event->record;
	const enum direction direction = record->direction;
	struct end *end = find_end(converter, event);
	struct holder *holder = find_holder(end, event->process->writer);
	struct account *account = &end->accounts[direction];
	const uint32_t length = record->kind == CAPTURE_STREAM ? record->length : 0;
	uint64_t missed, position;

	begin(converter, account, record);
	missed = gap_before(record, account, holder);
	position = account->total + missed;
	holder->next[direction] = record->offset + length;
	holder->has_next[direction] = true;
	account->total = position + length;
	account->explained += missed + (record->path == PATH_KERNEL ? length : 0);
	end->has_used_rdma |= record->path == PATH_RDMA;
	end->connection->last_time = converter->time;
	if (record->kind == CAPTURE_STREAM)
		take_bytes(converter, event, end, position);
	else if (record->kind == CAPTURE_COUNT)
		take_count(account, event);
	else if (record->kind == CAPTURE_CLOSE)
		take_close(converter, event, end, holder);
	else
		take_end(converter, event, end, position);
}

/* A child may hold it, and tell of that only when it has something to send. */
static bool may_forget(const struct converter *converter, const struct end *end)
{
	return !end || end->is_closed ||
	       (converter->streams.count > MAX_CONNECTIONS && end_has_ended(converter, end));
}

void streams_sweep(struct converter *converter, bool all)
{
	list_for_each_safe(node, &converter->streams.all) {
		struct connection *connection = container_of(node, struct connection, node);

		if (all || (converter->time - connection->last_time > FLOW_MEMORY &&
			    may_forget(converter, connection->ends[0]) &&
			    may_forget(converter, connection->ends[1])))
			forget(converter, connection);
	}
}

/*
 * TCP. Each direction of a connection is taken from one of its ends, the first to tell of it, and
 * the other end's copy is left out. Sequence numbers count the bytes that were told of or missed,
 * by every process that held that end.
 */
#include <inttypes.h>
#include <netinet/tcp.h>
#include <search.h>
#include <stdlib.h>

#include "../cli.h"
#include "base/clock.h"
#include "base/hash.h"
#include "convert.h"

struct holder {
	uint64_t writer;
	uint64_t next[2]; /* the offset that its next record should have */
	bool has_next[2];
};

/* What one end has told of one direction. */
struct account {
	uint64_t total;
	bool is_from_start;
	/* The kernel's first count and its highest, and the bytes since that explain the rise. */
	bool is_counted;
	uint64_t first_count, last_count, explained;
};

struct end {
	struct end_key {
		uint64_t socket;
		struct flow flow;
	} key;
	struct connection *connection;
	struct account accounts[2];
	struct holder *holders;
	size_t holder_count;
	bool is_closed;
	bool has_used_rdma; /* after a fail-over the kernel counts bytes twice */
};

struct connection {
	/* Each way is numbered as the endpoint that sends, of which the lower is first. */
	struct connection_key {
		uint64_t network; /* for loopback, which every namespace has */
		struct endpoint endpoints[2];
	} key;
	struct list node;
	struct end *ends[2];
	struct way {
		const struct end *source;
		uint64_t position; /* of the next byte, in the source's account */
		uint32_t sequence;
		bool has_fin;
	} ways[2];
	int client; /* -1 if it gets no handshake */
	bool is_indexed, is_shown, is_reset;
	uint64_t last_time;
};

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

static struct connection *join(struct streams *streams, const struct event *event)
{
	const struct capture_record *record = &event->record;
	const int side = side_of(&record->flow);
	struct connection_key key = { 0 };
	struct connection **known, *connection;

	key.network = endpoint_is_loopback(&record->flow.local) ? event->process->network : 0;
	key.endpoints[side] = record->flow.local;
	key.endpoints[!side] = record->flow.remote;
	known = tfind(&key, &streams->connections, compare_connections);
	if (known && !(*known)->ends[side])
		return *known;
	connection = cli_allocate(1, sizeof(*connection));
	connection->key = key;
	/* Only a handshake tells Wireshark that the addresses serve another connection. */
	connection->client = known || record->flags & CAPTURE_FROM_START
				     ? side ^ !!(record->flags & CAPTURE_SERVER)
				     : -1;
	for (int way = 0; way < 2; way++)
		connection->ways[way].sequence =
			(uint32_t)hash_word(record->socket + (uint64_t)way, record->time);
	if (known)
		unindex(streams, *known);
	convert_insert(&streams->connections, connection, compare_connections);
	connection->is_indexed = true;
	list_append(&streams->all, &connection->node);
	return connection;
}

static struct end *find_end(struct streams *streams, const struct event *event)
{
	const struct end_key key = { event->record.socket, event->record.flow };
	struct end **known = tfind(&key, &streams->ends, compare_ends), *end;

	if (known)
		return *known;
	end = cli_allocate(1, sizeof(*end));
	end->key = key;
	end->connection = join(streams, event);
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

static void emit(struct converter *converter, const struct event *event,
		 struct connection *connection, int way, struct packet packet)
{
	packet.protocol = IPPROTO_TCP;
	packet.source = &connection->key.endpoints[way];
	packet.destination = &connection->key.endpoints[!way];
	packet.sequence = connection->ways[way].sequence;
	packet.acknowledgement = connection->ways[!way].sequence;
	convert_emit(converter, event, &packet);
	connection->ways[way].sequence +=
		(uint32_t)packet.length + !!(packet.tcp_flags & (TH_SYN | TH_FIN));
}

static void show_start(struct converter *converter, const struct event *event,
		       struct connection *connection)
{
	static const uint8_t handshake[] = { TH_SYN, TH_SYN | TH_ACK, TH_ACK };
	struct event step = *event;

	connection->is_shown = true;
	step.record.path = PATH_KERNEL;
	for (int i = 0; connection->client >= 0 && i < (int)ARRAY_SIZE(handshake); i++) {
		const int way = connection->client ^ (i % 2);

		step.record.direction = way == side_of(&event->record.flow) ? TX : RX;
		emit(converter, &step, connection, way,
		     (struct packet){ .tcp_flags = handshake[i] });
	}
}

/* Skips the sequence numbers of what was missed before that position. */
static void skip_to(struct way *way, uint64_t position)
{
	if (position <= way->position)
		return;
	way->sequence += (uint32_t)(position - way->position);
	way->position = position;
}

/* A reader may be the first to tell of a send. If both count from 0, the sender takes over. */
static void choose_source(struct way *way, const struct end *end, enum direction direction,
			  uint64_t position)
{
	if (!way->source)
		way->position = position;
	if (!way->source || (direction == TX && !position && end->accounts[TX].is_from_start &&
			     way->source->accounts[RX].is_from_start))
		way->source = end;
}

/* `position` is that of the record's first byte. */
static void take_bytes(struct converter *converter, const struct event *event, struct end *end,
		       uint64_t position)
{
	const struct capture_record *record = &event->record;
	struct connection *connection = end->connection;
	struct way *way = &connection->ways[way_of(record)];
	size_t shown;

	choose_source(way, end, record->direction, position);
	if (way->source != end || position + record->length <= way->position)
		return;
	if (!connection->is_shown)
		show_start(converter, event, connection);
	skip_to(way, position);
	shown = min_u64(way->position - position, record->length);
	emit(converter, event, connection, way_of(record),
	     (struct packet){ .tcp_flags = TH_PUSH | TH_ACK,
			      .payload = event->payload + min_size(shown, record->size),
			      .size = record->size - min_size(shown, record->size),
			      .length = record->length - shown });
	way->position = position + record->length;
}

static void take_end(struct converter *converter, const struct event *event, const struct end *end,
		     uint64_t position)
{
	const bool is_fin = event->record.kind == CAPTURE_FIN;
	struct connection *connection = end->connection;
	struct way *way = &connection->ways[way_of(&event->record)];

	if (!connection->is_shown || connection->is_reset ||
	    (is_fin && (way->has_fin || (way->source && way->source != end))))
		return;
	if (way->source == end)
		skip_to(way, position);
	emit(converter, event, connection, way_of(&event->record),
	     (struct packet){ .tcp_flags = TH_ACK | (is_fin ? TH_FIN : TH_RST) });
	way->has_fin |= is_fin;
	connection->is_reset = !is_fin;
}

static void take_count(struct account *account, const struct event *event)
{
	uint64_t count;

	memcpy(&count, event->payload, sizeof(count));
	if (!account->is_counted) {
		account->first_count = count;
		account->explained = 0;
	}
	account->is_counted = true;
	account->last_count = max_u64(account->last_count, count);
}

static bool has_ended(const struct converter *converter, const struct end *end)
{
	for (size_t i = 0; end && !end->is_closed && i < end->holder_count; i++)
		if (convert_has_process(converter, end->holders[i].writer))
			return false;
	return true;
}

static uint64_t excess(uint64_t a, uint64_t b)
{
	return a - min_u64(a, b);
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

	if (sender && reader && source == sender && has_ended(converter, sender) &&
	    sender->accounts[TX].is_from_start && reader->accounts[RX].is_from_start)
		bytes = max_u64(bytes,
				excess(reader->accounts[RX].total, sender->accounts[TX].total));
	return bytes;
}

static void forget(struct converter *converter, struct connection *connection)
{
	for (int way = 0; way < 2; way++) {
		const uint64_t bytes = unseen_bytes(converter, connection, way);
		char from[ENDPOINT_TEXT_SIZE], to[ENDPOINT_TEXT_SIZE];

		if (bytes)
			convert_warn(converter,
				     "%s > %s: missed %" PRIu64
				     " bytes that were moved by a process "
				     "or a call that the capture could not see",
				     endpoint_format(&connection->key.endpoints[way], from),
				     endpoint_format(&connection->key.endpoints[!way], to), bytes);
	}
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

void streams_take(struct converter *converter, const struct event *event)
{
	const struct capture_record *record = &event->record;
	const enum direction direction = record->direction;
	struct end *end = find_end(&converter->streams, event);
	struct holder *holder = find_holder(end, event->process->writer);
	struct account *account = &end->accounts[direction];
	const uint64_t missed =
		holder->has_next[direction] ? excess(record->offset, holder->next[direction]) : 0;
	const uint32_t length = record->kind == CAPTURE_STREAM ? record->length : 0;
	const uint64_t position = account->total + missed;

	if (record->flags & CAPTURE_FROM_START && !account->total && !account->is_counted) {
		account->is_from_start = true;
		account->is_counted = converter->is_recording;
	}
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

void streams_sweep(struct converter *converter, bool all)
{
	list_for_each_safe(node, &converter->streams.all) {
		struct connection *connection = container_of(node, struct connection, node);

		if (all || (converter->time - connection->last_time > FLOW_MEMORY &&
			    has_ended(converter, connection->ends[0]) &&
			    has_ended(converter, connection->ends[1])))
			forget(converter, connection);
	}
}

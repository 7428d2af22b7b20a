/*
 * UDP. A datagram's sender and each of its readers may tell of it, so the latest are remembered by
 * a hash, each with the sockets that have. A socket that tells of the same payload again means
 * another datagram. In doubt a datagram appears twice, rather than not at all.
 */
#include <search.h>
#include <stdlib.h>

#include "../cli.h"
#include "base/clock.h"
#include "base/hash.h"
#include "convert.h"

#define SIGHTINGS ((size_t)1 << 19)
#define MAX_WITNESSES 64
/* How far a reader may lag among datagrams that are all the same. */
#define MAX_STEPS 8192

/* How much earlier than its sender a reader may tell of a datagram. */
#define SENDER_LAG SECOND
#define CORK_MEMORY (3600 * SECOND)

/* Their numbers start at 1. */
struct sighting {
	uint64_t hash, time;
	uint64_t witnesses;	      /* a bit each */
	uint32_t chain_gap, flow_gap; /* back to the one before, or 0 */
	uint8_t start[16];	      /* of the payload */
	uint16_t length;
	bool has_sender, has_reader;
};

/* What a sighting must be like to be of the same datagram. */
struct search {
	struct sighting seen;
	uint64_t earliest;
	size_t start_size;
	bool is_group, is_cut;
};

struct udp_flow {
	struct flow_key {
		struct endpoint source, destination;
	} key;
	struct list node;
	uint64_t last_time, last_number;
	uint64_t *witnesses; /* each a socket and a direction */
	size_t witness_count, replaced;
};

/* The start of a datagram that takes several sends. */
struct cork {
	uint64_t socket;
	struct list node;
	struct capture_record record;
	uint8_t payload[CAPTURE_MAX_PAYLOAD];
};

static int compare_flows(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct flow_key));
}

static int compare_corks(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(uint64_t));
}

static struct udp_flow *find_flow(struct datagrams *datagrams, const struct packet *packet)
{
	const struct flow_key key = { *packet->source, *packet->destination };
	struct udp_flow **known = tfind(&key, &datagrams->flows, compare_flows), *flow;

	if (known)
		return *known;
	flow = cli_allocate(1, sizeof(*flow));
	flow->key = key;
	convert_insert(&datagrams->flows, flow, compare_flows);
	list_append(&datagrams->all_flows, &flow->node);
	return flow;
}

static uint64_t witness_bit(struct udp_flow *flow, const struct capture_record *record)
{
	const uint64_t witness = record->socket * 2 + record->direction;
	size_t i = 0;

	while (i < flow->witness_count && flow->witnesses[i] != witness)
		i++;
	if (i == MAX_WITNESSES)
		i = flow->replaced++ % MAX_WITNESSES;
	else if (i == flow->witness_count)
		*APPEND(flow->witnesses, flow->witness_count) = witness;
	flow->witnesses[i] = witness;
	return UINT64_C(1) << i;
}

static struct sighting *sighting_at(const struct datagrams *datagrams, uint64_t number)
{
	return number && datagrams->count - number < SIGHTINGS
		       ? &datagrams->sightings[number % SIGHTINGS]
		       : NULL;
}

static bool may_be_same(const struct sighting *earlier, const struct search *search)
{
	const struct sighting *seen = &search->seen;

	if (seen->has_sender ? earlier->has_sender : earlier->has_reader && !search->is_group)
		return false;
	return earlier->time >= search->earliest &&
	       (search->is_cut ? earlier->length >= seen->length &&
					 !memcmp(earlier->start, seen->start, search->start_size)
			       : earlier->hash == seen->hash);
}

/*
 * The oldest that the witness has yet to tell of, going back from `number`. One that has told of
 * none may have joined late, and so gets the newest, unless the sender tells of every datagram
 * anyway.
 */
static struct sighting *find_earlier(const struct datagrams *datagrams, uint64_t number,
				     const struct search *search)
{
	const struct sighting *seen = &search->seen;
	struct sighting *newest = NULL, *oldest = NULL, *earlier;

	for (size_t steps = 0; steps < MAX_STEPS && (earlier = sighting_at(datagrams, number));
	     steps++) {
		const uint32_t gap = search->is_cut ? earlier->flow_gap : earlier->chain_gap;

		if (earlier->witnesses & seen->witnesses &&
		    (search->is_cut || earlier->hash == seen->hash))
			return oldest;
		if (may_be_same(earlier, search)) {
			oldest = earlier;
			newest = newest ? newest : earlier;
		}
		number = gap ? number - gap : 0;
	}
	return oldest && oldest->has_sender ? oldest : newest;
}

/* A socket reads nothing from before it was made. */
static uint64_t earliest_match(const struct capture_record *record)
{
	const uint64_t span = record->direction == TX	  ? SENDER_LAG
			      : record->age == UINT32_MAX ? FOREVER
							  : record->age * MICROSECOND;

	return record->time - min_u64(record->time, span);
}

static uint32_t gap_to(const struct datagrams *datagrams, uint64_t number)
{
	return sighting_at(datagrams, number) ? (uint32_t)(datagrams->count - number) : 0;
}

/* A packet whose addresses are a guess is not remembered. */
static bool is_news(struct converter *converter, const struct event *event,
		    const struct packet *packet, bool is_guess)
{
	struct datagrams *datagrams = &converter->datagrams;
	struct udp_flow *flow = find_flow(datagrams, packet);
	const uint64_t network =
		endpoint_is_loopback(packet->destination) ? event->process->network : 0;
	const uint64_t flow_hash =
		hash_bytes(network + packet->length, &flow->key, sizeof(flow->key));
	struct search search = {
		.seen = { .hash = hash_bytes(flow_hash, packet->payload,
					     min_size(packet->size, converter->out.snap_length)),
			  .time = event->record.time,
			  .witnesses = witness_bit(flow, &event->record),
			  .length = (uint16_t)packet->length,
			  .has_sender = event->record.direction == TX,
			  .has_reader = event->record.direction == RX },
		.earliest = earliest_match(&event->record),
		.start_size = min_size(packet->size, sizeof(search.seen.start)),
		.is_group = endpoint_is_multicast(packet->destination),
	};
	struct sighting *earlier, *const seen = &search.seen;
	uint64_t *chain;

	if (!datagrams->sightings) {
		datagrams->sightings = cli_allocate(SIGHTINGS, sizeof(*datagrams->sightings));
		datagrams->chains = cli_allocate(SIGHTINGS, sizeof(*datagrams->chains));
	}
	memcpy(seen->start, packet->payload, search.start_size);
	chain = &datagrams->chains[seen->hash % SIGHTINGS];
	flow->last_time = converter->time;
	earlier = find_earlier(datagrams, *chain, &search);
	/* All that is known of one that was cut short is its place and its start. */
	if (!earlier && event->record.flags & CAPTURE_CUT) {
		search.is_cut = true;
		earlier = find_earlier(datagrams, flow->last_number, &search);
		earlier = earlier && earlier->has_sender && earlier->length > packet->size ? earlier
											   : NULL;
	}
	if (earlier) {
		earlier->witnesses |= seen->witnesses;
		earlier->has_sender |= seen->has_sender;
		earlier->has_reader |= seen->has_reader;
		return false;
	}
	if (is_guess)
		return true;
	datagrams->count++;
	seen->chain_gap = gap_to(datagrams, *chain);
	seen->flow_gap = gap_to(datagrams, flow->last_number);
	*chain = flow->last_number = datagrams->count;
	*sighting_at(datagrams, datagrams->count) = *seen;
	return true;
}

/* The later reads of a batch may lack addresses, and most likely have those of the first. */
static bool is_new_read(struct converter *converter, const struct event *event,
			const struct packet *packet)
{
	const struct capture_record *record = &event->record;
	struct capture_record *last = &event->process->last_read;
	struct packet guess = *packet;

	if (record->flow.remote.port && !endpoint_is_wildcard(&record->flow.local)) {
		*last = *record;
	} else if (last->socket == record->socket) {
		guess.source = record->flow.remote.port ? packet->source : &last->flow.remote;
		guess.destination = &last->flow.local;
		return is_news(converter, event, &guess, true);
	}
	return is_news(converter, event, packet, false);
}

static void take_segments(struct converter *converter, const struct event *event)
{
	const struct capture_record *record = &event->record;
	const bool is_sent = record->direction == TX;
	const size_t segment =
		record->segment ? min_u64(record->segment, record->length) : record->length;
	size_t start = 0;

	do {
		const size_t there = min_size(start, record->size);
		const struct packet packet = {
			.protocol = IPPROTO_UDP,
			.source = is_sent ? &record->flow.local : &record->flow.remote,
			.destination = is_sent ? &record->flow.remote : &record->flow.local,
			.payload = event->payload + there,
			.size = min_size(record->size - there, segment),
			.length = min_size(record->length - start, segment),
		};

		if (record->flags & CAPTURE_HIDDEN ||
		    (is_sent ? is_news(converter, event, &packet, false)
			     : is_new_read(converter, event, &packet)))
			convert_emit(converter, event, &packet);
		start += segment;
	} while (start < record->length);
}

static void add_to_cork(struct cork *cork, const struct event *event)
{
	struct capture_record *whole = &cork->record;
	const size_t room = (size_t)CAPTURE_MAX_PAYLOAD - whole->length;
	const size_t size = whole->size == whole->length ? min_size(event->record.size, room) : 0;

	memcpy(cork->payload + whole->size, event->payload, size);
	whole->size = (uint16_t)(whole->size + size);
	whole->length = (uint16_t)(whole->length + min_size(event->record.length, room));
	whole->time = event->record.time;
}

static void drop_cork(struct datagrams *datagrams, struct cork *cork)
{
	tdelete(cork, &datagrams->corks, compare_corks);
	list_remove(&cork->node);
	free(cork);
}

void datagrams_take(struct converter *converter, const struct event *event)
{
	const struct capture_record *record = &event->record;
	void **corks = &converter->datagrams.corks;
	struct cork **known =
		record->direction == TX ? tfind(&record->socket, corks, compare_corks) : NULL;
	struct cork *cork = known ? *known : NULL;

	if (!cork && record->flags & CAPTURE_MORE && record->direction == TX) {
		cork = cli_allocate(1, sizeof(*cork));
		cork->socket = record->socket;
		cork->record = *record;
		cork->record.size = cork->record.length = 0;
		convert_insert(corks, cork, compare_corks);
		list_append(&converter->datagrams.all_corks, &cork->node);
	}
	if (!cork) {
		if (record->kind == CAPTURE_DATAGRAM)
			take_segments(converter, event);
		return;
	}
	add_to_cork(cork, event);
	if (record->flags & CAPTURE_MORE)
		return;
	if (!(record->flags & CAPTURE_CUT))
		take_segments(converter,
			      &(struct event){ event->process, cork->record, cork->payload });
	drop_cork(&converter->datagrams, cork);
}

void datagrams_sweep(struct converter *converter, bool all)
{
	struct datagrams *datagrams = &converter->datagrams;

	list_for_each_safe(node, &datagrams->all_flows) {
		struct udp_flow *flow = container_of(node, struct udp_flow, node);

		if (!all && converter->time - flow->last_time <= FLOW_MEMORY)
			continue;
		tdelete(flow, &datagrams->flows, compare_flows);
		list_remove(node);
		free(flow->witnesses);
		free(flow);
	}
	/* Its socket has most likely closed, which sends nothing. */
	list_for_each_safe(node, &datagrams->all_corks) {
		struct cork *cork = container_of(node, struct cork, node);

		if (all || converter->time - cork->record.time > CORK_MEMORY)
			drop_cork(datagrams, cork);
	}
	if (!all)
		return;
	free(datagrams->sightings);
	free(datagrams->chains);
}

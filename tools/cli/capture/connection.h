/* What the records have told of a TCP connection. */
#pragma once

#include "convert.h"

struct holder {
	uint64_t writer;
	uint64_t next[2]; /* the offset that its next record should have */
	bool has_next[2];
};

/* What one end has told of one direction. */
struct account {
	uint64_t start, total;
	bool has_begun;
	bool is_exact; /* those are places in the stream, rather than counted from 0 */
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
		uint64_t start, position; /* of the source's first byte and its next */
		uint32_t base;		  /* the sequence number of position 0 */
		bool has_fin;
	} ways[2];
	int client; /* -1 if it gets no handshake */
	bool is_indexed, is_shown, is_reset;
	uint64_t last_time;
};

static inline uint64_t excess(uint64_t a, uint64_t b)
{
	return a - min_u64(a, b);
}

static inline bool are_lined_up(const struct connection *connection, int way)
{
	const struct end *sender = connection->ends[way], *reader = connection->ends[!way];

	return sender && reader && sender->accounts[TX].is_exact && reader->accounts[RX].is_exact;
}

/* connection.c. The first is true of NULL too. */
bool end_has_ended(const struct converter *converter, const struct end *end);
void connection_report_loss(struct converter *converter, const struct connection *connection,
			    int way);

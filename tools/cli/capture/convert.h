/* Turns the processes' records, in the order of their times, into packets that appear once. */
#pragma once

#include "base/list.h"
#include "pcapng.h"

/* What a flow that has ended is remembered for, since its other end may still be reading. */
#define FLOW_MEMORY (120 * SECOND)

struct process {
	uint64_t writer;
	uint64_t network;
	unsigned int readers; /* its lanes that are being read */
	struct interfaces interfaces;
	struct capture_loss missed;
	uint64_t hidden_bytes;
	bool is_blind;
	struct capture_record last_read; /* of a datagram whose addresses were known */
};

/* A record, whose fields have been checked. */
struct event {
	struct process *process;
	struct capture_record record;
	const uint8_t *payload;
};

struct converter {
	struct pcapng out;
	/* Every socket was tapped from its first byte. */
	bool is_recording;
	bool is_incomplete;

	uint64_t time, next_sweep;
	/* Each `void *` is a tsearch() tree. */
	void *processes;
	struct streams {
		void *ends, *connections;
		struct list all;
		size_t count;
	} streams;
	struct datagrams {
		void *flows, *corks;
		struct list all_flows, all_corks;
		struct sighting *sightings;
		uint64_t *chains, count;
	} datagrams;
};

/* `out` has its settings. */
void convert_start(struct converter *converter);
void convert_event(struct converter *converter, const struct event *event);
/* Each is paired with a call of the second. `pid` is the one to show. */
struct process *convert_hold_process(struct converter *converter,
				     const struct capture_header *header, int pid);
void convert_drop_process(struct converter *converter, struct process *process);
void convert_note_loss(struct converter *converter, struct process *process,
		       struct capture_loss loss);
/* `reason` need not have an end. */
void convert_note_blindness(struct converter *converter, struct process *process,
			    const void *reason, size_t size);
/* Reports that something is missing, and marks the file. */
void convert_warn(struct converter *converter, const char *format, ...)
	__attribute__((format(printf, 2, 3)));
/* Before the last processes are dropped, since one that has ended is judged more strictly. */
void convert_finish(struct converter *converter);

/* For streams.c and datagrams.c. */
bool convert_has_process(const struct converter *converter, uint64_t writer);
void convert_emit(struct converter *converter, const struct event *event,
		  const struct packet *packet);
/* Adds an item to a tree, or exits. */
void convert_insert(void **tree, void *item, int (*compare)(const void *, const void *));

/* Each sweep forgets what has ended, or with `all` everything. */
void streams_take(struct converter *converter, const struct event *event);
void streams_sweep(struct converter *converter, bool all);
void datagrams_take(struct converter *converter, const struct event *event);
void datagrams_sweep(struct converter *converter, bool all);

/* Writes packets as pcapng. Each process has an interface for each path, with the path's name. */
#pragma once

#include "base/direction.h"
#include "filter.h"
#include "packet.h"
#include "savefile.h"
#include "stats/reason.h"

#define PCAPNG_WHOLE_PACKETS 262144

/* Those of one process. It starts as zeroes, but for the description. */
struct interfaces {
	const char *description;
	uint32_t section;
	uint32_t ids[PATH_COUNT]; /* 0 for none yet */
};

/* What the file says of a packet, beside its bytes. */
struct packet_origin {
	struct interfaces *interfaces;
	enum path path;
	enum direction direction;
	uint64_t time;
	const char *comment; /* or NULL */
};

struct pcapng {
	struct savefile file;
	const struct filter *filter; /* or NULL */
	uint32_t snap_length;
	uint64_t rotate_size, rotate_time; /* or 0 */

	uint32_t section, interface_count;
	uint64_t first_time; /* of the file's packets, or 0 */
	uint64_t packets;
	/* The calls that were missed: in this file, and since its last packet. */
	uint64_t drops, unmarked_drops;
	char *unmarked; /* the first such loss, for the next packet's comment */
};

void pcapng_open(struct pcapng *out);
void pcapng_write(struct pcapng *out, const struct packet *packet,
		  const struct packet_origin *origin);
/* Marks the place where something is missing. */
void pcapng_mark(struct pcapng *out, uint64_t time, uint64_t calls, const char *text);
/* Flushes, and ends a file whose time is over. */
void pcapng_tick(struct pcapng *out, uint64_t now);
void pcapng_close(struct pcapng *out);

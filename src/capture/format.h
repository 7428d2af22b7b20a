/*
 * What a process hands to `shunt capture`: a header and then records, in a ring or in a file of a
 * recording. Users keep those files, so a new version needs a reader for the old. Numbers are
 * little-endian.
 */
#pragma once

#include "base/name.h"

#define CAPTURE_MAGIC UINT64_C(0x74706163746e6873) /* "shntcapt" */
#define CAPTURE_VERSION 1
#define CAPTURE_SUFFIX ".shunt"
#define CAPTURE_ALIGNMENT ((size_t)8)
/* The most payload in one record. A stream's records fit in an IP packet too. */
#define CAPTURE_MAX_PAYLOAD 65535
#define CAPTURE_MAX_SEGMENT 65472
#define CAPTURE_MIN_RING ((uint32_t)256 << 10)
#define CAPTURE_MAX_RING ((uint32_t)1 << 30)
#define CAPTURE_MAX_FILE ((uint32_t)16 << 20)
#define CAPTURE_REASON_SIZE 24

struct capture_loss {
	uint64_t calls, bytes;
};

/* Whoever still writes behind it holds an open file description lock on the file. */
struct capture_header {
	uint64_t magic;
	uint32_t version;
	uint32_t size;	  /* of the room for records */
	uint64_t writer;  /* random, and new after each fork and exec */
	uint64_t network; /* the inode of the network namespace, or 0 */
	int32_t pid;
	uint32_t lane;
	char program[32];
	/* Written when a file comes into use. */
	struct capture_use {
		uint32_t number; /* among its lane's files, from 1 */
		char blind_reason[CAPTURE_REASON_SIZE];
	} use;

	alignas(128) _Atomic uint64_t tail;
	/* Since the last record. The next one tells of it. */
	_Atomic uint64_t missed_calls, missed_bytes;
	/* An empty ring may start a new lap early. Head and tail then move up to here. */
	_Atomic uint64_t lap_start;

	/* The reader of a ring writes these. */
	_Atomic uint32_t is_closed;
	alignas(128) _Atomic uint64_t head;
};

enum capture_kind {
	CAPTURE_WRAP, /* the next record is at the start of the ring; only this byte is valid */
	CAPTURE_STREAM,
	CAPTURE_DATAGRAM,
	/* The payload is a uint64_t: at least so many bytes have passed the kernel socket. */
	CAPTURE_COUNT,
	CAPTURE_FIN,
	CAPTURE_RESET,
	CAPTURE_CLOSE,
	CAPTURE_UNCORK,
	CAPTURE_MISSED, /* the payload is a struct capture_loss */
	CAPTURE_BLIND,	/* the payload names the reason why calls may go unseen from now on */
	CAPTURE_KINDS
};

enum capture_flag {
	/* TCP: this process has moved no earlier byte that way, and it connected or accepted. */
	CAPTURE_FROM_START = 1 << 0,
	CAPTURE_OPENING = 1 << 1, /* nor the other way */
	CAPTURE_SERVER = 1 << 2,
	CAPTURE_EXACT = 1 << 3,	 /* TCP: `offset` counts every byte of the connection */
	CAPTURE_HIDDEN = 1 << 4, /* the bytes never passed through the program's memory */
	CAPTURE_LAST = 1 << 5,	 /* a close: no other process holds the socket */
	CAPTURE_MORE = 1 << 6,	 /* UDP: the socket's next send continues the datagram */
	CAPTURE_CUT =
		1
		<< 7, /* UDP: the buffer was too small, or a cork was lost. A count: may be 1 low */
};

struct capture_record {
	uint8_t kind, flags;
	uint8_t direction; /* enum direction */
	uint8_t path;	   /* enum path */
	uint16_t size;	   /* of the payload, which follows */
	uint16_t length;   /* the bytes that the call moved */
	uint64_t time;	   /* CLOCK_REALTIME in ns */
	uint64_t socket;   /* SO_COOKIE */
	union {
		/* TCP: the bytes that this process knows to have come before, that way. */
		uint64_t offset;
		struct {
			uint32_t segment; /* UDP: the size of each datagram, if there are several */
			uint32_t age; /* of the socket in µs, or UINT32_MAX if it may be older */
		};
	};
	/* TCP: tells connections on the same addresses apart. Two ends on one host agree on it. */
	uint32_t connection;
	struct flow flow; /* an address that the kernel did not tell is the wildcard */
};

_Static_assert(sizeof(struct capture_header) == 384 && sizeof(struct capture_record) == 72,
	       "files have these sizes");

static inline size_t capture_record_room(size_t size)
{
	return (sizeof(struct capture_record) + size + CAPTURE_ALIGNMENT - 1) & -CAPTURE_ALIGNMENT;
}

/* Where a process is to send its rings, and who must be listening there. */
struct capture_request {
	uint64_t id;	 /* 0 for none */
	uint64_t secret; /* goes with each ring, since anyone can see the name */
	uint32_t pid, uid;
	uint32_t ring_size, snap_length;
};

static inline struct name capture_name(uint64_t id)
{
	struct name name = name_start("shunt/capture");

	name_append(&name, &id, sizeof(id));
	return name;
}

#define CAPTURE_SWITCH_MAGIC "shunt-tap-switch"
#define CAPTURE_SWITCH_VERSION 1

/*
 * In the library's private data, where the command finds it by its magic and writes to it through
 * /proc/PID/mem. So the kernel asks for the right to trace, and a child inherits it.
 */
struct capture_switch {
	alignas(128) char magic[16];
	uint32_t version;
	union {
		_Atomic uint32_t is_on;
		struct {
			_Atomic bool is_live; /* set from outside, after the request */
			_Atomic bool records;
			_Atomic bool times_reads; /* see tap_follow_stats() */
		};
	};
	volatile struct capture_request request;
	/* Calls that were missed while there was no ring to say so in. */
	_Atomic uint64_t untold_calls;
	char blind_reason[CAPTURE_REASON_SIZE];
};

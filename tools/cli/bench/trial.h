/*
 * A trial is one short run of one test on one side, between a client and a server worker. These
 * frames order it and report on it, between processes and between hosts.
 */
#pragma once

#include "base/clock.h"
#include "config/option.h"
#include "config/text.h"
#include "stats/reason.h"

#define MIN_MESSAGE_SIZE 8
#define MAX_MESSAGE_SIZE (16 * MIB)
#define MAX_DATAGRAM_SIZE 65507
/* From here on, working in place should pay. */
#define LARGE_MESSAGE_SIZE (16 * KIB)
/* TEST_CAPTURE's buffers must take a message, since nobody reads meanwhile. */
#define MAX_CAPTURED_SIZE (32 * KIB)
#define MIN_TRIAL_TIME MILLISECOND
#define MAX_TRIAL_TIME (10 * SECOND)
#define MAX_IDLE_SOCKETS 10000
#define MAX_MEMBERS 16
#define FEED_GROUP "239.255.74.87"
/* On a starved host, loading rdma-core can take many seconds. */
#define MAX_UPGRADE_PATIENCE (30 * SECOND)
/* How long a process or a host may take over a step that involves no measuring. */
#define ANSWER_PATIENCE (30 * SECOND)

enum test {
	TEST_LATENCY,
	TEST_EPOLL,
	TEST_POLLING,
	TEST_COLD,
	TEST_RATE,
	TEST_BULK,
	TEST_CONNECT,
	TEST_SESSION,
	TEST_OPENING,
	TEST_FIRST,
	TEST_MULTICAST,
	TEST_FANOUT,
	TEST_VIDEO,
	TEST_CAPTURE,
	TEST_PLAIN,
	TEST_COUNT
};

enum protocol {
	PROTOCOL_TCP,
	PROTOCOL_UDP,
	PROTOCOL_COUNT
};

enum side {
	SIDE_FLOOR,
	SIDE_RING, /* a second floor, on one host */
	SIDE_KERNEL,
	SIDE_SHUNT,
	SIDE_IN_PLACE, /* Shunt, through the calls of <shunt.h> that do not copy */
	SIDE_WARMED,   /* Shunt, with shunt_warm() before each send */
	SIDE_COPIED,   /* the work of SIDE_IN_PLACE, through send and recv */
	SIDE_RELEASED, /* Shunt, after a capture has ended */
	SIDE_CAPTURED,
	SIDE_RECORDED,
	SIDE_COUNT
};

/* How the reader of TEST_PLAIN waits. */
enum reader {
	READER_BLOCKING,
	READER_EPOLL,
	READER_SPINNING,
	READER_COUNT
};

/* Each ends with NULL. */
extern const char *const test_names[], *const protocol_names[], *const reader_names[];

enum request {
	REQUEST_START = 1,
	REQUEST_STOP, /* ends the server, whatever it is doing; the other fields are ignored */
	REQUEST_FINISH
};

/* Every number in a frame is a 64-bit word, which travels in big-endian order. */
struct trial {
	uint64_t request, test, protocol, side;
	uint64_t size, time, idle_sockets;
	uint64_t patience; /* for the upgrade */
};

enum stage {
	STAGE_READY = 1,
	STAGE_DONE,
	STAGE_FAILED,
	STAGE_STOPPED
};

/* What one end saw between the end of the warm-up and the last message. */
struct outcome {
	uint64_t stage;
	uint64_t ports[PROTOCOL_COUNT];
	uint64_t elapsed, cpu_time;
	uint64_t sent, received; /* messages */
	uint64_t unanswered;	 /* UDP pings */
	/* What arrived while the path was watched, and how much of that by the fast path. */
	uint64_t bytes, fast_bytes, path;
	uint64_t fast_idle_sockets;
	/* Of SIDE_IN_PLACE: the bytes sent and received, and how many of them in the ring. */
	uint64_t handled_bytes, in_place_bytes;
	uint64_t send_time; /* of a feed, without the waits for its reader */
	uint64_t distance;  /* a cache line's time from one CPU to the other, or 0 */
	char reason[32], failure[256];
};

static inline bool test_is_ping_pong(uint64_t test)
{
	return test <= TEST_POLLING;
}

/* These make one connection after another. */
static inline bool test_is_visits(uint64_t test)
{
	return test >= TEST_CONNECT && test <= TEST_FIRST;
}

/* These run on one host only. */
static inline bool test_is_feed(uint64_t test)
{
	return test >= TEST_MULTICAST;
}

/* Its figure is a time, and not a rate. */
static inline bool test_is_timed(uint64_t test)
{
	return test <= TEST_COLD || test == TEST_OPENING || test == TEST_FIRST ||
	       test == TEST_MULTICAST || test >= TEST_CAPTURE;
}

static inline bool side_is_floor(uint64_t side)
{
	return side <= SIDE_RING;
}

static inline bool side_is_preloaded(uint64_t side)
{
	return side >= SIDE_SHUNT;
}

static inline bool test_has_protocol(uint64_t test, uint64_t protocol)
{
	return protocol == PROTOCOL_TCP ? !test_is_feed(test) || test >= TEST_CAPTURE
					: test != TEST_COLD && !test_is_visits(test);
}

bool test_has_side(uint64_t test, uint64_t protocol, uint64_t side);
bool trial_is_valid(const struct trial *trial, struct message *why);
/* The longest that a trial may take, from STAGE_READY on. */
uint64_t trial_limit(const struct trial *trial);

/* These return 0 or a negative errno: ETIMEDOUT, ECONNRESET at end of file, EPROTO for nonsense. */
int bytes_send(int fd, const void *bytes, size_t size);
int bytes_receive(int fd, void *bytes, size_t size, uint64_t deadline);
int trial_send(int fd, const struct trial *trial);
int trial_receive(int fd, struct trial *trial, uint64_t deadline);
int outcome_send(int fd, const struct outcome *outcome);
int outcome_receive(int fd, struct outcome *outcome, uint64_t deadline);

/* Returns the index of the first descriptor that has input, or a negative errno. -1 is skipped. */
int await_input(int first, int second, uint64_t deadline);
/* For the errors above. */
const char *channel_error(int error);

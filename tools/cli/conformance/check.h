/* One check of the conformance pass. Each end runs it in a process of its own. */
#pragma once

#include "base/compiler.h"
#include "base/endpoint.h"
#include "shunt.h"

/* Of two ends' results, the later one here stands. */
enum result {
	RESULT_PASS,
	RESULT_ABANDONED, /* the other end stopped, and has the cause */
	RESULT_UNSUPPORTED,
	RESULT_FAIL
};

/* The ends exchange it. */
struct outcome {
	uint8_t result;
	char text[191];
};

struct check {
	bool is_server;
	int listener; /* the server's, or -1 */
	/* The server's port is the listener's. */
	struct endpoint own, peer, group;
	uint16_t port; /* that one, in network byte order */
	struct outcome *outcome;
	int meeting; /* a connection that stays on the kernel */
};

extern struct check check;

_Noreturn void check_end(enum result result, const char *format, ...)
	__attribute__((format(printf, 2, 3)));
/* Returns the result of a call, unless that is negative. */
long check_must(long result, const char *what);
int check_connect(void);
/* Waits until the other end makes this call too, and returns its value. */
uint64_t check_trade(uint64_t value);
/* Stops this process. Its parent makes two trades in its place, and then lets it go on. */
void check_stand_still(void);
struct shunt_status check_status(int fd);
/* Between two attempts at an upgrade. Ends the check if this one is not worth waiting for. */
void check_await_upgrade(int fd, uint64_t since);

/* What a stream or datagram has at that position. */
static inline uint8_t check_byte(uint64_t position)
{
	return (uint8_t)(position * UINT64_C(0x9e3779b97f4a7c15) >> 56);
}

/* Keeps a connection on the kernel for good. */
void stay_on_kernel(int fd);

/* streams.c */
void verify_rc_sizes(void);
void verify_rc_full_rings(void);
void verify_rc_credits(void);
void verify_rc_fork(void);
void verify_rc_failover(void);

/* datagrams.c */
void verify_ud_sizes(void);
void verify_multicast(void);

/*
 * Cases with one end in each guest of the lab. Both guests run the same body, and keep in step over
 * a connection that Shunt never sees. Guest a is the server.
 */
#pragma once

#include "harness/harness.h"

#define SERVER_ADDRESS "192.0.2.1"
#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

/* nftables matches for the packets of either fabric. */
#define ROCE_PACKETS "udp dport 4791"
#define IWARP_PACKETS "tcp sport . tcp dport { 61000-65535 . 0-60999, 0-60999 . 61000-65535 }"

extern bool is_server;

/* Call it first, but after case_restart_with(). Undoes the faults of earlier cases. */
void hosts_begin(void);
/* tests/run allows a busy lab much longer than the default rdma.timeout. */
void hosts_begin_with_default_timeout(void);
/* Call it last. */
void hosts_end(void);
bool fabric_is_iwarp(void);

/* Waits for the other guest to get here too, and returns what it brought. */
uint64_t hosts_trade(uint64_t value);
static inline void hosts_meet(void)
{
	hosts_trade(0);
}

/* With no descriptor yet. Both guests must make their ends in the same order. */
struct end hosts_new_end(void);
/* A new connection, still on the kernel. */
int hosts_connect_socket(void);
struct end hosts_connect(void);
struct end hosts_connect_fast(void);
/* For ends from hosts_new_end(). */
void hosts_connect_many_fast(struct end *ends, size_t count);
/* The client sends that much, and the server sends as much back. */
void hosts_ping(const struct end *end, size_t size);
/* Pings them all at once, and returns how many are fast at both ends' count. */
size_t hosts_ping_all(const struct end *ends, size_t count);
/* Each end sends and receives that much, both at once. */
void hosts_exchange(const struct end *end, size_t size);
/* Pings until each end has named its reason for being on the kernel, unless it passes NULL. */
void hosts_await_reason(const struct end *end, const char *reason);

/* Runs a shell command as root, from a process that shares no socket with this one. */
void shell_start(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Expects it to succeed, and returns the number that it printed, if any. */
uint64_t shell_finish(void);
#define shell(...) (shell_start(__VA_ARGS__), shell_finish())

/* inject.c. Those that only start something are followed by shell_finish(). */

void device_add(void);
void device_remove_start(void);
/* Gives this guest a hardware address that it did not have just before. */
void address_change_start(void);
/* Puts each QP of this process into the error state, behind the library's back. */
void queue_pairs_fail(void);
const char *fabric_packets(void);
/* Adds a rule for the RDMA packets that arrive at this guest. */
void packets_rule_start(const char *rule);
#define packets_rule(rule) (packets_rule_start(rule), shell_finish())
void packets_heal(void);

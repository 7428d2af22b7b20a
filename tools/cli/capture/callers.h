/*
 * Takes the rings that processes send. A thread does so while the output holds the command up,
 * since a descriptor that waits in a socket counts against its sender's limit.
 */
#pragma once

#include <pthread.h>

#include "base/compiler.h"

/* Far below the usual RLIMIT_NOFILE. */
#define CALLERS_BACKLOG 128

struct delivery {
	int pid;
	int fd; /* or -1 if no ring came */
};

/* It starts as zeroes. */
struct callers {
	uint64_t secret;
	pthread_t thread;
	pthread_mutex_t lock;
	int *listeners;
	size_t listener_count;
	/* Connections that have yet to bring their rings. */
	struct caller *waiting;
	size_t waiting_count;
	struct delivery *deliveries;
	size_t delivery_count;
	bool was_full, is_ending;
};

void callers_start(struct callers *callers, uint64_t secret);
/* Takes a listening socket over. */
void callers_listen(struct callers *callers, int fd);
/* All that has been sent so far, from malloc. */
struct delivery *callers_take(struct callers *callers, size_t *count);
/* Leaves only the last deliveries to take. Returns whether a caller may have found no room in one.
 */
bool callers_end(struct callers *callers);

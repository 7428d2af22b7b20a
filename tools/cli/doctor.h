/* The parts of shunt doctor. */
#pragma once

#include "base/endpoint.h"

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE, /* worth knowing; nothing that was asked for fails */
	VERDICT_PROBLEM
};

void finding(enum verdict verdict, const char *subject, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
/* What to do about the finding before it. */
void fix(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Returns whether this user could make an RDMA connection. */
bool doctor_check_rdma(void);

struct probe {
	bool listens;
	/* The peer, or the address to listen on. With neither, both ends are made on loopback. */
	const char *host;
	uint16_t port;
	/* For --full. */
	bool is_full;
	struct endpoint group;
	const char *report; /* or NULL */
};

/* Tries a real upgrade, in a process that has the library loaded. Returns the exit status. */
int probe_run(const struct probe *probe);

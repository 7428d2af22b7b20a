/* Every call that waits for descriptors, behind poll's interface. */
#pragma once

#include <vector>

#include "harness/cases.h"

struct Waiter {
	const char *name;
	/* Returns how many are ready, or minus errno. The timeout is in ms, or -1. */
	long (*wait)(pollfd *fds, size_t count, int timeout, const sigset_t *mask);
	bool takes_mask;
};

/* All of them, or only those that take a signal mask. */
std::vector<Waiter> waiters(bool with_mask = false);

/* As call_count_own(), less what a waiter has spent on filling its epoll set. */
uint64_t waiter_call_count();

/* An epoll set. Each member's data is its descriptor. */
struct Epoll {
	using Events = std::map<int, uint32_t>;

	long control(int operation, int member, uint32_t events) const;
	void add(int member, uint32_t events) const;
	/* What one epoll_wait reports, by descriptor. */
	Events wait(int timeout, int most = 64) const;

	const int fd = MUST(epoll_create1(0));
};

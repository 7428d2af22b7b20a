/*
 * Runs random sequences of calls twice, on a plain kernel connection and on a fast one, and
 * compares what each call reports. A kind of socket joins by giving a Scenario.
 */
#pragma once

#include <vector>

#include "harness/cases.h"

/* clang-format off */
#define DIFFERENTIAL_CALLS(X) \
	X(socket) X(bind) X(listen) X(connect) X(accept) X(close) X(shutdown) X(dup) X(dup2) \
	X(read) X(write) X(recv) X(send) X(recvmsg) X(sendmsg) X(getsockopt) X(setsockopt) \
	X(ioctl) X(poll) X(select) X(epoll_create1) X(epoll_ctl) X(epoll_wait)
/* clang-format on */

/* Either what the program would call, or libc's own functions, which Shunt never sees. */
struct Calls {
#define X(name) decltype(&::name) name;
	DIFFERENTIAL_CALLS(X)
#undef X
};

/* What dlsym gives for a handle. */
Calls calls_of(void *library);

constexpr int SIDES = 2, SLOTS = 3, SETS = 2, MEMO_WORDS = 4;
constexpr unsigned int STEP_LIMIT_SECONDS = 25;

struct Step;
struct Transcript;

struct World {
	/* Adds to the current step's line, which must come out the same in both runs. */
	void report(const char *format, ...) const __attribute__((format(printf, 2, 3)));
	/* Adds a call's result or errno to the line, and returns the result. */
	long report_result(long result) const;
	/* Any open descriptor for the side, or -1. */
	int any(int side) const;
	/* Words that the current step writes in the reference run, and reads in the other. */
	uint32_t *memo() const;
	/* Counts a send by the path that the kernel's counters say it took. */
	void count_send(bool fast) const;
	/* Gives the step the reference's line, for a difference that is allowed. */
	void excuse() const;

	/* The step's socket: the slot's descriptor if that is open, else any of its side's. */
	int fd = -1;
	int side = 0, slot = 0;

	Calls calls;
	const bool is_reference;
	Transcript *transcript;
	int fds[SIDES][SLOTS] = { { -1, -1, -1 }, { -1, -1, -1 } };
	int sets[SETS] = { -1, -1 };
	/* Zeroed at the start, and shared by forked processes. For the scenario's own use. */
	void *state;
	const Step *next, *last;
	size_t index = 0;
	/* This is a child, and its parent holds the sockets too. */
	bool is_borrowed = false;
	bool has_forked = false;
	/* Which descriptors a set was given, and whether one of them was closed after a fork. */
	bool was_member[SIDES][SLOTS] = {}, was_shared = false, has_closed_member = false;
	/* All the flags that epoll_ctl has been given. */
	uint32_t epoll_modes = 0;
	/* What each member of each set last reported, since it was added or modified. */
	uint32_t last_events[SETS][SIDES * SLOTS] = {};
};

constexpr size_t SCENARIO_STATE_SIZE = 1024;

struct Operation {
	unsigned int weight;
	/* Draws its arguments from `random`, which is the same in both runs. */
	void (*run)(World &world, uint64_t *random);
};

struct Step {
	const Operation *operation;
	uint64_t seed;
};

struct Scenario {
	/* Fills slot 0 of each side with sockets that are on the path of the run. */
	void (*open)(World &world);
	/* Returns once the kernel has nothing in flight between the sides. */
	void (*settle)(const World &world);
	std::vector<Operation> operations;
	/* How many of SHUNT_TEST_ROUNDS one sequence counts for. */
	unsigned int cost = 1;
	/* Gets the state after each run, however that ended. */
	void (*clean_up)(void *state) = nullptr;
};

/* For any kind of socket. */
std::vector<Operation> descriptor_operations();
std::vector<Operation> poll_operations();
std::vector<Operation> epoll_operations();
std::vector<Operation> fork_operations();

/* A connection made with the world's calls, which do not block and hold nothing back. */
void world_connect(const World &world, int *client, int *server);
/* Returns once the two ends of a connection with nothing unread are on the path of the run. */
void world_make_fast(const World &world, int client, int server);

/* Runs up to `count` of the steps that follow. For operations that fork. */
void world_run(World &world, size_t count);

/* Fails with a short sequence that shows the difference, if it finds one. */
void differential_check(const Scenario &scenario);

template <class T> T pick(uint64_t *random, std::initializer_list<T> choices)
{
	return choices.begin()[random_below(random, choices.size())];
}

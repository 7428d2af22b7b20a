/* What the case that stops and kills processes shares with them. They run tests/actor. */
#pragma once

#include <spawn.h>

#include "harness/harness.h"

/* Every actor inherits these: the memory of both directions' sequences, and all the channels. */
#define ACTOR_SEQUENCES_FD 200
#define ACTOR_FIRST_CHANNEL_FD 201
/* An actor's number is its side times this, plus its slot. */
#define ACTORS_PER_SIDE 3

enum order_kind {
	ORDER_LISTEN, /* answers with the port */
	ORDER_ACCEPT,
	ORDER_CONNECT, /* to port `amount` */
	ORDER_SEND,    /* `amount` bytes, or until a call fails */
	ORDER_RECEIVE, /* `amount` bytes, or until the stream ends */
	ORDER_AWAIT,   /* until all that was sent to it has arrived */
	ORDER_FORK,    /* actor number `amount`; these three answer with its pid */
	ORDER_SPAWN,
	ORDER_SPAWN_PLAIN,
	ORDER_CLOSE, /* and then exit; neither is answered */
	ORDER_EXIT,
};

struct order {
	enum order_kind kind;
	size_t amount;
	/* The most for one call, its flags, and whether a poll comes before it. */
	size_t piece;
	int flags;
	bool polls;
	/* Sent to a new process at once. */
	int signal;
};

struct answer {
	size_t amount;
	int error;
	/* Some of what was sent took the fast path. */
	bool fast;
};

/* Starts an actor, which holds the socket if that is not -1. */
static inline pid_t actor_start(enum peer_kind kind, size_t number, int fd)
{
	struct peer_command command;
	pid_t pid = -1;

	peer_command_init(&command, kind, "%zu %d", number, fd);
	CHECK_EQ(posix_spawn(&pid, test_file("actor"), NULL, NULL, command.argv, command.envp), 0);
	return pid;
}

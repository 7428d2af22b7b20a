/*
 * Giving sockets to a program that may not run Shunt: by exec, by spawning, or through a Unix
 * socket. Each is sealed first. One with bytes left in its ring is replaced by a relay's stand-in.
 */
#pragma once

#include <spawn.h>
#include <sys/socket.h>

#include "base/scratch.h"
#include "process/tcp_file.h"

enum hand_off_kind {
	HAND_OFF_EXEC,
	HAND_OFF_SPAWN,
	HAND_OFF_MESSAGE
};

struct loan {
	struct tcp *tcp;
	int stand_in; /* until it has been put in place */
};

struct hand_off {
	enum hand_off_kind kind;
	bool in_vfork_child, begun, excludes_control;
	int carrier, error;
	struct claim claim;
	struct loan *loans;
	size_t loan_count, loan_room;
	/* For a spawn: the caller's, and then those that are to be used instead. */
	const posix_spawn_file_actions_t *actions;
	posix_spawn_file_actions_t own_actions;
	struct scratch loan_memory, argument_memory;
};

/*
 * Each returns 0, or a negative errno if unread bytes would be lost. Call hand_off_end() in either
 * case, and after the real call.
 */
int hand_off_begin_exec(struct hand_off *hand_off);
/* `actions` may be NULL. If there are loans, only hand_off->actions give the child its stand-ins.
 */
int hand_off_begin_spawn(struct hand_off *hand_off, const posix_spawn_file_actions_t *actions);
/* Replaces those actions by others, which copy no further socket. */
int hand_off_set_actions(struct hand_off *hand_off, const posix_spawn_file_actions_t *actions);
bool hand_off_is_needed(struct msghdr *message);
/* Points the message, which must be a copy, at the descriptors that are to be sent instead. */
int hand_off_begin_message(struct hand_off *hand_off, int carrier, struct msghdr *message);
/* For a spawn that takes no file actions: puts the stand-ins in this process until the end. */
int hand_off_in_place(struct hand_off *hand_off);
void hand_off_end(struct hand_off *hand_off);

/* Before a filter that may keep this process from taking locks, for itself or for a child. */
void hand_off_to_sandbox(void);
/* In a vfork child, before a call on the descriptor goes to the kernel. */
void hand_off_to_vfork_child(int fd);
/*
 * Before the kernel is to read a TCP socket, or every one for -1, with no call that Shunt sees. It
 * must be sealed for good. If bytes are left in its ring, a stand-in takes its place.
 */
void hand_off_to_kernel(int fd);
/* For a thread that is inside: the same for a TCP or UDP socket, which this seals for good. */
void hand_off_file_to_kernel(struct file *file);

/* Children, other programs, and ways to keep them in step without a socket. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

uint64_t time_now_ms(void);

/* Zeroed memory that later children share. It lasts as long as the case. */
void *shared_alloc(size_t size);

/* A counter in shared memory, for processes and threads that take turns. */
struct stage;
struct stage *stage_new(void);
void stage_reach(struct stage *stage, int number);
void stage_await(const struct stage *stage, int number);

/* Returns the exit status, or minus the signal that killed the child. */
int child_wait(pid_t pid);
int child_wait_by_pidfd(int pidfd);
/* Forks a child that exits at once, and waits for it. */
void process_fork_briefly(void);
/* Stops a child, and returns once it is stopped. */
void child_stop(pid_t pid);

/* Whether a thread or process is asleep in the kernel. */
bool task_is_asleep(pid_t task);
/* The number of entries in a folder, such as /proc/self/fd. */
size_t folder_size(const char *path);
/* A field of /proc/self/status, such as "VmRSS". */
long process_status(const char *field);

enum peer_kind {
	PEER_PLAIN, /* without Shunt */
	PEER_SHUNT  /* as this process runs */
};

/* A command line for tests/peer, ready for any form of exec. See peer.c for the steps. */
struct peer_command {
	char *argv[64];
	char *envp[256];
	char line[4096]; /* for a shell */
	char words[4096];
};

void peer_command_init(struct peer_command *command, enum peer_kind kind, const char *steps, ...)
	__attribute__((format(printf, 3, 4)));
/* Starts tests/peer with posix_spawn. It inherits what is not close-on-exec. */
pid_t peer_start(enum peer_kind kind, const char *steps, ...) __attribute__((format(printf, 2, 3)));

/* Sets both the soft and the hard value of a resource limit. */
void process_limit(int resource, uint64_t value);
/* Skips the case unless this process may become any user. */
void process_require_root(void);
void process_drop_capabilities(void);
/* An ordinary user to change to. */
#define NOBODY 65534

#include "transport/rdma/hosts/stores.h"

#include "harness/harness.h"

bool stores_include(const struct stores *stores, uintptr_t line)
{
	for (size_t i = 0; i < stores->count; i++)
		if (stores->lines[i] == line)
			return true;
	return false;
}

#ifndef __x86_64__

void stores_record(struct stores *stores, void (*function)(int), int argument)
{
	(void)stores;
	(void)function;
	(void)argument;
	case_skip("single steps are written for x86-64, as the lab is");
}

#else

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/compiler.h"

#define PAGE ((uintptr_t)4096)
#define LINE ((uintptr_t)64)
#define TRAP_FLAG 0x100
/* libc's own, for changes of credentials. No thread can block it. */
#define UNBLOCKABLE_SIGNAL 33

struct kernel_action {
	void (*handler)(int, siginfo_t *, void *);
	unsigned long flags, restorer, mask;
};

/* On the stack, which stays writable. */
struct trace {
	struct stores *stores;
	/* Opened for the instruction that is being stepped. */
	uintptr_t pages[4];
	size_t page_count;
	struct {
		uintptr_t start, end;
	} mappings[512];
	size_t mapping_count;
	int gate[2];
	_Atomic bool worker_is_held;
};

static struct trace *trace;

/* Behind the wrappers, which would put a handler off until the call is over. */
static struct kernel_action replace_handler(int number, void (*handler)(int, siginfo_t *, void *))
{
	const struct sigaction model = { .sa_sigaction = handler,
					 .sa_flags = SA_SIGINFO | SA_RESTART };
	struct kernel_action action, old;

	MUST(sigaction(SIGUSR2, &model, NULL));
	KERNEL_CALL(SYS_rt_sigaction, SIGUSR2, NULL, &action, sizeof(action.mask));
	action.handler = handler;
	CHECK_EQ(KERNEL_CALL(SYS_rt_sigaction, number, &action, &old, sizeof(action.mask)), 0);
	return old;
}

static void restore_handler(int number, const struct kernel_action *old)
{
	KERNEL_CALL(SYS_rt_sigaction, number, old, NULL, sizeof(old->mask));
}

static void protect(uintptr_t start, uintptr_t end, int protection)
{
	KERNEL_CALL(SYS_mprotect, start, end - start, protection);
}

static void on_store(int number, siginfo_t *info, void *context)
{
	const uintptr_t address = (uintptr_t)info->si_addr, page = address & -PAGE;
	const bool is_thread_local = (uintptr_t)pthread_self() - address < PAGE;
	struct stores *stores = trace->stores;

	(void)number;
	if (stores->count == ARRAY_SIZE(stores->lines) ||
	    trace->page_count == ARRAY_SIZE(trace->pages))
		KERNEL_CALL(SYS_exit_group, EXIT_FAILURE);
	if (!is_thread_local && !stores_include(stores, address & -LINE)) {
		stores->writers[stores->count] =
			(uintptr_t)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
		stores->lines[stores->count++] = address & -LINE;
	}
	trace->pages[trace->page_count++] = page;
	protect(page, page + PAGE, PROT_READ | PROT_WRITE);
	((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
}

static void on_step(int number, siginfo_t *info, void *context)
{
	(void)number;
	(void)info;
	while (trace->page_count) {
		const uintptr_t page = trace->pages[--trace->page_count];

		protect(page, page + PAGE, PROT_READ);
	}
	((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
}

/* Only out of its sleep, where it has no lock. */
static void on_hold(int number, siginfo_t *info, void *context)
{
	char byte;

	(void)number;
	(void)info;
	if (((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] != -EINTR || !trace ||
	    trace->worker_is_held)
		return;
	trace->worker_is_held = true;
	KERNEL_CALL(SYS_read, trace->gate[0], &byte, 1);
	trace->worker_is_held = false;
}

static bool is_worker(pid_t task)
{
	char path[64], name[32] = "";
	FILE *file;

	snprintf(path, sizeof(path), "/proc/self/task/%d/comm", task);
	file = fopen(path, "re");
	CHECK(file && fgets(name, sizeof(name), file));
	fclose(file);
	return !strcmp(name, "shunt-rdma\n");
}

/* shunt-descriptor thread runs only when that thread asks it to. */
static void hold_worker(void)
{
	DIR *folder = opendir("/proc/self/task");
	pid_t worker = 0;

	CHECK(folder);
	while (!worker || !is_worker(worker)) {
		const struct dirent *entry = readdir(folder);

		CHECK(entry);
		worker = (pid_t)strtol(entry->d_name, NULL, 10);
	}
	closedir(folder);
	replace_handler(UNBLOCKABLE_SIGNAL, on_hold);
	while (!trace->worker_is_held) {
		MUST(tgkill(getpid(), worker, UNBLOCKABLE_SIGNAL));
		usleep(10000);
	}
	AWAIT(task_is_asleep(worker));
}

static void find_writable_mappings(void)
{
	FILE *file = fopen("/proc/self/maps", "re");
	char line[512], *rest;

	CHECK(file);
	while (fgets(line, sizeof(line), file)) {
		CHECK(trace->mapping_count < ARRAY_SIZE(trace->mappings));
		trace->mappings[trace->mapping_count].start = strtoul(line, &rest, 16);
		trace->mappings[trace->mapping_count].end = strtoul(rest + 1, &rest, 16);
		trace->mapping_count += !strncmp(rest, " rw-", 4) && !strstr(rest, "[stack]");
	}
	fclose(file);
}

/* But for libc's record of the thread, which the kernel writes to at any time. */
static void protect_all(int protection)
{
	const uintptr_t own = (uintptr_t)pthread_self() & -PAGE, own_end = own + 2 * PAGE;

	for (size_t i = 0; i < trace->mapping_count; i++) {
		const uintptr_t start = trace->mappings[i].start, end = trace->mappings[i].end;

		if (start < own)
			protect(start, min_u64(end, own), protection);
		if (end > own_end)
			protect(max_u64(start, own_end), end, protection);
	}
}

void stores_record(struct stores *stores, void (*function)(int), int argument)
{
	struct trace current = { .stores = stores };
	const struct kernel_action old_store = replace_handler(SIGSEGV, on_store);
	const struct kernel_action old_step = replace_handler(SIGTRAP, on_step);

	stores->count = 0;
	trace = &current;
	MUST(pipe(current.gate));
	hold_worker();
	find_writable_mappings();
	protect_all(PROT_READ);
	function(argument);
	protect_all(PROT_READ | PROT_WRITE);
	restore_handler(SIGSEGV, &old_store);
	restore_handler(SIGTRAP, &old_step);
	close(current.gate[1]);
	AWAIT(!current.worker_is_held);
	close(current.gate[0]);
	trace = NULL;
}

#endif

#include "targets.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "../cli.h"
#include "../proc.h"
#include "tracee.h"

/* A process that does not run Shunt may yet start a program that does, most likely at first. */
#define EAGER_LOOKS 10
#define LATER_LOOK_GAP 25

struct target {
	int pid;
	uint64_t first_look;
	bool is_wanted;
	struct tracee tracee;
	uint64_t untold_calls;
	bool has_warned, is_blind;
};

static int compare_pids(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

static struct target *find(struct target *items, size_t count, int pid)
{
	return count ? bsearch(&pid, items, count, sizeof(*items), compare_pids) : NULL;
}

static struct message explain(int pid, int error)
{
	struct message text = { 0 };

	if (error == -ESRCH)
		message_add(&text, "there is no process %d", pid);
	else if (error == -ENODATA)
		message_add(&text, "process %d does not run Shunt, so tcpdump sees its traffic",
			    pid);
	else if (error == -EPROTO)
		message_add(&text,
			    "process %d runs another version of Shunt; use that version's command",
			    pid);
	else if (error == -EACCES)
		message_add(&text,
			    "a capture of process %d needs the right to trace it; try as root",
			    pid);
	else if (error == -EPERM)
		message_add(&text, "cannot enter the network namespace of process %d; try as root",
			    pid);
	else if (error == -EBUSY)
		message_add(&text, "process %d is being captured already", pid);
	else
		message_add(&text, "cannot capture process %d: %s", pid, strerror(-error));
	return text;
}

static bool is_ours(const struct targets *targets, const struct capture_switch *copy)
{
	return copy->request.id == targets->listeners->request.id;
}

static int invite(const struct targets *targets, const struct target *target,
		  const struct capture_switch *copy, struct capture_request *request)
{
	if (copy->is_live && !is_ours(targets, copy) &&
	    listeners_exist(target->pid, copy->request.id))
		return -EBUSY;
	return listeners_invite(targets->listeners, target->pid, request);
}

/* From its state on, as in "S 1234". Empty if there is no such process. */
static const char *read_status(char value[ATTRIBUTE_SIZE], int pid)
{
	const char *name_end = strrchr(attribute_read(value, "/proc/%d/stat", pid), ')');

	return name_end && strlen(name_end) > strlen(") S ") ? name_end + strlen(") ") : "";
}

static int parent_of(int pid)
{
	char value[ATTRIBUTE_SIZE];
	const char *status = read_status(value, pid);

	return *status ? (int)strtol(status + 1, NULL, 10) : 0;
}

static bool is_alive(int pid)
{
	char value[ATTRIBUTE_SIZE];

	return !strchr("ZX", *read_status(value, pid));
}

static void let_go(struct target *target, struct converter *converter)
{
	if (target->untold_calls)
		convert_warn(converter,
			     "process %d: missed %" PRIu64
			     " calls, for which it could not make a buffer",
			     target->pid, target->untold_calls);
	target->untold_calls = 0;
	tracee_close(&target->tracee);
}

/* `converter` is NULL the first time, when there is nothing to let go of. */
static void list_processes(struct targets *targets, struct converter *converter)
{
	struct listing listing = listing_read("/proc");
	struct target *items = NULL;
	size_t count = 0;

	for (size_t i = 0; i < listing.count; i++) {
		const int pid = (int)strtol(listing.entries[i]->d_name, NULL, 10);
		struct target *known = find(targets->items, targets->count, pid);

		if (pid <= 0 || pid == getpid())
			continue;
		if (known) {
			*APPEND(items, count) = *known;
			known->tracee.fd = -1;
			known->untold_calls = 0;
		} else {
			const int parent = converter && !targets->takes_all ? parent_of(pid) : 0;
			const struct target *elder = find(items, count, parent);
			bool is_wanted;

			elder = elder ? elder : find(targets->items, targets->count, parent);
			is_wanted = targets->takes_all || (elder && elder->is_wanted);
			*APPEND(items, count) =
				(struct target){ .pid = pid,
						 .first_look = converter ? targets->looks : 0,
						 .is_wanted = is_wanted,
						 .tracee.fd = -1 };
		}
	}
	for (size_t i = 0; i < targets->count; i++)
		let_go(&targets->items[i], converter);
	listing_free(&listing);
	free(targets->items);
	targets->items = items;
	targets->count = count;
}

void targets_choose(struct targets *targets, const int *pids, size_t count)
{
	bool has_failed = false;

	targets->takes_all = !count;
	list_processes(targets, NULL);
	for (size_t i = 0; i < count; i++) {
		struct target *target = find(targets->items, targets->count, pids[i]);
		struct capture_request request;
		struct capture_switch copy;
		int error;

		if (target && target->is_wanted)
			continue;
		error = target ? tracee_open(&target->tracee, pids[i]) : -ESRCH;
		if (!error)
			error = tracee_read(&target->tracee, &copy)
					? invite(targets, target, &copy, &request)
					: -ESRCH;
		if (error)
			cli_warn("%s", explain(pids[i], error).text);
		else
			target->is_wanted = true;
		has_failed |= error != 0;
	}
	if (has_failed)
		cli_exit(EXIT_PROBLEM);
}

static bool has_sockets(int pid)
{
	struct descriptors descriptors;
	bool has;

	descriptors_read(&descriptors, pid);
	has = descriptors.memfd_count;
	descriptors_free(&descriptors);
	return has;
}

/* With no process named, one that may not be traced is none of the capture's. */
static void report(const struct targets *targets, struct target *target,
		   struct converter *converter, int error)
{
	if (!target->is_wanted || target->has_warned || error == -ENODATA || error == -ESRCH ||
	    (error == -EACCES && (targets->takes_all || !proc_has_library(target->pid))))
		return;
	/* One that is still loading the library shows no data of it yet. */
	if (error == -EPROTO && targets->looks && targets->looks == target->first_look)
		return;
	convert_warn(converter, "%s", explain(target->pid, error).text);
	target->has_warned = true;
}

static int switch_on(const struct targets *targets, struct target *target,
		     const struct capture_switch *copy, struct converter *converter)
{
	const bool is_late = targets->looks && (!targets->takes_all || is_ours(targets, copy));
	struct capture_request request;
	const int error = invite(targets, target, copy, &request);

	if (error)
		return error;
	if (!tracee_switch_on(&target->tracee, &request))
		return -ESRCH;
	if (is_late && !target->has_warned && has_sockets(target->pid)) {
		convert_warn(converter,
			     "process %d: missed its start, since it has another environment or "
			     "namespace than its parent",
			     target->pid);
		target->has_warned = true;
	}
	return 0;
}

/* Returns whether it is being captured. */
static bool look_at(const struct targets *targets, struct target *target,
		    struct converter *converter)
{
	const uint64_t age = targets->looks - target->first_look;
	const bool may_be_heir = target->is_wanted || target->first_look;
	struct capture_switch copy;
	int error = -ENODATA;

	if (target->tracee.fd >= 0 && tracee_read(&target->tracee, &copy)) {
		error = 0;
	} else if (target->tracee.fd >= 0 ||
		   (may_be_heir && (age < EAGER_LOOKS || !(age % LATER_LOOK_GAP)))) {
		if (target->tracee.fd >= 0)
			target->first_look = targets->looks;
		let_go(target, converter);
		error = tracee_open(&target->tracee, target->pid);
		if (!error && !tracee_read(&target->tracee, &copy))
			error = -ESRCH;
	}
	target->is_wanted |= !error && is_ours(targets, &copy);
	if (!error && !target->is_wanted)
		error = -ENODATA;
	if (!error && !(is_ours(targets, &copy) && copy.is_live))
		error = switch_on(targets, target, &copy, converter);
	else if (!error)
		target->untold_calls = copy.untold_calls;
	if (error) {
		report(targets, target, converter, error);
		let_go(target, converter);
		return false;
	}
	if (copy.blind_reason[0] && !target->is_blind)
		convert_warn(converter, "process %d: calls may go unseen (%.*s)", target->pid,
			     (int)sizeof(copy.blind_reason), copy.blind_reason);
	target->is_blind = copy.blind_reason[0];
	return true;
}

void targets_look(struct targets *targets, struct converter *converter)
{
	if (targets->looks)
		list_processes(targets, converter);
	targets->captured = 0;
	for (struct target *target = targets->items; target < targets->items + targets->count;
	     target++) {
		const bool is_captured = look_at(targets, target, converter);

		targets->captured += is_captured;
		/* It may yet start a program that runs Shunt. */
		if (!targets->takes_all && target->is_wanted &&
		    (is_captured || is_alive(target->pid)))
			targets->last_living_look = targets->looks;
	}
	targets->looks++;
}

/* One look can miss a child that its parent makes just before it ends. */
bool targets_have_ended(const struct targets *targets)
{
	return !targets->takes_all && targets->looks - targets->last_living_look > 2;
}

void targets_finish(struct targets *targets, struct converter *converter)
{
	for (size_t i = 0; i < targets->count; i++)
		let_go(&targets->items[i], converter);
	free(targets->items);
}

#include "process/spawn_actions.h"

#include "base/sys.h"

/* glibc's struct __spawn_action, which has only gained further kinds since version 2.2. */
struct action {
	enum {
		ACTION_CLOSE,
		ACTION_DUP2,
		ACTION_OPEN
	} kind;
	alignas(void *) int fd;
	int to;
	uint64_t rest[2];
};

static const struct action *list_of(const posix_spawn_file_actions_t *actions, size_t *count)
{
	*count = actions ? (size_t)actions->__used : 0;
	return actions ? (const void *)actions->__actions : NULL;
}

bool spawn_actions_copy(const posix_spawn_file_actions_t *actions, int fd)
{
	size_t count;
	const struct action *list = list_of(actions, &count);

	for (size_t i = 0; i < count; i++)
		if (list[i].kind == ACTION_DUP2 && list[i].fd == fd)
			return true;
	return false;
}

static bool is_target(const struct action *list, size_t count, int fd)
{
	for (size_t i = 0; i < count; i++)
		if ((list[i].kind == ACTION_DUP2 && list[i].to == fd) ||
		    (list[i].kind == ACTION_OPEN && list[i].fd == fd))
			return true;
	return false;
}

int spawn_actions_extend(posix_spawn_file_actions_t *result, struct scratch *memory,
			 const posix_spawn_file_actions_t *actions, const struct spawn_swap *swaps,
			 size_t count)
{
	size_t old_count, used = 0;
	const struct action *old = list_of(actions, &old_count);
	struct action *list = scratch_take(memory, (old_count + 2 * count) * sizeof(*list));

	if (!list)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		list[used++] = (struct action){ ACTION_DUP2, .fd = swaps[i].by, .to = swaps[i].fd };
	for (size_t i = 0; i < old_count; i++)
		list[used++] = old[i];
	/* A copy is never close-on-exec. */
	for (size_t i = 0; i < count; i++)
		if (sys_fcntl(swaps[i].fd, F_GETFD, 0) & FD_CLOEXEC &&
		    !is_target(old, old_count, swaps[i].fd))
			list[used++] = (struct action){ ACTION_CLOSE, .fd = swaps[i].fd };
	*result = (posix_spawn_file_actions_t){ .__allocated = (int)used,
						.__used = (int)used,
						.__actions = (void *)list };
	return 0;
}

#include "transport/rdma/device/pinned.h"

#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/fd_thread.h"
#include "base/lines.h"
#include "base/sys.h"

/* The inode of the first user namespace, in which alone the capability counts. */
#define INITIAL_USER_NAMESPACE UINT64_C(0xeffffffd)

static bool is_exempt(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };
	uint64_t namespace;

	if (sys_call(SYS_capget, &header, sets) || !(sets->effective & 1U << CAP_IPC_LOCK))
		return false;
	namespace = sys_inode(AT_FDCWD, "/proc/self/ns/user");
	return !namespace || namespace == INITIAL_USER_NAMESPACE;
}

size_t pinned_limit(void)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

	sys_call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit);
	return limit.rlim_cur == RLIM_INFINITY || is_exempt() ? SIZE_MAX : limit.rlim_cur;
}

static void note_line(const char *line, void *pinned)
{
	if (!strncmp(line, "VmPin:", 6))
		*(size_t *)pinned = strtoul(line + 6, NULL, 10) * 1024;
}

static void read_pinned(void *pinned)
{
	lines_visit("/proc/thread-self/status", note_line, pinned);
}

size_t pinned_room(void)
{
	const size_t limit = pinned_limit();
	/* Without /proc, only a failure shows that the limit is reached. */
	size_t pinned = limit / 2;

	if (limit == SIZE_MAX)
		return limit;
	fd_thread_run(read_pinned, &pinned);
	return limit - min_size(limit, pinned);
}

/* The limits and locks that a program puts on its resources. */
#include "wrap.h"

#include <sys/resource.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "base/thread.h"
#include "process/process.h"
#include "raw.h"
#include "ring/memory.h"

/*
 * Shunt lifts the descriptor limit for a moment to place a descriptor above it. No other thread may
 * see that, or set a limit that would then be undone.
 */
long limit_call(long number, int resource, long a, long b, long c, long d)
{
	const bool excludes_shunt = resource == RLIMIT_NOFILE && !thread_is_inside();
	long result;

	if (excludes_shunt) {
		thread_enter();
		lock_take(&ownfd_lock);
	}
	result = sys_call6(number, a, b, c, d, 0, 0);
	if (excludes_shunt) {
		ownfd_review_limit();
		lock_drop(&ownfd_lock);
		thread_leave();
	}
	return with_errno(result);
}

/* A sanitizer's runtime reads limits before code that it has instrumented can run. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

/* The system call that libc makes for all of these. */
static int exchange_limit(pid_t pid, int resource, const struct rlimit *wanted, struct rlimit *old)
{
	return (int)limit_call(SYS_prlimit64, resource, pid, resource, (long)wanted, (long)old);
}

EXPORT int prlimit(pid_t pid, enum __rlimit_resource resource, const struct rlimit *wanted,
		   struct rlimit *old)
{
	return exchange_limit(pid, (int)resource, wanted, old);
}
ALSO_KNOWN_AS(prlimit, prlimit64);

EXPORT int getrlimit(__rlimit_resource_t resource, struct rlimit *limit)
{
	return exchange_limit(0, (int)resource, NULL, limit);
}
ALSO_KNOWN_AS(getrlimit, getrlimit64);

EXPORT int setrlimit(__rlimit_resource_t resource, const struct rlimit *limit)
{
	return exchange_limit(0, (int)resource, limit, NULL);
}
ALSO_KNOWN_AS(setrlimit, setrlimit64);

EXPORT int mlockall(int flags)
{
	process_start();
	return (int)with_errno(memory_lock_all(flags));
}

#endif

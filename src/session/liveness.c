#include "session/liveness.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "session/handshake.h"

/*
 * Only this much of the mutex lies in the shared page, at its end. The rest holds addresses, and
 * lies in a private page.
 */
#define SHARED_PART alignof(pthread_mutex_t)

_Static_assert(offsetof(pthread_mutex_t, __data.__lock) == 0, "the futex comes first");

static const _Atomic uint32_t never_marked;
/* A forked child finds this closed, and makes a word of its own. */
static int memory_fd = -1;
static pthread_mutex_t *mutex;

static size_t page_size(void)
{
	return (size_t)getpagesize();
}

static int set_up(uint8_t *pages)
{
	pthread_mutexattr_t attributes;
	struct rlimit limit = { 0 };
	int error;

	/* Growing the file would raise SIGXFSZ. */
	if (!sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit) && page_size() > limit.rlim_cur)
		return -EFBIG;
	error = (int)sys_call(SYS_ftruncate, memory_fd, page_size());
	if (!error)
		error = sys_remap(pages, page_size(), memory_fd);
	if (error)
		return error;
	mutex = (pthread_mutex_t *)(void *)(pages + page_size() - SHARED_PART);
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	/* libc refuses this one where the kernel keeps no robust lists. */
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	/* Peers must not be able to write to it. The seal is in Linux from 5.1 on. */
	if (pthread_mutex_init(mutex, &attributes) ||
	    sys_fcntl(memory_fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE))
		return -EOPNOTSUPP;
	return 0;
}

static int create(void)
{
	uint8_t *pages = sys_map(2 * page_size(), -1);
	int error;

	if (!pages)
		return -ENOMEM;
	error = ownfd_open(&memory_fd, sys_call(SYS_memfd_create, "shunt-liveness",
						MFD_CLOEXEC | MFD_ALLOW_SEALING));
	if (!error)
		error = set_up(pages);
	if (error) {
		ownfd_close(&memory_fd);
		sys_unmap(pages, 2 * page_size());
	}
	return error;
}

int liveness_hold(void)
{
	const int error = memory_fd < 0 ? create() : 0;

	if (error)
		return error;
	if (pthread_mutex_trylock(mutex) == EOWNERDEAD)
		pthread_mutex_consistent(mutex);
	return memory_fd;
}

void liveness_take_over(void)
{
	if (memory_fd >= 0 && liveness_is_lost((const _Atomic uint32_t *)(void *)mutex))
		liveness_hold();
}

const _Atomic uint32_t *liveness_map(int fd)
{
	uint8_t *page;

	if (fd < 0)
		return &never_marked;
	page = is_safe_memory(fd, page_size(), false) ? sys_map_to_read(page_size(), fd) : NULL;
	return page ? (void *)(page + page_size() - SHARED_PART) : NULL;
}

void liveness_unmap(const _Atomic uint32_t *word)
{
	if (word && word != &never_marked)
		sys_unmap((uint8_t *)word + SHARED_PART - page_size(), page_size());
}

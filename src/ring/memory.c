#include "ring/memory.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/lines.h"
#include "base/sys.h"
#include "ring/placement.h"
#include "ring/resident.h"

#define LIMIT_SHARE 64
#define PAGES_PER_LOOK 256

static _Atomic size_t mapped_size;

/* The kernel aligns shared memory by itself only where it gives it huge pages unasked. */
static void *map_aligned(size_t size, int fd)
{
	const size_t page = (size_t)getpagesize(), length = (size + page - 1) / page * page;
	const int flags = MAP_SHARED | MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS : 0);
	const int saved_errno = errno;
	char *room = sys_map(length + SMALLEST_HUGE_PAGE, -1);
	const size_t gap = -(uintptr_t)room % SMALLEST_HUGE_PAGE;

	if (!room)
		return NULL;
	if (mmap(room + gap, length, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED) {
		sys_unmap(room, length + SMALLEST_HUGE_PAGE);
		errno = saved_errno;
		return NULL;
	}
	if (gap)
		sys_unmap(room, gap);
	sys_unmap(room + gap + length, SMALLEST_HUGE_PAGE - gap);
	return room + gap;
}

void *memory_map(size_t size, int fd)
{
	void *memory;

	if (wants_huge_pages(size))
		memory = map_aligned(size, fd);
	else
		memory = fd < 0 ? sys_map_shared(size) : sys_map(size, fd);
	mapped_size += memory ? size : 0;
	return memory;
}

void *memory_map_to_read(size_t size, int fd)
{
	void *memory = sys_map_to_read(size, fd);

	mapped_size += memory ? size : 0;
	return memory;
}

void *memory_map_again(void *memory, size_t size)
{
	void *again = sys_map_again(memory, size);

	mapped_size += again ? size : 0;
	return again;
}

void memory_unmap(void *memory, size_t size)
{
	resident_forget(memory, size);
	sys_unmap(memory, size);
	mapped_size -= size;
}

size_t memory_allowance(void)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

	sys_call(SYS_prlimit64, 0, RLIMIT_AS, NULL, &limit);
	return limit.rlim_cur / LIMIT_SHARE - min_size(limit.rlim_cur / LIMIT_SHARE, mapped_size);
}

static struct iovec whole_pages(void *data, size_t size)
{
	const size_t page = (size_t)getpagesize(), lead = min_size(-(uintptr_t)data % page, size);

	return (struct iovec){ (char *)data + lead, (size - lead) / page * page };
}

static bool stays_resident(void)
{
	return config.memory.prefault || config.memory.huge_pages;
}

bool memory_has_surplus(void *data, size_t size)
{
	const size_t page = (size_t)getpagesize(), kept = min_size(size, RESIDENT_SIZE);
	const struct iovec rest = whole_pages((char *)data + kept, size - kept);

	if (stays_resident() || resident_covers(data))
		return false;
	for (size_t done = 0; done < rest.iov_len; done += PAGES_PER_LOOK * page) {
		uint8_t pages[PAGES_PER_LOOK] = { 0 };

		if (sys_call(SYS_mincore, (char *)rest.iov_base + done,
			     min_size(rest.iov_len - done, PAGES_PER_LOOK * page), pages))
			break;
		if (memchr(pages, 1, sizeof(pages)))
			return true;
	}
	return false;
}

bool memory_discard(void *data, size_t size)
{
	const struct iovec pages = whole_pages(data, size);
	long error = sys_call(SYS_madvise, pages.iov_base, pages.iov_len, MADV_REMOVE);

	/* The kernel refuses locked pages. */
	if (error == -EINVAL && !sys_call(SYS_munlock, pages.iov_base, pages.iov_len))
		error = sys_call(SYS_madvise, pages.iov_base, pages.iov_len, MADV_REMOVE);
	return !error;
}

static void lock_mapping(const char *line, void *context)
{
	char *rest;
	const uintptr_t start = strtoul(line, &rest, 16), end = strtoul(rest + 1, NULL, 16);

	*(bool *)context = true;
	sys_call(strstr(line, " /memfd:shunt-link ") ? SYS_munlock : SYS_mlock, start, end - start);
}

/* MCL_CURRENT would fill every ring. So the kernel only marks the mappings, and the rest follows.
 */
int memory_lock_all(int flags)
{
	const bool fills_here = mapped_size && !stays_resident() &&
				(flags & (MCL_CURRENT | MCL_ONFAULT)) == MCL_CURRENT;
	bool has_listed = false;
	int error;

	if (flags & MCL_FUTURE && !stays_resident())
		sys_maps_unlocked = true;
	error = (int)sys_call(SYS_mlockall, fills_here ? flags | MCL_ONFAULT : flags);
	if (error || !fills_here)
		return error;
	if (flags & MCL_FUTURE)
		sys_call(SYS_mlockall, MCL_FUTURE);
	lines_visit("/proc/self/maps", lock_mapping, &has_listed);
	return has_listed ? 0 : (int)sys_call(SYS_mlockall, flags);
}

#include "ring/memory.h"

#include <errno.h>
#include <unistd.h>

#include "base/sys.h"
#include "ring/placement.h"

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
	if (wants_huge_pages(size))
		return map_aligned(size, fd);
	return fd < 0 ? sys_map_shared(size) : sys_map(size, fd);
}

#include "base/sys.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/clock.h"

_Atomic bool sys_has_lacked_memory, sys_maps_unlocked;

long sys_call_filtered(long number, const long arguments[SECCOMP_ARGUMENTS])
{
	if (!seccomp_is_harmless(number, arguments))
		return -EPERM;
	return sys_call6(number, arguments[0], arguments[1], arguments[2], arguments[3],
			 arguments[4], arguments[5]);
}

uint64_t sys_inode(int fd, const char *path)
{
	struct stat status = { 0 };

	sys_call(SYS_newfstatat, fd, path, &status, AT_EMPTY_PATH);
	return status.st_ino;
}

int sys_reset_at_close(int fd)
{
	const struct linger reset = { .l_onoff = 1 };

	return sys_setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
}

bool sys_has_fin(int fd, bool half_closed)
{
	uint8_t state = TCP_ESTABLISHED;

	sys_getsockopt(fd, IPPROTO_TCP, TCP_INFO, &state, sizeof(state));
	if (state == TCP_CLOSE)
		return half_closed;
	return state == TCP_CLOSE_WAIT || state == TCP_LAST_ACK || state == TCP_CLOSING;
}

int sys_poll_now(struct pollfd *fds, size_t count)
{
	struct timespec zero = { 0 };

#ifdef SYS_poll
	if (!sys_may_call(SYS_ppoll))
		return (int)sys_call(SYS_poll, fds, count, 0);
#endif
	return (int)sys_call(SYS_ppoll, fds, count, &zero, NULL, SYS_SIGSET_SIZE);
}

uint32_t sys_poll_one(int fd, uint32_t events)
{
	struct pollfd entry = { .fd = fd, .events = (short)events };
	int result;

	do
		result = sys_poll_now(&entry, 1);
	while (result == -EINTR);
	return result < 0 ? events & (POLLIN | POLLOUT) : (uint16_t)entry.revents;
}

static void *mapped(void *memory, int saved_errno)
{
	errno = saved_errno;
	if (memory != MAP_FAILED)
		return memory;
	sys_has_lacked_memory = true;
	return NULL;
}

/* ThreadSanitizer did not see the descriptor made, and would take it for the number's last one. */
static void *map_unseen_file(void *address, size_t size, int protection, int flags, int fd)
{
#ifdef __SANITIZE_THREAD__
	void AnnotateIgnoreReadsBegin(const char *file, int line);
	void AnnotateIgnoreReadsEnd(const char *file, int line);

	AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
#endif
	address = mmap(address, size, protection, flags, fd, 0);
#ifdef __SANITIZE_THREAD__
	AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
#endif
	return address;
}

/* The kernel does not fill what cannot be touched. */
static void *map_unlocked(size_t size, int protection, int flags, int fd)
{
	void *memory = map_unseen_file(NULL, size, PROT_NONE, flags, fd);

	if (memory == MAP_FAILED)
		return memory;
	sys_call(SYS_munlock, memory, size);
	if (!sys_call(SYS_mprotect, memory, size, protection))
		return memory;
	sys_unmap(memory, size);
	return MAP_FAILED;
}

/* Through libc, so that sanitizers see the mapping. */
static void *map_as(void *address, size_t size, int protection, int flags, int fd)
{
	const int saved_errno = errno;

	if (fd < 0)
		flags |= MAP_ANONYMOUS | MAP_NORESERVE;
	if (seccomp_copies &&
	    !seccomp_is_harmless(SYS_mmap, (const long[]){ (long)address, (long)size, protection,
							   flags, fd, 0 }))
		return NULL;
	if (sys_maps_unlocked && !address && !seccomp_copies)
		return mapped(map_unlocked(size, protection, flags, fd), saved_errno);
	return mapped(map_unseen_file(address, size, protection, flags, fd), saved_errno);
}

static void *map(void *address, size_t size, int flags, int fd)
{
	return map_as(address, size, PROT_READ | PROT_WRITE, flags, fd);
}

void *sys_map_to_read(size_t size, int fd)
{
	return map_as(NULL, size, PROT_READ, MAP_SHARED, fd);
}

void *sys_map(size_t size, int fd)
{
	return map(NULL, size, fd < 0 ? MAP_PRIVATE : MAP_SHARED, fd);
}

void *sys_map_shared(size_t size)
{
	return map(NULL, size, MAP_SHARED, -1);
}

void *sys_map_again(void *memory, size_t size)
{
	const int saved_errno = errno;

	if (!sys_may_call(SYS_mremap))
		return NULL;
	return mapped(mremap(memory, 0, size, MREMAP_MAYMOVE), saved_errno);
}

int sys_map_onto(void *memory, size_t size, void *to, bool too)
{
	const int saved_errno = errno;

	if (!sys_may_call(SYS_mremap))
		return -EPERM;
	return mapped(mremap(memory, too ? 0 : size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to),
		      saved_errno)
		       ? 0
		       : -ENOMEM;
}

int sys_remap(void *memory, size_t size, int fd)
{
	return map(memory, size, MAP_FIXED | (fd < 0 ? MAP_PRIVATE : MAP_SHARED), fd) ? 0 : -ENOMEM;
}

void sys_unmap(void *memory, size_t size)
{
	if (sys_may_call(SYS_munmap))
		munmap(memory, size);
}

static int make_memfd(const char *name, size_t size, int seals)
{
	struct rlimit limit = { 0 };
	int fd, error;

	if (!sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit) && size > limit.rlim_cur)
		return -EFBIG;
	fd = (int)sys_call(SYS_memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0)
		return fd;
	error = (int)sys_call(SYS_ftruncate, fd, size);
	if (!error)
		error = sys_fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | seals);
	if (!error)
		return fd;
	sys_close(fd);
	return error;
}

int sys_memfd(const char *name, size_t size)
{
	return make_memfd(name, size, F_SEAL_SEAL);
}

int sys_memfd_unsealed(const char *name, size_t size)
{
	return make_memfd(name, size, 0);
}

int sys_read_text(const char *path, char *text, size_t size)
{
	const int fd = (int)sys_call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
	const int length = fd < 0 ? fd : (int)sys_call(SYS_read, fd, text, size - 1);

	if (fd >= 0)
		sys_close(fd);
	text[length < 0 ? 0 : length] = '\0';
	return length;
}

void sys_sleep(uint64_t duration)
{
	struct timespec time = clock_to_timespec(duration);

	sys_call(SYS_ppoll, NULL, 0, &time, NULL, SYS_SIGSET_SIZE);
}

static int fill_randomly(void *buffer, size_t size, unsigned int flags)
{
	const long filled = sys_call(SYS_getrandom, buffer, size, flags);

	if (filled < 0)
		return filled == -EAGAIN ? -ENODATA : (int)filled;
	return (size_t)filled == size ? 0 : -EIO;
}

int sys_random(void *buffer, size_t size)
{
	return fill_randomly(buffer, size, GRND_NONBLOCK);
}

int sys_unique(void *buffer, size_t size)
{
	const int error = sys_random(buffer, size);

	/* Kernels before 5.6 refuse the flag. */
	return error == -ENODATA && !fill_randomly(buffer, size, GRND_INSECURE) ? 0 : error;
}

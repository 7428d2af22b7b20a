/*
 * Shunt's own system calls. They bypass the wrappers, leave errno alone, are no cancellation
 * points and work before libc is ready. Each returns a negative errno on failure, and -EPERM
 * without trying if the application's seccomp filter would punish it.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>

#include "base/seccomp.h"

/* The size of a signal mask as the kernel counts it. */
#define SYS_SIGSET_SIZE 8

/* For calls made in the application's name, which its filter is meant to judge. */
static inline long sys_call6(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
	register long r10 __asm__("r10") = d;
	register long r8 __asm__("r8") = e;
	register long r9 __asm__("r9") = f;
	long result;

	__asm__ volatile("syscall"
			 : "=a"(result)
			 : "a"(number), "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return result;
#elif defined(__aarch64__)
	register long x8 __asm__("x8") = number;
	register long x0 __asm__("x0") = a;
	register long x1 __asm__("x1") = b;
	register long x2 __asm__("x2") = c;
	register long x3 __asm__("x3") = d;
	register long x4 __asm__("x4") = e;
	register long x5 __asm__("x5") = f;

	__asm__ volatile("svc 0"
			 : "+r"(x0)
			 : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
			 : "memory");
	return x0;
#else
#error "Shunt supports x86-64 and AArch64"
#endif
}

long sys_call_filtered(long number, const long arguments[SECCOMP_ARGUMENTS]);

static inline long sys_call_own(long number, long a, long b, long c, long d, long e, long f)
{
	if (unlikely(load_relaxed(&seccomp_copies)))
		return sys_call_filtered(number, (const long[]){ a, b, c, d, e, f });
	return sys_call6(number, a, b, c, d, e, f);
}

/* Whether a call may be made through libc, going by its number alone. */
static inline bool sys_may_call(long number)
{
	return likely(!load_relaxed(&seccomp_copies)) ||
	       seccomp_is_allowed(number, (const long[SECCOMP_ARGUMENTS]){ 0 });
}

#define SYS_PAD(number, a, b, c, d, e, f, ...) \
	sys_call_own(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
/* sys_call(SYS_name, arguments...) */
#ifndef __clang_analyzer__
#define sys_call(...) SYS_PAD(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#else
/* The analyzer cannot see assembly fill a buffer, but assumes that an unknown function does. */
long sys_call(long number, ...);
#endif

static inline int sys_close(int fd)
{
	return (int)sys_call(SYS_close, fd);
}

static inline int sys_getpid(void)
{
	return (int)sys_call(SYS_getpid);
}

static inline int sys_fcntl(int fd, int command, long argument)
{
	return (int)sys_call(SYS_fcntl, fd, command, argument);
}

static inline int sys_getsockopt(int fd, int level, int name, void *value, socklen_t size)
{
	return (int)sys_call(SYS_getsockopt, fd, level, name, value, &size);
}

static inline int sys_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	return (int)sys_call(SYS_setsockopt, fd, level, name, value, size);
}

/* The value of an integer socket option that is never negative. */
static inline int sys_socket_option(int fd, int level, int name)
{
	int value = 0;
	const int error = sys_getsockopt(fd, level, name, &value, sizeof(value));

	return error ? error : value;
}

static inline int sys_set_socket_option(int fd, int level, int name, int value)
{
	return sys_setsockopt(fd, level, name, &value, sizeof(value));
}

/* SO_COOKIE or SO_NETNS_COOKIE, or 0 on failure. */
static inline uint64_t sys_socket_cookie(int fd, int name)
{
	uint64_t cookie = 0;

	sys_getsockopt(fd, SOL_SOCKET, name, &cookie, sizeof(cookie));
	return cookie;
}

/* Of a path within a folder, or of the descriptor itself if that is empty. 0 on failure. */
uint64_t sys_inode(int fd, const char *path);

/* The result of an ioctl that reports a count, such as SIOCINQ. */
static inline int sys_ioctl_count(int fd, unsigned long request)
{
	int count = 0;
	const int error = (int)sys_call(SYS_ioctl, fd, request, &count);

	return error ? error : count;
}

/* Sets a zero linger, with which the last close resets the connection. */
int sys_reset_at_close(int fd);
/*
 * Whether the peer has ended its TCP stream. Unlike POLLRDHUP, this is not true after SHUT_RD, nor
 * after a reset unless this end is `half_closed`.
 */
bool sys_has_fin(int fd, bool half_closed);

int sys_poll_now(struct pollfd *fds, size_t count);

/*
 * Which of the poll events hold for one descriptor now. If a filter forbids asking, it claims
 * readiness, which the caller's next call will put right.
 */
uint32_t sys_poll_one(int fd, uint32_t events);

/* Maps read-write memory: private and zeroed if fd is negative, else shared. NULL on failure. */
void *sys_map(size_t size, int fd);
void *sys_map_to_read(size_t size, int fd);
/* Zeroed memory that forked children share. */
void *sys_map_shared(size_t size);
/* A second mapping of the same shared pages. */
void *sys_map_again(void *memory, size_t size);
/* Moves a mapping onto addresses that are never unmapped meanwhile, or shows it there `too`. */
int sys_map_onto(void *memory, size_t size, void *to, bool too);
/* Replaces a mapping in place, so that its address is never unmapped. */
int sys_remap(void *memory, size_t size, int fd);
void sys_unmap(void *memory, size_t size);
/* Keeps new mappings out of the program's mlockall(), which would fill them. */
extern _Atomic bool sys_maps_unlocked;
/* One of those has failed at some time. */
extern _Atomic bool sys_has_lacked_memory;

/* A close-on-exec memfd whose size is sealed. Respects RLIMIT_FSIZE instead of raising SIGXFSZ. */
int sys_memfd(const char *name, size_t size);
/* The same, to which further seals can be added. */
int sys_memfd_unsealed(const char *name, size_t size);

/* Reads the start of a small file as a string. Returns its length. */
int sys_read_text(const char *path, char *text, size_t size);

/* Sleeps for that many nanoseconds, or until a signal comes. */
void sys_sleep(uint64_t duration);

/* Fills the buffer from the kernel's random source. -ENODATA until that is seeded, after boot. */
int sys_random(void *buffer, size_t size);
/* The same for a name, which must differ from others but may be guessed, and so needs no seed. */
int sys_unique(void *buffer, size_t size);

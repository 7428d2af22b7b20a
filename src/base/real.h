/* The one list of libc functions that Shunt stands in front of, and the way to the real ones. */
#pragma once

#include <aio.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <grp.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/compiler.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier): libc declares it only under _FORTIFY_SOURCE. */
int __vdprintf_chk(int fd, int flag, const char *format, va_list arguments);

/* clang-format off */
#define STREAM_OPENERS(X) X(fopen) X(fopen64) X(tmpfile) X(tmpfile64) X(setmntent)
#define OPENERS(X) \
	X(open) X(open64) X(__open_2) X(__open64_2) X(openat) X(openat64) X(__openat_2) X(__openat64_2) \
	X(creat) X(creat64) X(open_by_handle_at) X(shm_open) X(mq_open) X(memfd_create) \
	X(mkstemp) X(mkstemp64) X(mkostemp) X(mkostemp64) \
	X(mkstemps) X(mkstemps64) X(mkostemps) X(mkostemps64) \
	X(eventfd) X(timerfd_create) X(signalfd) X(inotify_init) X(inotify_init1) X(fanotify_init) \
	X(posix_openpt) X(getpt) X(openpty) X(forkpty) X(login_tty) X(daemon) \
	X(pipe) X(pipe2) X(socketpair) X(opendir) STREAM_OPENERS(X) \
	X(__mq_open_2) X(pidfd_open) X(pidfd_getfd) X(fsopen) X(fsmount) X(fspick) X(open_tree)
#define REAL_FUNCTIONS(X) \
	OPENERS(X) \
	X(socket) X(bind) X(connect) X(listen) X(accept) X(accept4) X(shutdown) X(setsockopt) X(getsockopt) X(sockatmark) \
	X(read) X(readv) X(preadv2) X(recv) X(recvfrom) X(recvmsg) X(recvmmsg) \
	X(write) X(writev) X(pwritev2) X(send) X(sendto) X(sendmsg) X(sendmmsg) \
	X(sendfile) X(splice) \
	X(close) X(closefrom) X(dup) X(dup2) X(dup3) X(fcntl) X(ioctl) \
	X(poll) X(ppoll) X(select) X(pselect) \
	X(epoll_create) X(epoll_create1) X(epoll_ctl) X(epoll_wait) X(epoll_pwait) X(epoll_pwait2) \
	X(fdopen) X(fclose) X(freopen) X(__vdprintf_chk) \
	X(execve) X(execveat) X(fexecve) X(execvpe) X(_Fork) X(clone) X(_exit) \
	X(posix_spawn) X(posix_spawnp) X(pidfd_spawn) X(pidfd_spawnp) \
	X(system) X(popen) X(wordexp) X(vfork) \
	X(getsockname) X(getpeername) X(backtrace_symbols_fd) \
	X(setuid) X(seteuid) X(setreuid) X(setresuid) X(setgid) X(setegid) X(setregid) \
	X(setresgid) X(setgroups) X(initgroups) X(setfsuid) X(setfsgid) X(unshare) X(setns) X(prctl) \
	X(capset) X(chroot) X(sigaction) X(signal) X(sysv_signal) X(sigset) X(sigprocmask) X(pthread_sigmask) \
	X(pthread_setcanceltype) \
	X(dlopen) X(dlmopen) X(dlsym) X(dlvsym) X(dl_iterate_phdr) X(syscall) \
	X(aio_read) X(aio_write) X(lio_listio)
/* clang-format on */

enum real_function {
#define X(name) REAL_##name,
	REAL_FUNCTIONS(X)
#undef X
	REAL_FUNCTION_COUNT
};

typedef void (*any_function)(void);

extern _Atomic(any_function) real_functions[REAL_FUNCTION_COUNT];

/* A function that this libc lacks is replaced by one from substitutes.h. */
__attribute__((cold)) any_function real_find(enum real_function function);
void real_find_all(void);
/* Whether some of them belong to a library between Shunt and libc. */
extern _Atomic bool real_is_interposed;
/* Whether libc is older than 2.34, and so leaves parts of itself to other libraries. */
extern _Atomic bool real_libc_is_split;
/* NULL for a name that is not in the list. */
any_function real_by_name(const char *name);
/* libc's own dl_iterate_phdr(), past any such library. The visits hold the loader's lock. */
int real_for_each_object(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context);
/* These keep such walks away from a fork, since libc leaves that lock as it is in the child. */
void real_prepare_fork(void);
void real_finish_fork(bool in_child);

static inline any_function real_get(enum real_function function)
{
	const any_function found = load_relaxed(&real_functions[function]);

	return likely(found) ? found : real_find(function);
}

/* REAL(read)(fd, buffer, size) */
#define REAL(name) ((__typeof__(&(name)))real_get(REAL_##name))

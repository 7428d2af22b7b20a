/* A library to be loaded in ways that bind its calls straight to libc. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#pragma GCC visibility push(default)
ssize_t plugin_write(int fd, const void *bytes, size_t size);
ssize_t plugin_read(int fd, void *bytes, size_t size);
#pragma GCC visibility pop

ssize_t plugin_write(int fd, const void *bytes, size_t size)
{
	return write(fd, bytes, size);
}

ssize_t plugin_read(int fd, void *bytes, size_t size)
{
	return read(fd, bytes, size);
}

#ifdef LOADS_EARLY
/* The constructors of a program's libraries run before those of a preloaded one. */
__attribute__((constructor)) static void load(void)
{
	if (!dlopen(LOADS_EARLY, RTLD_NOW | RTLD_DEEPBIND))
		abort();
}
#endif

#ifdef HANDLES_FORK
#include <pthread.h>

__attribute__((visibility("default"))) void (*at_fork)(void);

static void handle_fork(void)
{
	at_fork();
}

__attribute__((constructor)) static void register_first(void)
{
	pthread_atfork(handle_fork, handle_fork, NULL);
}
#endif

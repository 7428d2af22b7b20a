/* The setting up of an io_uring, whose requests use sockets where no wrapper sees them. */
#include "wrap.h"

#include <linux/io_uring.h>
#include <string.h>

#include "base/sys.h"
#include "base/user_memory.h"
#include "process/process.h"
#include "rebind.h"

/* liburing makes its system calls inline. All of these take at most five integers or pointers. */
#define SET_UP_FUNCTIONS(X) \
	X(io_uring_setup)   \
	X(io_uring_queue_init) X(io_uring_queue_init_params) X(io_uring_queue_init_mem)

typedef int (*set_up_function)(long, long, long, long, long);

static int note_ring(int result)
{
	if (result >= 0)
		KEEPING_ERRNO(process_yield_to_kernel(BLOCKER_IO_URING));
	return result;
}

#define X(name)                                                        \
	static set_up_function real_##name;                            \
	static int wrap_##name(long a, long b, long c, long d, long e) \
	{                                                              \
		return note_ring(real_##name(a, b, c, d, e));          \
	}
SET_UP_FUNCTIONS(X)
#undef X

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF has addresses as numbers. */

static uintptr_t choose_wrapper(const char *name, uintptr_t address, void *context)
{
	(void)context;
#define X(function)                                         \
	if (!strcmp(name, #function) && !real_##function) { \
		real_##function = (set_up_function)address; \
		return (uintptr_t)wrap_##function;          \
	}
	SET_UP_FUNCTIONS(X)
#undef X
	return address;
}

bool uring_is_wrapped(struct elf_object *library, const char *path, bool may_wrap)
{
	static const Elf64_Dyn *wrapped;

	/* Any other object that has these functions may call them without a look-up. */
	if (may_wrap && elf_name_starts_with(basename(path), "liburing") &&
	    !real_io_uring_queue_init && elf_find(library, "io_uring_queue_init") &&
	    elf_redirect_symbols(library, library, choose_wrapper, NULL) &&
	    rebind_importers(library))
		wrapped = library->dynamic;
	return wrapped && wrapped == library->dynamic;
}

/* The rings with which libuv batches epoll_ctl, and works on files. */
static bool is_like_libuvs(unsigned int entries, const void *parameters)
{
	/* From Linux 6.6 on. */
	const uint32_t no_sq_array = 1U << 16;
	struct io_uring_params given;

	if (!user_copy(&given, parameters, sizeof(given)))
		return false;
	given.flags &= ~no_sq_array;
	return (entries == 256 && !given.flags) ||
	       (entries == 64 && given.flags == IORING_SETUP_SQPOLL && given.sq_thread_idle == 10);
}

/* Every libuv that uses io_uring reads this variable, however it is linked or stripped. */
static bool names_libuvs_switch(const struct elf_object *object)
{
	static const char name[] = "UV_USE_IO_URING";

	for (size_t i = object->segment_count; i--;) {
		const Elf64_Phdr *segment = &object->segments[i];

		if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R &&
		    memmem((void *)(object->base + segment->p_vaddr), segment->p_filesz, name,
			   sizeof(name)))
			return true;
	}
	return false;
}

/* NOLINTEND(performance-no-int-to-ptr) */

struct request {
	unsigned int entries;
	const void *parameters;
	uintptr_t caller;
};

static int is_libuvs(struct dl_phdr_info *info, size_t size, void *context)
{
	const struct request *request = context;
	struct elf_object object;
	bool is_caller;

	(void)size;
	elf_from_info(&object, info);
	is_caller = elf_contains(&object, request->caller);
	/* The caller may also be another wrapper of syscall(). */
	if (elf_find(&object, "uv_version"))
		return is_caller || is_like_libuvs(request->entries, request->parameters);
	return is_caller && is_like_libuvs(request->entries, request->parameters) &&
	       names_libuvs_switch(&object);
}

/* libuv does as well without a ring, through calls that Shunt sees. */
long uring_set_up(long entries, void *parameters, uintptr_t caller)
{
	struct request request = { (unsigned int)entries, parameters, caller };

	if (real_for_each_object(is_libuvs, &request))
		return -ENOSYS;
	return note_ring((int)sys_call6(SYS_io_uring_setup, entries, (long)parameters, 0, 0, 0, 0));
}

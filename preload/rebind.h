/* Leads calls to the wrappers that the loader would bind straight to a library's own function. */
#pragma once

#include "base/elf.h"

/* A library that is itself instrumented cannot run as early as the loader's wrappers must. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define WRAPS_LOADER 0
#else
#define WRAPS_LOADER 1
#endif

enum rebinding {
	REBINDING_NOT_TRIED,
	REBINDING_WHOLE,
	/* Not the names that a library between Shunt and libc defines too. */
	REBINDING_PARTIAL,
	REBINDING_REFUSED,
};

extern _Atomic enum rebinding libc_rebinding;

/* Points libc's dynamic symbols at the wrappers. Only the first call does anything. */
enum rebinding rebind_libc(void);
/* Afterwards: whether libc still gives its own function for that name. */
bool rebind_has_left_out(const char *name);

/* Makes what is bound into the library already follow its redirected symbols. */
bool rebind_importers(struct elf_object *library);

/* uring.c: whether it is a shared liburing whose set-up functions are wrapped, or are from now on.
 */
bool uring_is_wrapped(struct elf_object *library, const char *path, bool may_wrap);
/* syscall(SYS_io_uring_setup), made from that address. Returns a negative errno on failure. */
long uring_set_up(long entries, void *parameters, uintptr_t caller);

/* resolver.c: whenever libresolv may have been loaded. */
void resolver_unbind(void);

/* loader.c: at start-up, lists the code that is loaded. */
void loader_start(void);

/* The loader's functions, through which a program gets at code that the wrappers do not cover. */
#include "wrap.h"

#include <string.h>

#include "process/process.h"
#include "process/unseen.h"
#include "rebind.h"
#include "socket/eligibility.h"

#define START_HOOK "__gmon_start__"

/* How often an object was asked for. */
static _Atomic uint64_t loads;
/* This thread has asked for one since it last listed them. */
static THREAD_LOCAL bool has_loaded;

static int list_object(struct dl_phdr_info *info, size_t size, void *wraps_liburing)
{
	struct elf_object object;

	(void)size;
	elf_from_info(&object, info);
	if (!elf_is_own(&object) && !elf_is_libc(&object) &&
	    !uring_is_wrapped(&object, info->dlpi_name, *(bool *)wraps_liburing))
		unseen_add_code(&object, info->dlpi_name);
	return 0;
}

/* As a callback, it runs under the loader's lock. */
static int list_if_new(struct dl_phdr_info *info, size_t size, void *wraps_liburing)
{
	static unsigned long long listed_adds;

	(void)size;
	if (info->dlpi_adds != listed_adds)
		real_for_each_object(list_object, wraps_liburing);
	listed_adds = info->dlpi_adds;
	return 1;
}

static void list_objects(bool wraps_liburing)
{
	enum blocker blocker;

	real_for_each_object(list_if_new, &wraps_liburing);
	blocker = unseen_review_code();
	if (blocker && !process_blockers())
		process_yield_to_kernel(blocker);
}

/*
 * libc's start files have each object call __gmon_start__, if anything defines it, before its
 * constructors. dlopen itself cannot always be followed to its end: see choose_loader().
 */
static void note_object(void)
{
	resolver_unbind();
	if (loads && process_is_tracking() && !thread_is_inside())
		KEEPING_ERRNO(list_objects(false));
}

static uintptr_t choose_start_hook(const char *name, uintptr_t address, void *context)
{
	(void)context;
	return elf_name_starts_with(name, START_HOOK) ? (uintptr_t)note_object : address;
}

/* A program built with -pg defines it first, and calls its own without a look-up. */
static int take_start_hook(struct dl_phdr_info *info, size_t size, void *context)
{
	struct elf_object object, own;

	(void)size, (void)context;
	elf_from_info(&object, info);
	elf_from_map(&own, elf_own_map());
	if (!elf_is_own(&object) && elf_find(&object, START_HOOK))
		elf_redirect_symbols(&object, &own, choose_start_hook, NULL);
	return elf_is_own(&object);
}

void loader_start(void)
{
	real_for_each_object(take_start_hook, NULL);
	resolver_unbind();
	/* What dlopen has brought may go again. */
	list_objects(!loads);
}

#if WRAPS_LOADER

EXPORT void __gmon_start__(void) __attribute__((alias("note_object")));

/* For an object without those files: after its dlopen, or else when a name is looked up. */
static void list_new_objects(void)
{
	static _Atomic uint64_t listed_loads;
	const uint64_t count = loads;

	if (!process_is_tracking() || (count == listed_loads && !has_loaded))
		return;
	has_loaded = false;
	list_objects(false);
	listed_loads = count;
}

static void prepare_load(Lmid_t space, int flags)
{
	if (thread_is_inside())
		return;
	/* Another namespace has a libc of its own. */
	if (space != LM_ID_BASE || (flags & RTLD_DEEPBIND && rebind_libc() != REBINDING_WHOLE))
		process_yield_to_kernel(BLOCKER_UNSEEN_CALLS);
	loads++;
	has_loaded = true;
}

static void *load_and_list(const char *path, int flags)
{
	void *const handle = REAL(dlopen)(path, flags);

	/* Its constructors may have looked names up, and then loaded more. */
	has_loaded = true;
	KEEPING_ERRNO(list_new_objects());
	return handle;
}

static int steers_search(struct dl_phdr_info *info, size_t size, void *caller)
{
	struct elf_object object;

	(void)size;
	elf_from_info(&object, info);
	return elf_steers_search(&object,
				 elf_is_own(&object) || elf_contains(&object, (uintptr_t)caller));
}

/* Who calls matters only to a token such as $ORIGIN, and to a search along the caller's paths. */
static any_function choose_loader(const char *path, void *caller)
{
	if (!path || strchr(path, '$') || thread_is_inside() ||
	    (!strchr(path, '/') &&
	     (!process_is_tracking() || real_for_each_object(steers_search, caller))))
		return real_get(REAL_dlopen);
	return (any_function)load_and_list;
}

static bool is_wrapped(const char *name)
{
	struct elf_object own;

	elf_from_map(&own, elf_own_map());
	return elf_find(&own, name);
}

static bool is_global(const void *handle)
{
	return handle == RTLD_DEFAULT || handle == _r_debug.r_map;
}

static void prepare_look_up(void *handle, const char *name, bool finds_wrappers)
{
	if (!name || thread_is_inside())
		return;
	list_new_objects();
	if (finds_wrappers || libc_rebinding == REBINDING_WHOLE || !is_wrapped(name))
		return;
	/* The library for whose sake a name was left out asks for the next definition. */
	if (rebind_libc() == REBINDING_REFUSED ||
	    (handle != RTLD_NEXT && rebind_has_left_out(name)))
		process_yield_to_kernel(BLOCKER_UNSEEN_CALLS);
}

/*
 * The loader's answer depends on who calls, which it tells by the return address. So each wrapper
 * has `before_NAME` see the arguments, with that address as the fourth, and then jumps to the
 * function that this returns.
 */
#if defined(__x86_64__)
#define PASS_ON(name)                           \
	"endbr64\n"                             \
	"mov (%rsp), %rcx\n"                    \
	"push %rdi\n.cfi_adjust_cfa_offset 8\n" \
	"push %rsi\n.cfi_adjust_cfa_offset 8\n" \
	"push %rdx\n.cfi_adjust_cfa_offset 8\n" \
	"call before_" #name "\n"               \
	"pop %rdx\n.cfi_adjust_cfa_offset -8\n" \
	"pop %rsi\n.cfi_adjust_cfa_offset -8\n" \
	"pop %rdi\n.cfi_adjust_cfa_offset -8\n" \
	"jmp *%rax\n"
#else
#define PASS_ON(name)                                         \
	"hint 34\n" /* bti c */                               \
	"stp x0, x1, [sp, -32]!\n.cfi_adjust_cfa_offset 32\n" \
	"stp x2, x30, [sp, 16]\n.cfi_offset x30, -8\n"        \
	"mov x3, x30\n"                                       \
	"bl before_" #name "\n"                               \
	"mov x16, x0\n"                                       \
	"ldp x2, x30, [sp, 16]\n.cfi_restore x30\n"           \
	"ldp x0, x1, [sp], 32\n.cfi_adjust_cfa_offset -32\n"  \
	"br x16\n"
#endif

#define LOADER_WRAPPER(name, parameters, statement, next)                        \
	any_function before_##name parameters;                                   \
	__attribute__((used)) any_function before_##name parameters              \
	{                                                                        \
		KEEPING_ERRNO(statement);                                        \
		return next;                                                     \
	}                                                                        \
	__asm__(".pushsection .text\n.balign 16\n.globl " #name "\n.type " #name \
		", %function\n" #name                                            \
		":\n.cfi_startproc\n" PASS_ON(name) ".cfi_endproc\n"             \
						    ".size " #name ", . - " #name "\n.popsection")

LOADER_WRAPPER(dlopen, (const char *path, int flags, void *unused, void *caller), (void)unused;
	       prepare_load(LM_ID_BASE, flags), choose_loader(path, caller));
LOADER_WRAPPER(dlmopen, (Lmid_t space, const char *path, int flags), (void)path;
	       prepare_load(space, flags), real_get(REAL_dlmopen));
LOADER_WRAPPER(dlsym, (void *handle, const char *name),
	       prepare_look_up(handle, name, is_global(handle)), real_get(REAL_dlsym));
/* The wrappers have no versions, so this passes them by whatever its handle. */
LOADER_WRAPPER(dlvsym, (void *handle, const char *name), prepare_look_up(handle, name, false),
	       real_get(REAL_dlvsym));

struct visitor {
	int (*visit)(struct dl_phdr_info *, size_t, void *);
	void *context;
};

static int visit_others(struct dl_phdr_info *info, size_t size, void *context)
{
	const struct visitor *visitor = context;

	return info->dlpi_addr == elf_own_map()->l_addr
		       ? 0
		       : visitor->visit(info, size, visitor->context);
}

static bool is_ahead_of_asan(void)
{
	const struct link_map *next = elf_own_map()->l_next;
	struct elf_object object;

	if (!next)
		return false;
	elf_from_map(&object, next);
	return elf_find(&object, "__asan_init");
}

/*
 * AddressSanitizer begins by making sure that it is the first library, so that it gets every call
 * first. rebind_libc() sees to that when the runtime looks libc's functions up, as it does next.
 */
EXPORT int dl_iterate_phdr(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context)
{
	if (likely(load_relaxed(&process_is_started)) || libc_rebinding || !is_ahead_of_asan())
		return REAL(dl_iterate_phdr)(visit, context);
	return real_for_each_object(visit_others, &(struct visitor){ visit, context });
}

#endif

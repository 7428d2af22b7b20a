#include "base/real.h"

#include <string.h>

#include "base/clock.h"
#include "base/elf.h"
#include "base/substitutes.h"
#include "base/sys.h"

/* In pauses. A walk can be waiting for a thread that is held up by the fork. */
#define WALK_PATIENCE 2000
#define WALK_PAUSE (100 * MICROSECOND)

_Atomic(any_function) real_functions[REAL_FUNCTION_COUNT];
_Atomic bool real_is_interposed, real_libc_is_split;

static const char *const names[] = {
#define X(name) #name,
	REAL_FUNCTIONS(X)
#undef X
};

static _Atomic uintptr_t libc_iterator;
static _Atomic unsigned int walkers, forks;
static THREAD_LOCAL bool is_walking;

/* The first answer stands: libc's symbols may since have been pointed at the wrappers. */
static bool settle(enum real_function function, any_function found)
{
	any_function none = NULL;

	return found && atomic_compare_exchange_strong(&real_functions[function], &none, found);
}

static void search(const struct link_map *map, bool only_libc)
{
	struct elf_object object;
	bool is_libc;

	elf_from_map(&object, map);
	is_libc = elf_is_libc(&object);
	if (is_libc && elf_find(&object, "dl_iterate_phdr")) {
		atomic_compare_exchange_strong(&libc_iterator, &(uintptr_t){ 0 },
					       elf_find(&object, "dl_iterate_phdr"));
		real_libc_is_split = !elf_find(&object, "dlopen");
	}
	for (enum real_function i = 0; i < REAL_FUNCTION_COUNT && (is_libc || !only_libc); i++)
		if (!load_relaxed(&real_functions[i]) &&
		    /* NOLINTNEXTLINE(performance-no-int-to-ptr): ELF has addresses as numbers. */
		    settle(i, (any_function)elf_find(&object, names[i])) && !is_libc)
			real_is_interposed = true;
}

/*
 * Finds what dlsym(RTLD_NEXT) would, which is itself among the functions to be found, and which
 * before glibc 2.36 gives a function's oldest version instead of its default one.
 */
void real_find_all(void)
{
	static _Atomic bool done;
	const struct link_map *map;

	if (load_acquire(&done))
		return;
	for (map = elf_own_map(); map && (map = map->l_next);)
		search(map, false);
	/* Loaded by dlopen, Shunt comes after libc. */
	for (map = _r_debug.r_map; map; map = map->l_next)
		search(map, true);
	for (enum real_function i = 0; i < REAL_FUNCTION_COUNT; i++)
		settle(i, substitute_for(i));
	store_release(&done, true);
}

static void begin_walk(void)
{
	walkers++;
	for (int pauses = 0; forks && pauses < WALK_PATIENCE; pauses++) {
		walkers--;
		sys_sleep(WALK_PAUSE);
		walkers++;
	}
}

int real_for_each_object(int (*visit)(struct dl_phdr_info *, size_t, void *), void *context)
{
	const bool is_nested = is_walking;
	int result;

	real_find_all();
	if (!is_nested)
		begin_walk();
	is_walking = true;
	/* NOLINTNEXTLINE(performance-no-int-to-ptr): ELF has addresses as numbers. */
	result = ((__typeof__(&dl_iterate_phdr))libc_iterator)(visit, context);
	is_walking = is_nested;
	walkers -= !is_nested;
	return result;
}

void real_prepare_fork(void)
{
	forks++;
	for (int pauses = 0; walkers && pauses < WALK_PATIENCE; pauses++)
		sys_sleep(WALK_PAUSE);
}

void real_finish_fork(bool in_child)
{
	forks--;
	if (in_child)
		walkers = forks = 0;
}

any_function real_find(enum real_function function)
{
	real_find_all();
	return real_functions[function];
}

any_function real_by_name(const char *name)
{
	for (enum real_function i = 0; i < REAL_FUNCTION_COUNT; i++)
		if (!strcmp(name, names[i]))
			return real_get(i);
	return NULL;
}

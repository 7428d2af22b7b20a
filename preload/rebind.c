/*
 * A look-up through libc's handle, or from an RTLD_DEEPBIND object, never meets the wrappers. So
 * libc's own symbols are pointed at them.
 *
 * A sanitizer's runtime has to see every call of the program and none of Shunt's. One that was
 * loaded after Shunt therefore changes places with it: Shunt's symbols are pointed at the runtime,
 * which finds the wrappers when it looks for libc's functions.
 */
#include "wrap.h"

#include "rebind.h"
#include "socket/eligibility.h"

/* More libraries between Shunt and libc that define Shunt's names than this: nothing is rebound. */
#define MAX_INTERPOSERS 8

_Atomic enum rebinding libc_rebinding;

static struct layout {
	struct elf_object own, libc[LIBC_OBJECTS], sanitizer, interposers[MAX_INTERPOSERS];
	size_t libc_count, interposer_count;
	bool sanitizer_is_behind;
} layout;

static uintptr_t libc_find(const char *name)
{
	uintptr_t address = 0;

	for (size_t i = 0; !address && i < layout.libc_count; i++)
		address = elf_find(&layout.libc[i], name);
	return address;
}

static bool libc_contains(uintptr_t address)
{
	for (size_t i = 0; i < layout.libc_count; i++)
		if (elf_contains(&layout.libc[i], address))
			return true;
	return false;
}

static bool defines_a_wrapped_name(const struct elf_object *object)
{
	const char *name;

	for (size_t step = 0; (name = elf_next_name(&layout.own, &step));)
		if (elf_find(object, name))
			return true;
	return false;
}

static bool has_a_real_function(const struct elf_object *object)
{
	for (size_t i = 0; i < REAL_FUNCTION_COUNT; i++)
		if (elf_contains(object, (uintptr_t)real_functions[i]))
			return true;
	return false;
}

static int place_object(struct dl_phdr_info *info, size_t size, void *context)
{
	/* Behind libc itself, an object can come before only the rest of LIBC_OBJECTS. */
	const bool is_late = libc_find("gnu_get_libc_version");
	struct elf_object object, *place = NULL;

	(void)size, (void)context;
	elf_from_info(&object, info);
	if (elf_is_own(&object)) {
		place = &layout.own;
	} else if (elf_is_libc(&object)) {
		if (layout.libc_count == LIBC_OBJECTS)
			return 1;
		place = &layout.libc[layout.libc_count++];
	} else if (!is_late && !layout.sanitizer.dynamic && elf_is_sanitizer(&object)) {
		place = &layout.sanitizer;
		layout.sanitizer_is_behind = layout.own.dynamic;
	} else if (layout.own.dynamic &&
		   (is_late ? has_a_real_function : defines_a_wrapped_name)(&object)) {
		if (layout.interposer_count == MAX_INTERPOSERS)
			return 1;
		place = &layout.interposers[layout.interposer_count++];
	}
	if (place)
		elf_from_info(place, info);
	return 0;
}

/*
 * Such a library is what the wrapper calls, and it may look libc's function up at any time, under
 * any of its names. If it found the wrapper, they would call each other for ever.
 */
static bool is_interposed(uintptr_t wrapper)
{
	const char *name;

	for (size_t step = 0;
	     layout.interposer_count && (name = elf_next_name(&layout.own, &step));)
		for (size_t i = 0; i < layout.interposer_count; i++)
			if (elf_find(&layout.own, name) == wrapper &&
			    elf_find(&layout.interposers[i], name))
				return true;
	return false;
}

static uintptr_t choose_wrapper(const char *name, uintptr_t address, void *partial)
{
	const uintptr_t wrapper = elf_find(&layout.own, name);
	const uintptr_t interceptor = elf_find(&layout.sanitizer, name);
	const uintptr_t original = libc_find(name);

	if (is_interposed(wrapper)) {
		*(bool *)partial = true;
		return address;
	}
	for (size_t i = 0; interceptor && original != wrapper && i < REAL_FUNCTION_COUNT; i++)
		if ((uintptr_t)real_functions[i] == interceptor)
			/* NOLINTNEXTLINE(performance-no-int-to-ptr): ELF has addresses as numbers.
			 */
			real_functions[i] = (any_function)original;
	return wrapper;
}

bool rebind_has_left_out(const char *name)
{
	return libc_rebinding == REBINDING_REFUSED || libc_contains(libc_find(name));
}

static uintptr_t choose_interceptor(const char *name, uintptr_t wrapper, void *context)
{
	(void)context;
	return libc_find(name) == wrapper ? elf_find(&layout.sanitizer, name) : wrapper;
}

static uintptr_t follow_symbol(const char *name, uintptr_t address, void *library)
{
	const uintptr_t now = elf_contains(library, address) ? elf_find(library, name) : 0;

	return now && !elf_contains(library, now) ? now : address;
}

static int rebind_importer(struct dl_phdr_info *info, size_t size, void *library)
{
	struct elf_object object;

	(void)size;
	elf_from_info(&object, info);
	return !elf_redirect_bindings(&object, follow_symbol, library);
}

bool rebind_importers(struct elf_object *library)
{
	return !real_for_each_object(rebind_importer, library);
}

/*
 * A runtime cannot see Shunt's locks or stores, so it would misjudge these calls. It must go on
 * seeing the allocations, mappings and threads.
 */
static uintptr_t choose_unchecked(const char *name, uintptr_t address, void *context)
{
	static const char *const prefixes[] = {
		"mem",	     "str",	   "__mem",	"__str",       "snprintf", "sprintf",
		"vsnprintf", "__snprintf", "__sprintf", "__vsnprintf", "sig",	   "inet_",
		"clock_",    "bcmp",	   "_setjmp",	"_longjmp"
	};
	const uintptr_t original = libc_find(name);

	(void)context;
	if (!elf_contains(&layout.sanitizer, address) || !libc_contains(original))
		return address;
	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		if (elf_name_starts_with(name, prefixes[i]))
			return original;
	return address;
}

static void make_way_for_sanitizer(enum rebinding rebinding)
{
	bool fits = elf_redirect_bindings(&layout.own, choose_unchecked, NULL);

	if (layout.sanitizer_is_behind)
		fits = elf_redirect_symbols(&layout.own, &layout.sanitizer, choose_interceptor,
					    NULL) &&
		       rebind_importers(&layout.own) && rebinding == REBINDING_WHOLE && fits;
	/* rdma-core's calls and memory would be misjudged too. */
	blocker_add(fits ? SCOPE_DEVICES : SCOPE_SOCKETS, BLOCKER_SANITIZER);
}

static bool redirect_libc(bool *partial)
{
	for (size_t i = 0; i < layout.libc_count; i++)
		if (!elf_redirect_symbols(&layout.libc[i], &layout.own, choose_wrapper, partial))
			return false;
	return layout.libc_count;
}

/* As a callback, it runs under the loader's lock, which keeps other threads out. */
static int rebind_once(struct dl_phdr_info *info, size_t size, void *context)
{
	enum rebinding rebinding = REBINDING_REFUSED;
	bool partial = false, is_placed;

	(void)info, (void)size, (void)context;
	if (libc_rebinding)
		return 1;
	is_placed = !real_for_each_object(place_object, NULL);
	if (layout.own.dynamic && is_placed && redirect_libc(&partial))
		rebinding = partial ? REBINDING_PARTIAL : REBINDING_WHOLE;
	if (layout.sanitizer.dynamic && layout.own.dynamic)
		make_way_for_sanitizer(rebinding);
	libc_rebinding = rebinding;
	return 1;
}

enum rebinding rebind_libc(void)
{
	if (!libc_rebinding)
		real_for_each_object(rebind_once, NULL);
	return libc_rebinding;
}

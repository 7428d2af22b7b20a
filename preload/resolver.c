/*
 * Before glibc 2.34 the resolver is a library of its own. It would open and use its sockets through
 * the wrappers, but close them inside libc. So it is bound past the wrappers, as it is in later
 * versions.
 */
#include "wrap.h"

#include <gnu/lib-names.h>
#include <string.h>

#include "rebind.h"

static bool is_defined_ahead_of_shunt(const char *name)
{
	struct elf_object object;

	for (const struct link_map *map = elf_own_map(); map && (map = map->l_prev);) {
		elf_from_map(&object, map);
		if (elf_find(&object, name))
			return true;
	}
	return false;
}

static uintptr_t choose_real(const char *name, uintptr_t address, void *context)
{
	const any_function real = real_by_name(strcmp(name, "__poll") ? name : "poll");

	(void)context;
	return real && !is_defined_ahead_of_shunt(name) ? (uintptr_t)real : address;
}

static int unbind_if_resolver(struct dl_phdr_info *info, size_t size, void *context)
{
	struct elf_object object;

	(void)size, (void)context;
	if (!elf_name_starts_with(basename(info->dlpi_name), LIBRESOLV_SO))
		return 0;
	elf_from_info(&object, info);
	elf_redirect_bindings(&object, choose_real, NULL);
	return 1;
}

void resolver_unbind(void)
{
	real_find_all();
	if (real_libc_is_split)
		real_for_each_object(unbind_if_resolver, NULL);
}

/*
 * The dynamic symbols and bindings of loaded objects. Nothing here allocates or calls what a
 * sanitizer intercepts, so it works before any constructor, and while such a runtime is starting.
 */
#pragma once

#include <link.h>

#include "base/compiler.h"

/* libc itself, and libpthread, libdl, librt and libutil, which have parts of it before 2.34. */
#define LIBC_OBJECTS 5

struct elf_object {
	uintptr_t base;
	const Elf64_Dyn *dynamic;
	Elf64_Sym *symbols;
	const char *strings;
	const uint32_t *gnu_hash, *sysv_hash;
	const Elf64_Versym *versions;
	/* Only dl_iterate_phdr() tells these, and every change needs them. */
	const Elf64_Phdr *segments;
	size_t segment_count;
};

void elf_from_map(struct elf_object *object, const struct link_map *map);
void elf_from_info(struct elf_object *object, const struct dl_phdr_info *info);

/* The loader's entry for the object that this code is in. */
const struct link_map *elf_own_map(void);
bool elf_is_own(const struct elf_object *object);
/* Whether it is one of LIBC_OBJECTS. */
bool elf_is_libc(const struct elf_object *object);
/* Whether it holds a sanitizer's runtime. */
bool elf_is_sanitizer(const struct elf_object *object);
bool elf_contains(const struct elf_object *object, uintptr_t address);
/* Whether it bears on where the loader looks for the libraries of others, or else for its own. */
bool elf_steers_search(const struct elf_object *object, bool for_its_own);

/* The address that the object gives for a name, in its default version, or 0. */
uintptr_t elf_find(const struct elf_object *object, const char *name);
/* Steps through the names that it defines. Start with *index at 0. NULL after the last. */
const char *elf_next_name(const struct elf_object *object, size_t *index);

/* Gives the address that a name should have, which may be the one that it has. */
typedef uintptr_t (*elf_chooser)(const char *name, uintptr_t address, void *context);

/*
 * Changes what later look-ups in the object find, in every version of the names that `names`
 * defines too. False, with nothing changed, if the kernel refuses.
 */
bool elf_redirect_symbols(const struct elf_object *object, const struct elf_object *names,
			  elf_chooser choose, void *context);
/* Changes what the object's own references are bound to. False if the kernel refuses. */
bool elf_redirect_bindings(const struct elf_object *object, elf_chooser choose, void *context);

bool elf_name_starts_with(const char *name, const char *prefix);
uint32_t elf_hash_name(const char *name);

#include "base/elf.h"

#include <gnu/lib-names.h>
#include <unistd.h>

#include "base/sys.h"

#define VERSION_HIDDEN 0x8000

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF has addresses as numbers. */

static uintptr_t value_of(const struct elf_object *object, Elf64_Sxword tag)
{
	for (const Elf64_Dyn *entry = object->dynamic; entry && entry->d_tag; entry++)
		if (entry->d_tag == tag)
			return entry->d_un.d_val;
	return 0;
}

/* The loader has added the base already, unless the dynamic section is read-only. */
static void *table_of(const struct elf_object *object, Elf64_Sxword tag)
{
	const uintptr_t value = value_of(object, tag);

	return (void *)(value && value < object->base ? object->base + value : value);
}

static void find_tables(struct elf_object *object)
{
	object->symbols = table_of(object, DT_SYMTAB);
	object->strings = table_of(object, DT_STRTAB);
	object->gnu_hash = table_of(object, DT_GNU_HASH);
	object->sysv_hash = object->gnu_hash ? NULL : table_of(object, DT_HASH);
	object->versions = table_of(object, DT_VERSYM);
}

void elf_from_map(struct elf_object *object, const struct link_map *map)
{
	object->base = map->l_addr;
	object->dynamic = map->l_ld;
	object->segments = NULL;
	object->segment_count = 0;
	find_tables(object);
}

void elf_from_info(struct elf_object *object, const struct dl_phdr_info *info)
{
	object->base = info->dlpi_addr;
	object->dynamic = NULL;
	object->segments = info->dlpi_phdr;
	object->segment_count = info->dlpi_phnum;
	for (size_t i = 0; i < object->segment_count; i++)
		if (object->segments[i].p_type == PT_DYNAMIC)
			object->dynamic = (void *)(object->base + object->segments[i].p_vaddr);
	find_tables(object);
}

const struct link_map *elf_own_map(void)
{
	const struct link_map *map = _r_debug.r_map;

	while (map && map->l_ld != _DYNAMIC)
		map = map->l_next;
	return map;
}

bool elf_is_own(const struct elf_object *object)
{
	return object->dynamic == _DYNAMIC;
}

bool elf_steers_search(const struct elf_object *object, bool for_its_own)
{
	return value_of(object, DT_RPATH) ||
	       (for_its_own &&
		(value_of(object, DT_RUNPATH) || value_of(object, DT_FLAGS_1) & DF_1_NODEFLIB));
}

static const char *skip_prefix(const char *name, const char *prefix)
{
	while (*prefix && *name == *prefix)
		name++, prefix++;
	return *prefix ? NULL : name;
}

bool elf_is_libc(const struct elf_object *object)
{
	static const char *const names[LIBC_OBJECTS] = { LIBC_SO, LIBPTHREAD_SO, LIBDL_SO, LIBRT_SO,
							 LIBUTIL_SO };
	const uintptr_t soname = value_of(object, DT_SONAME);

	for (size_t i = 0; soname && i < ARRAY_SIZE(names); i++)
		if (skip_prefix(object->strings + soname, names[i]))
			return true;
	return false;
}

/* One that is linked into the program may export nothing but what it intercepts. */
bool elf_is_sanitizer(const struct elf_object *object)
{
	return elf_find(object, "pthread_create") && !elf_is_libc(object) &&
	       (elf_find(object, "strlen") || elf_find(object, "__lsan_init"));
}

static const Elf64_Phdr *find_segment(const struct elf_object *object, uint32_t type,
				      uintptr_t address)
{
	for (size_t i = 0; i < object->segment_count; i++) {
		const Elf64_Phdr *segment = &object->segments[i];

		if (segment->p_type == type &&
		    address - object->base - segment->p_vaddr < segment->p_memsz)
			return segment;
	}
	return NULL;
}

bool elf_contains(const struct elf_object *object, uintptr_t address)
{
	return find_segment(object, PT_LOAD, address);
}

bool elf_name_starts_with(const char *name, const char *prefix)
{
	return skip_prefix(name, prefix);
}

static bool defines(const struct elf_object *object, size_t index, const char *name)
{
	const Elf64_Sym *symbol = &object->symbols[index];
	const char *rest = skip_prefix(object->strings + symbol->st_name, name);

	return rest && !*rest && symbol->st_shndx != SHN_UNDEF;
}

uint32_t elf_hash_name(const char *name)
{
	uint32_t hash = 5381;

	for (; *name; name++)
		hash = hash * 33 + (unsigned char)*name;
	return hash;
}

/* A GNU hash table: bucket count, first symbol, filter words, shift; filter; buckets; chains. */
static const uint32_t *buckets_of(const uint32_t *table)
{
	return table + 4 + 2 * (size_t)table[2];
}

static bool ends_chain(const uint32_t *table, size_t index)
{
	return buckets_of(table)[table[0] + index - table[1]] & 1;
}

/* The next version of a name after that index, which is 0 at first and after the last. */
static size_t next_definition(const struct elf_object *object, const char *name, size_t index)
{
	const uint32_t *table = object->gnu_hash;
	const uint32_t hash = elf_hash_name(name);

	if (!table) {
		while (object->sysv_hash && ++index < object->sysv_hash[1])
			if (defines(object, index, name))
				return index;
		return 0;
	}
	if (!table[0] || (index && ends_chain(table, index)))
		return 0;
	index = index ? index + 1 : buckets_of(table)[hash % table[0]];
	for (; index; index = ends_chain(table, index) ? 0 : index + 1)
		if ((buckets_of(table)[table[0] + index - table[1]] ^ hash) <= 1 &&
		    defines(object, index, name))
			break;
	return index;
}

uintptr_t elf_find(const struct elf_object *object, const char *name)
{
	for (size_t i = 0; (i = next_definition(object, name, i));) {
		const Elf64_Sym *symbol = &object->symbols[i];
		const uintptr_t address = object->base + symbol->st_value;

		if (object->versions && object->versions[i] & VERSION_HIDDEN)
			continue;
		/* Told of no hardware capabilities, a resolver still picks a version that works. */
		if (ELF64_ST_TYPE(symbol->st_info) == STT_GNU_IFUNC)
			return ((uintptr_t(*)(uint64_t, void *))address)(0, NULL);
		return address;
	}
	return 0;
}

static size_t count_symbols(const struct elf_object *object)
{
	const uint32_t *table = object->gnu_hash;
	size_t last = 0;

	if (!table)
		return object->sysv_hash ? object->sysv_hash[1] : 0;
	/* Symbols are sorted by bucket. */
	for (size_t bucket = table[0]; bucket && !last; bucket--)
		last = buckets_of(table)[bucket - 1];
	while (last && !ends_chain(table, last))
		last++;
	return last + 1;
}

const char *elf_next_name(const struct elf_object *object, size_t *index)
{
	for (const size_t count = count_symbols(object); ++*index < count;)
		if (object->symbols[*index].st_shndx != SHN_UNDEF)
			return object->strings + object->symbols[*index].st_name;
	return NULL;
}

/* Opens the part of the object that holds the address for writing, or closes it again. */
static bool set_writable(const struct elf_object *object, const void *address, bool writable)
{
	const Elf64_Phdr *relro = find_segment(object, PT_GNU_RELRO, (uintptr_t)address);
	const Elf64_Phdr *part = relro ? relro : find_segment(object, PT_LOAD, (uintptr_t)address);
	const uintptr_t page_mask = -(uintptr_t)getpagesize();
	uintptr_t start, end;

	if (!part || (!relro && part->p_flags & PF_W))
		return part;
	start = (object->base + part->p_vaddr) & page_mask;
	end = object->base + part->p_vaddr + part->p_memsz;
	/* As the loader does: data may begin in RELRO's last page. */
	if (relro)
		end &= page_mask;
	return !sys_call(SYS_mprotect, start, end - start,
			 PROT_READ | (writable ? PROT_WRITE : 0) |
				 (part->p_flags & PF_X ? PROT_EXEC : 0));
}

bool elf_redirect_symbols(const struct elf_object *object, const struct elf_object *names,
			  elf_chooser choose, void *context)
{
	const char *name;

	if (!set_writable(object, object->symbols, true))
		return false;
	for (size_t step = 0; (name = elf_next_name(names, &step));) {
		for (size_t i = 0; (i = next_definition(object, name, i));) {
			Elf64_Sym *symbol = &object->symbols[i];
			const uintptr_t old = object->base + symbol->st_value;
			const uintptr_t address = ELF64_ST_TYPE(symbol->st_info) == STT_FUNC
							  ? choose(name, old, context)
							  : old;

			/* Other threads may be looking names up. */
			if (address != old)
				__atomic_store_n(&symbol->st_value, address - object->base,
						 __ATOMIC_RELEASE);
		}
	}
	set_writable(object, object->symbols, false);
	return true;
}

static bool redirect_table(const struct elf_object *object, Elf64_Sxword table, Elf64_Sxword size,
			   elf_chooser choose, void *context)
{
	const Elf64_Rela *entries = table_of(object, table);
	const size_t count = value_of(object, size) / sizeof(*entries);

	/* Those that name no symbol come first, and a large program has very many. */
	for (size_t i = table == DT_RELA ? value_of(object, DT_RELACOUNT) : 0; i < count; i++) {
		const Elf64_Sym *symbol = &object->symbols[ELF64_R_SYM(entries[i].r_info)];
		uintptr_t *slot = (void *)(object->base + entries[i].r_offset), address;

		if (!symbol->st_name || entries[i].r_addend || (uintptr_t)slot % sizeof(*slot))
			continue;
		address = choose(object->strings + symbol->st_name, *slot, context);
		if (address == *slot)
			continue;
		if (!set_writable(object, slot, true))
			return false;
		__atomic_store_n(slot, address, __ATOMIC_RELEASE);
		set_writable(object, slot, false);
	}
	return true;
}

bool elf_redirect_bindings(const struct elf_object *object, elf_chooser choose, void *context)
{
	return redirect_table(object, DT_RELA, DT_RELASZ, choose, context) &&
	       redirect_table(object, DT_JMPREL, DT_PLTRELSZ, choose, context);
}

/* NOLINTEND(performance-no-int-to-ptr) */

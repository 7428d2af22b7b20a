#include "base/clock.h"

#include <elf.h>
#include <string.h>
#include <sys/auxv.h>

#if defined(__x86_64__)
#define VDSO_NAME "__vdso_clock_gettime"
#else
#define VDSO_NAME "__kernel_clock_gettime"
#endif

/* The dynamic linker would do this too, but it allocates and may not be ready. */
static clock_function *find_in_vdso(const Elf64_Ehdr *image)
{
	const Elf64_Phdr *segments = (const void *)((const char *)image + image->e_phoff);
	uintptr_t bias = 0, dynamic = 0, values[DT_NUM] = { 0 };

	for (size_t i = image->e_phnum; i-- > 0;) {
		if (segments[i].p_type == PT_LOAD)
			bias = (uintptr_t)image + segments[i].p_offset - segments[i].p_vaddr;
		else if (segments[i].p_type == PT_DYNAMIC)
			dynamic = (uintptr_t)image + segments[i].p_offset;
	}
	for (const Elf64_Dyn *entry = (const void *)dynamic; entry && entry->d_tag; entry++)
		if ((uint64_t)entry->d_tag < DT_NUM)
			values[entry->d_tag] = entry->d_un.d_val;
	/* Only a hash table has the number of symbols, but their names follow them. */
	for (uintptr_t at = values[DT_SYMTAB]; at + sizeof(Elf64_Sym) <= values[DT_STRTAB];
	     at += sizeof(Elf64_Sym)) {
		const Elf64_Sym *symbol = (const void *)(bias + at);

		if (symbol->st_name < values[DT_STRSZ] &&
		    !strcmp((const char *)(bias + values[DT_STRTAB] + symbol->st_name), VDSO_NAME))
			return (clock_function *)(bias + symbol->st_value);
	}
	return NULL;
}

static int read_first_time(clockid_t clock, struct timespec *time)
{
	const Elf64_Ehdr *image = (const void *)getauxval(AT_SYSINFO_EHDR);
	clock_function *found = image ? find_in_vdso(image) : NULL;

	store_relaxed(&clock_reader, found ? found : clock_gettime);
	return load_relaxed(&clock_reader)(clock, time);
}

_Atomic(clock_function *) clock_reader = read_first_time;

uint64_t clock_faked(void)
{
	const uint64_t before = clock_wall();
	struct timespec time = { 0 };
	uint64_t shown;

	clock_gettime(CLOCK_REALTIME, &time);
	shown = clock_from_timespec(&time);
	return shown < before || shown > clock_wall() ? max_u64(shown, 1) : 0;
}

/*
 * A system call that is made inline gives no notice, so the only warning is the code itself: the
 * instruction that loads the call's number, shortly before one that enters the kernel or calls a
 * function that does.
 */
#include <string.h>

#include "base/sys.h"
#include "base/user_memory.h"
#include "process/unseen.h"

/* How many bytes may lie between those instructions. */
#define REACH ((size_t)64)
/* This many bytes are dismissed at a time. */
#define BLOCK 128
#define INSTRUCTION_SIZE 5
#define MAX_CALL_NUMBER 1024
#define MAX_RANGES 2048

/* Where instructions may begin. */
struct range {
	const uint8_t *start;
	size_t size;
	/* Another object may come to lie where one was unloaded. */
	uint32_t path_hash;
};

/* Only ever added to. The code of an object that was unloaded may be gone. */
static struct range ranges[MAX_RANGES];
static _Atomic size_t range_count, searched_count;
static _Atomic bool matters;
static _Atomic enum blocker found;

/* The calls after which the kernel uses a socket, or reports on it, with no further call. */
static enum blocker blocker_of_call(uint32_t number)
{
	if (number == SYS_io_uring_setup)
		return BLOCKER_IO_URING;
	return number == SYS_epoll_ctl || number == SYS_io_submit ? BLOCKER_UNSEEN_CALLS
								  : BLOCKER_NONE;
}

static uint32_t word_at(const uint8_t *code)
{
	uint32_t word;

	memcpy(&word, code, sizeof(word));
	return word;
}

/* What the instruction at some address does. Each reads up to INSTRUCTION_SIZE bytes. */
#if defined(__x86_64__)

#define STEP 1

/* syscall */
static bool enters_kernel(const uint8_t *code)
{
	return code[0] == 0x0f && code[1] == 0x05;
}

/* mov $number, %eax, or the end of the same for %rax */
static uint32_t loaded_as_number(const uint8_t *code)
{
	return code[0] == 0xb8 || code[0] == 0xc0 ? word_at(code + 1) : 0;
}

/* mov $number, %edi */
static uint32_t loaded_as_argument(const uint8_t *code)
{
	return code[0] == 0xbf ? word_at(code + 1) : 0;
}

/* mov %edi, %eax, or the store to the stack with which an unoptimized function begins */
static bool passes_argument_on(const uint8_t *code)
{
	return code[0] == 0x89 && (code[1] == 0xf8 || code[1] == 0x7d);
}

/* How far a call or a jump leads, or 0. */
static int64_t distance_of_call(const uint8_t *code)
{
	return code[0] == 0xe8 || code[0] == 0xe9 ? 5 + (int64_t)(int32_t)word_at(code + 1) : 0;
}

/* Without a branch, so that compilers use vector instructions. */
static uint8_t may_load_number(const uint8_t *code)
{
	return (uint8_t)(((code[0] == 0xb8) | (code[0] == 0xc0) | (code[0] == 0xbf)) &
			 ((code[1] == (uint8_t)SYS_io_uring_setup) | (code[1] == SYS_epoll_ctl) |
			  (code[1] == SYS_io_submit)) &
			 (code[3] == 0));
}

#else

#define STEP 4

/* svc #0 */
static bool enters_kernel(const uint8_t *code)
{
	return word_at(code) == 0xd4000001;
}

/* movz to either width of that register */
static uint32_t loaded_into(const uint8_t *code, uint32_t target)
{
	return (word_at(code) & 0x7fe0001f) == (0x52800000 | target) ? word_at(code) >> 5 & 0xffff
								     : 0;
}

static uint32_t loaded_as_number(const uint8_t *code)
{
	return loaded_into(code, 8);
}

static uint32_t loaded_as_argument(const uint8_t *code)
{
	return loaded_into(code, 0);
}

/* mov x8, x0 in either width, or the store with which an unoptimized function begins */
static bool passes_argument_on(const uint8_t *code)
{
	return (word_at(code) & 0x7fffffff) == 0x2a0003e8 ||
	       (word_at(code) & 0xffc003ff) == 0xf90003e0;
}

/* How far a bl or b leads, or 0. */
static int64_t distance_of_call(const uint8_t *code)
{
	return (word_at(code) & 0x7c000000) == 0x14000000 ? (int32_t)(word_at(code) << 6) / 16 : 0;
}

static uint8_t may_load_number(const uint8_t *code)
{
	return (word_at(code) & 0x7fe00017) == 0x52800000;
}

#endif

/* The offset of the first such instruction within reach, or SIZE_MAX. */
static size_t find(const struct range *range, size_t from, size_t reach,
		   bool (*is_wanted)(const uint8_t *))
{
	for (size_t at = from; at < range->size && at - from < reach; at += STEP)
		if (is_wanted(range->start + at))
			return at;
	return SIZE_MAX;
}

/* Whether a function is called that does the work of syscall(). */
static bool calls_stub(const struct range *range, size_t from)
{
	for (size_t at = from; at < range->size && at - from < REACH; at += STEP) {
		const size_t target = at + (size_t)distance_of_call(range->start + at);

		if (target != at && find(range, find(range, target, REACH, passes_argument_on),
					 2 * REACH, enters_kernel) != SIZE_MAX)
			return true;
	}
	return false;
}

static bool loads_number(const uint8_t *code)
{
	return loaded_as_number(code) - 1 < MAX_CALL_NUMBER;
}

static void examine(const struct range *range, size_t at)
{
	const enum blocker direct = blocker_of_call(loaded_as_number(range->start + at));
	const enum blocker indirect = blocker_of_call(loaded_as_argument(range->start + at));

	if (direct &&
	    find(range, at, REACH, enters_kernel) < find(range, at + STEP, REACH, loads_number))
		found = direct;
	if (indirect && calls_stub(range, at))
		found = indirect;
}

static bool block_may_load_number(const uint8_t *code)
{
	uint8_t any = 0;

	for (size_t i = 0; i < BLOCK; i += STEP)
		any |= may_load_number(code + i);
	return any;
}

static void search(const struct range *range)
{
	for (size_t block = 0; block < range->size; block += BLOCK) {
		const size_t end = min_size(block + BLOCK, range->size);

		if (end - block == BLOCK && !block_may_load_number(range->start + block))
			continue;
		for (size_t at = block; at < end; at += STEP)
			examine(range, at);
	}
}

static NOINLINE bool search_if_mapped(const struct range *range)
{
	USER_ACCESS(search(range));
}

static void add_range(struct range range)
{
	const size_t count = range_count;

	for (size_t i = 0; i < count; i++)
		if (ranges[i].start == range.start && ranges[i].size == range.size &&
		    ranges[i].path_hash == range.path_hash)
			return;
	if (count == MAX_RANGES) {
		search_if_mapped(&range);
		return;
	}
	ranges[count] = range;
	range_count = count + 1;
}

void unseen_add_code(const struct elf_object *object, const char *path)
{
	for (size_t i = 0; i < object->segment_count; i++) {
		const Elf64_Phdr *segment = &object->segments[i];

		if (segment->p_type == PT_LOAD && segment->p_flags & PF_X &&
		    segment->p_filesz >= INSTRUCTION_SIZE)
			/* NOLINTNEXTLINE(performance-no-int-to-ptr): ELF has addresses as numbers.
			 */
			add_range((struct range){ (void *)(object->base + segment->p_vaddr),
						  segment->p_filesz - (INSTRUCTION_SIZE - 1),
						  elf_hash_name(path) });
	}
}

/* Threads that come at once each search, which is better than waiting for one that is stopped. */
enum blocker unseen_search_code(void)
{
	matters = true;
	for (size_t next; !found && (next = searched_count) < range_count;) {
		search_if_mapped(&ranges[next]);
		atomic_compare_exchange_strong(&searched_count, &next, next + 1);
	}
	return found;
}

enum blocker unseen_review_code(void)
{
	return matters ? unseen_search_code() : BLOCKER_NONE;
}

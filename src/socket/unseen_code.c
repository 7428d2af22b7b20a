/*
 * A system call that is made inline gives no notice, so the only warning is the code itself: the
 * instruction that loads the call's number, shortly before the one that enters the kernel.
 */
#include <string.h>

#include "base/sys.h"
#include "base/user_memory.h"
#include "socket/unseen.h"

/* How many bytes before the system call its number is looked for. */
#define REACH 48
#define MAX_RANGES 2048

struct range {
	const uint8_t *start;
	size_t size;
};

/* Only ever added to. The code of an object that was unloaded may be gone. */
static struct range ranges[MAX_RANGES];
static _Atomic size_t range_count, searched_count;
static _Atomic bool matters;
static _Atomic enum reason found;

/* The calls after which the kernel uses a socket, or reports on it, with no further call. */
static enum reason reason_of_call(uint32_t number)
{
	if (number == SYS_io_uring_setup)
		return REASON_IO_URING;
	return number == SYS_epoll_ctl || number == SYS_io_submit ? REASON_UNSEEN_CALLS
								  : REASON_NONE;
}

static uint32_t word_at(const uint8_t *code)
{
	uint32_t word;

	memcpy(&word, code, sizeof(word));
	return word;
}

#if defined(__x86_64__)

#define STEP 1

/* syscall */
static bool enters_kernel(const uint8_t *code)
{
	return code[0] == 0x0f && code[1] == 0x05;
}

/* mov $number, %eax, or the same for %rax */
static uint32_t number_loaded(const uint8_t *code)
{
	return code[0] == 0xb8 || code[0] == 0xc0 ? word_at(code + 1) : 0;
}

#else

#define STEP 4

/* svc #0 */
static bool enters_kernel(const uint8_t *code)
{
	return word_at(code) == 0xd4000001;
}

/* movz x8, #number, or the same for w8 */
static uint32_t number_loaded(const uint8_t *code)
{
	return (word_at(code) & 0x7fe0001f) == 0x52800008 ? word_at(code) >> 5 & 0xffff : 0;
}

#endif

/* Compilers turn this into vector instructions, so that a large program takes milliseconds. */
#define BLOCK 128

static bool block_enters_kernel(const uint8_t *code)
{
	uint8_t any = 0;

	for (size_t i = 0; i < BLOCK; i += STEP)
		any |= (uint8_t)(STEP == 1 ? (code[i] == 0x0f) & (code[i + 1] == 0x05)
					   : enters_kernel(code + i));
	return any;
}

static void search_before(const uint8_t *code, size_t call)
{
	for (size_t at = call - min_size(call, REACH); at + 4 <= call; at += STEP) {
		const enum reason reason = reason_of_call(number_loaded(code + at));

		if (reason)
			found = reason;
	}
}

static void search(const uint8_t *code, size_t size)
{
	for (size_t block = 0; block < size; block += BLOCK) {
		if (block + BLOCK < size && !block_enters_kernel(code + block))
			continue;
		for (size_t at = block; at < block + BLOCK && at + 1 + STEP / 2 < size; at += STEP)
			if (enters_kernel(code + at))
				search_before(code, at);
	}
}

static NOINLINE bool search_if_mapped(const struct range *range)
{
	USER_ACCESS(search(range->start, range->size));
}

static void add_range(struct range range)
{
	const size_t count = range_count;

	for (size_t i = 0; i < count; i++)
		if (ranges[i].start == range.start && ranges[i].size == range.size)
			return;
	if (count == MAX_RANGES) {
		search_if_mapped(&range);
		return;
	}
	ranges[count] = range;
	range_count = count + 1;
}

void unseen_add_code(const struct elf_object *object)
{
	for (size_t i = 0; i < object->segment_count; i++) {
		const Elf64_Phdr *segment = &object->segments[i];

		if (segment->p_type == PT_LOAD && segment->p_flags & PF_X)
			/* NOLINTNEXTLINE(performance-no-int-to-ptr): ELF has addresses as numbers.
			 */
			add_range((struct range){ (void *)(object->base + segment->p_vaddr),
						  segment->p_filesz });
	}
}

/* Threads that come at once each search, which is better than waiting for one that is stopped. */
enum reason unseen_search_code(void)
{
	matters = true;
	for (size_t next; !found && (next = searched_count) < range_count;) {
		search_if_mapped(&ranges[next]);
		atomic_compare_exchange_strong(&searched_count, &next, next + 1);
	}
	return found;
}

enum reason unseen_review_code(void)
{
	return matters ? unseen_search_code() : REASON_NONE;
}

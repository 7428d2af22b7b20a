#include "base/at_fork.h"

extern void (*const first_entry[])(void) __asm__("__start_at_fork");
extern void (*const entries_end[])(void) __asm__("__stop_at_fork");

void at_fork_run(void)
{
	for (void (*const *entry)(void) = first_entry; entry != entries_end; entry++)
		(*entry)();
}

#include <unistd.h>

#include "base/fd_thread.h"
#include "base/ownfd.h"
#include "harness/harness.h"

/* As when a signal handler closes, and the code that it interrupted holds the allocator's lock. */
TEST_IN_C(FdThread, CloseGoesAheadWhenTheCloserHoldsUpTheStart)
{
	int slot;

	CHECK_EQ(ownfd_open(&slot, MUST(dup(STDERR_FILENO))), 0);
	lock_take(&ownfd_lock);
	fd_thread_start(&slot);
	fd_thread_before_close();
	CHECK_EQ(fd_thread_state, FD_THREAD_STARTING);
	lock_drop(&ownfd_lock);
	fd_thread_attach();
	fd_thread_stop();
	CHECK_EQ(fd_thread_state, FD_THREAD_ABSENT);
}

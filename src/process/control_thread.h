/* The thread that control.thread asks for. reactor/control.h has what the others know of it. */
#pragma once

#include "config/config.h"
#include "reactor/control.h"

/* At start-up, before the program pins any thread. */
void control_thread_note_cpus(void);

/* The rest are for a thread that is inside. */

void control_thread_start(void);

static inline void control_thread_ensure(void)
{
	if (unlikely(config.control.thread) && !load_relaxed(&control_state.exists))
		control_thread_start();
}

/* Bracket a call that needs the process to have one thread, or that changes only its own. */
void control_thread_suspend(void);
void control_thread_resume(void);

#pragma once

#include <stddef.h>

/* Has the kernel put every queue pair of this process into the error state. Returns how many. */
size_t qp_fault_all(void);

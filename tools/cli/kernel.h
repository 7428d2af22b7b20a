/* What the kernel can do, by trying it: a distribution's version number says little. */
#pragma once

#include <stdbool.h>

/* Whether TCP_INFO has the byte counts of Linux 4.19, which an upgrade needs. */
bool kernel_counts_tcp_bytes(void);
/* Whether a memfd takes F_SEAL_FUTURE_WRITE, of Linux 5.1, which a group's ring needs. */
bool kernel_seals_writes(void);

/* System calls that syscall() leaves to other files. Each has libc's result and errno. */
#pragma once

#include <linux/aio_abi.h>
#include <stdint.h>

/* aio.c: io_submit. */
long aio_submit(aio_context_t context, long count, struct iocb **requests);
/* limit.c: any of the calls that get or set the limit of that resource. */
long limit_call(long number, int resource, long a, long b, long c, long d);

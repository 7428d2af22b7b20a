/* The switch in another process's copy of the library, which only a tracer may reach. */
#pragma once

#include "capture/format.h"

struct tracee {
	int fd; /* of its memory, or -1 */
	off_t address;
};

/* -ENODATA if it does not run Shunt, -EPROTO for another version, -EACCES, or -ESRCH. */
int tracee_open(struct tracee *tracee, int pid);
/* False once it has ended, or started another program. */
bool tracee_read(const struct tracee *tracee, struct capture_switch *copy);
bool tracee_switch_on(const struct tracee *tracee, const struct capture_request *request);
void tracee_close(struct tracee *tracee);

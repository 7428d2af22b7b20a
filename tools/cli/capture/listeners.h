/* The sockets to which processes send their rings: one in each of their network namespaces. */
#pragma once

#include "callers.h"
#include "capture/format.h"

struct listeners {
	struct capture_request request;
	struct callers callers;
	uint64_t *networks;
	size_t count;
};

/* Sees to it that the process can reach one, and says what it is to ask for. 0 or a negative errno.
 */
int listeners_invite(struct listeners *listeners, int pid, struct capture_request *request);
/* Whether the command that made such a request still listens where the process is. */
bool listeners_exist(int pid, uint64_t id);

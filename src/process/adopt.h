/* Takes in sockets that no wrapper saw being made: those inherited through exec or received. */
#pragma once

#include <sys/socket.h>

#include "process/file.h"

/* Looks at the descriptors that came with a message. The arguments are recvmsg's. */
void adopt_received(int carrier, struct msghdr *message, int flags);
/* A call made this descriptor from another process's. */
void adopt_descriptor(int fd);

/*
 * Calls visit() with the address of each descriptor in a message's SCM_RIGHTS, until it returns
 * false.
 */
bool message_visit_descriptors(struct msghdr *message, bool (*visit)(int *fd, void *context),
			       void *context);

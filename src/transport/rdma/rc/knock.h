/*
 * Soft-iWARP makes its TCP connection inside rdma_connect(), which a silent peer holds up for
 * minutes. A knock is a SYN, sent first to see that the port answers. It makes no connection: if
 * one ends before it was accepted, Soft-iWARP frees the listener under its user, and the peer's
 * kernel can crash. Its descriptor lies in the descriptor thread's table, and these calls are for
 * the worker.
 */
#pragma once

#include <sys/socket.h>

/* Returns the knock, or a negative errno. */
int knock_begin(const struct sockaddr_storage *from, const struct sockaddr_storage *to);
/* Returns 0 if the port has answered, even with a refusal; -EINPROGRESS; or -ECONNREFUSED. */
int knock_check(int knock);
/* Harmless if *knock is negative, as it is afterwards. */
void knock_end(int *knock);

/* The TCP sockets through which two shunt commands talk. */
#pragma once

#include "base/endpoint.h"

/* These two fail with -1 and a cause. `prepare` sets the socket's options before each attempt. */
int connection_dial(const char *host, uint16_t port, void (*prepare)(int fd), const char **why);
/* With a null address, on all of this host's. */
int connection_listen(const char *address, uint16_t port, const char **why);
/* Accepts from the listener, or connects to the peer if that is negative, and is patient. */
int connection_join(int listener, const struct endpoint *peer);
/* Sets TCP_NODELAY, and timeouts of half a minute. */
void connection_be_patient(int fd);
/* getsockname or getpeername. */
struct endpoint connection_end(int fd, int (*get)(int fd, __SOCKADDR_ARG address, socklen_t *size));

/* These return NULL, or what went wrong. */
const char *connection_transfer(int fd, void *buffer, size_t size, bool sends);
/* Sends, and then receives as much, which must fit the kernel's buffers. */
const char *connection_trade(int fd, const void *own, void *peers, size_t size);

/* setsockopt and getsockopt. Each does nothing on a descriptor that is not a TCP socket. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

/* Before setsockopt: 0, or the negative errno with which it has to fail. */
int tcp_option_check(int fd, int level, int name);
/* After the kernel has accepted it. */
void tcp_option_set(int fd, int level, int name);

/* Before getsockopt. Returns true if it has given the answer. */
bool tcp_option_answer(int fd, int level, int name, void *value, const socklen_t *size);
/* Corrects the kernel's answer. */
void tcp_option_complete(int fd, int level, int name, void *value, socklen_t size);

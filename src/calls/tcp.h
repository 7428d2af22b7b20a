/* The calls that change how a TCP socket may be served. They do nothing on other descriptors. */
#pragma once

#include "process/tcp_file.h"

void tcp_created(int fd);
void tcp_listening(int fd);
void tcp_accepted(int listener, int fd);
/* connect, or a send with MSG_FASTOPEN, succeeded or is in progress. `address` may be NULL. */
void tcp_connected(int fd, const struct sockaddr *address);
/* Before connect with AF_UNSPEC, which resets the connection. */
void tcp_disconnecting(int fd);
/* Returns true if the sending side is seen to, and must be left out of the real call. */
bool tcp_shutting_down(int fd, int how);
/* After a call that may have changed O_NONBLOCK, a timeout or the low-water mark. */
void tcp_settings_changed(int fd);
/* Seals those directions and keeps them on the kernel for that long. Returns false if not TCP. */
bool tcp_hold(int fd, uint32_t directions, enum blocker blocker, uint64_t duration);
/* See stream_hold_for_option(). */
void tcp_hold_for_option(int fd, uint32_t option);
/* See stream_expect_reports(). */
void tcp_expect_reports(int fd);
/* FIONREAD's answer, or a negative number if the kernel's own is right. */
int tcp_unread(int fd);
/* Whether bytes are waiting that only Shunt can read. */
bool tcp_has_ring_bytes(int fd);

/* Reading a TCP or UDP socket's error queue. */
#pragma once

#include <sys/socket.h>

/* As udp_receive_one() with MSG_ERRQUEUE. */
int errors_receive(int fd, struct mmsghdr *message, int flags);

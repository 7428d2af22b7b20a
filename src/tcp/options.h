/*
 * What a TCP socket's options mean for the rings. An option is known to be honoured there, or else
 * keeps the socket on the kernel.
 */
#pragma once

#include "stats/socket_option.h"

/* After the kernel has accepted a value for the option. */
bool options_need_kernel(int fd, int level, int name);

/*
 * The same for all that the kernel can be asked about, whoever set them; or only for those that
 * cannot wait for a few calls. Returns the id of the first that needs it, or 0.
 */
uint32_t options_find_obstacle(int fd, bool only_vital);

/* The most unread bytes that a ring may hold for the options to keep their meaning, or 0. */
unsigned int options_backlog_limit(int fd, bool chose_send_buffer);

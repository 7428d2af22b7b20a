/* Names the option behind the reason `socket_option`. An id of 0 stands for none. */
#pragma once

#include "base/kernel_compat.h"
#include "stats/reason.h"

#define SOCKET_OPTION_ID(level, name) \
	(UINT32_C(1) << 31 | (uint32_t)(level) << 16 | (uint16_t)(name))
#define SOCKET_OPTION_STAMPING SOCKET_OPTION_ID(SOL_SOCKET, SO_TIMESTAMPING_OLD)

/* Causes that are no one option of setsockopt. */
#define SOCKET_OPTION_ASYNC 1
#define SOCKET_OPTION_TIMEOUT 2	  /* a negative one, of the listener's */
#define SOCKET_OPTION_ELSEWHERE 3 /* another process set it, and it cannot be read back */

#define SOCKET_OPTION_TEXT_SIZE 32
#define SOCKET_OPTION_CAUSE_SIZE 80

/* One word: the option's name in C, or else "LEVEL/NUMBER". */
const char *socket_option_format(uint32_t id, char text[SOCKET_OPTION_TEXT_SIZE]);
/* As reason_cause(), with the option's name if that is what the reason is about. */
const char *socket_option_cause(enum reason reason, uint32_t id,
				char text[SOCKET_OPTION_CAUSE_SIZE]);

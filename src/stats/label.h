/* What a socket's counts are summed under, for the series by port and by group. */
#pragma once

#include "base/compiler.h"

enum label_groups {
	LABEL_NO_GROUP,
	LABEL_ONE_GROUP,
	LABEL_OTHER_GROUPS /* several, or one that there was no room for */
};

/* It has no padding, so it compares as memory. All zero until the socket's use is known. */
struct stats_label {
	uint8_t group[16]; /* as in struct endpoint; zero unless there is just one */
	uint16_t port;	   /* the server's, in network byte order. 0 stands for all others */
	uint8_t protocol;
	uint8_t groups; /* enum label_groups */
};

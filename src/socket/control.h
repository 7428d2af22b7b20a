/* A message's control data, read and laid out as the kernel does. */
#pragma once

#include <netinet/in.h>

#include "base/compiler.h"

struct control {
	struct msghdr *message;
	size_t used, room;
};

/* Appends one for the program. One that does not fit is cut short, as long as its header does. */
void control_put(struct control *control, int level, int type, const void *value, size_t size);

struct control_item {
	int level, type;
	size_t size;
	union {
		uint8_t byte;
		uint16_t half;
		int number;
		struct in_pktinfo v4;
		struct in6_pktinfo v6;
	};
};

/*
 * Reads the one at *offset of those that the program sends, and moves on. Returns 1, or 0 at the
 * end, or -1 for what the kernel might refuse.
 */
int control_next(const struct msghdr *message, size_t *offset, struct control_item *item);

/* False if the name's memory is bad. */
bool message_set_name(struct msghdr *message, const void *name, socklen_t size);

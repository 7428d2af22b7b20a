/* A socket that sends one flow's queued datagrams to the kernel socket, as their true source. */
#pragma once

#include "udp/internal.h"

struct resender {
	struct arrival arrival;
	int fd; /* negative if there is no means */
	bool raw, owned;
};

/* With the sink lock. Each call but the first closes what it had. */
void resender_aim(struct resender *resender, const struct dgram *dgram,
		  const struct dgram_ring *ring, const struct arrival *arrival);
bool resender_send(const struct resender *resender, const struct queued *queued);
void resender_close(struct resender *resender);

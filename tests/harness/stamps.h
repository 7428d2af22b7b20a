/* Timestamps as a program reads them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <time.h>

/* The first of these needs the header above. */
#include <linux/errqueue.h>
#include <linux/net_tstamp.h>

#define STAMPS_SENT (SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE)
#define STAMPS_KEYED (STAMPS_SENT | SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY)

struct stamp {
	uint64_t time;
	uint32_t type, key;
	int level; /* of the extended error */
	size_t size;
	uint8_t packet[70000];
};

uint64_t stamp_now(void);
/* The time in the first control message that has one, or 0. */
uint64_t stamp_of_message(struct msghdr *message);
/* The error queue's next entry, which must be a stamp. NULL if there is none. Valid until the next.
 */
const struct stamp *stamp_try_read(int fd);
/* Waits in poll for it, and checks that it has that type and key. */
const struct stamp *stamp_read(int fd, uint32_t type, uint32_t key);

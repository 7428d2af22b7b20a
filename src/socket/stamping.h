/* Which timestamps a socket has asked for, and the control messages that carry them. */
#pragma once

#include <linux/net_tstamp.h>

#include "socket/control.h"

/* Newer than some systems' headers. */
#define STAMPING_ID_TCP (1U << 16)
#define STAMPING_RX_FILTER (1U << 17)

#define STAMPING_TX_SOFTWARE                                                   \
	((uint32_t)(SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_TX_SOFTWARE | \
		    SOF_TIMESTAMPING_TX_ACK))
/* Only a device or the kernel's own packets can give these, or they are of a later kernel. */
#define STAMPING_TX_KERNEL (SOF_TIMESTAMPING_TX_HARDWARE | ~0U << 18)

struct stamping {
	uint32_t flags;	  /* SO_TIMESTAMPING */
	bool micro, nano; /* SO_TIMESTAMP, SO_TIMESTAMPNS */
	bool is_new;	  /* the last to be set was a _NEW form */
};

bool stamping_is_option(int level, int name);
/* `name` is the option that was just set, or 0. */
void stamping_read(struct stamping *stamping, int fd, int name);
/* For something received at that time, and at that one by the device's clock unless it is 0. */
void stamping_put(const struct stamping *stamping, struct control *control, uint64_t time,
		  uint64_t device_time);

static inline bool stamping_is_on(const struct stamping *stamping)
{
	return stamping->flags || stamping->micro || stamping->nano;
}

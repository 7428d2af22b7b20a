/* Which timestamps a socket has asked for, and the control messages that carry them. */
#pragma once

#include <time.h>

/* The first of these needs the header above. */
#include <linux/errqueue.h>
#include <linux/net_tstamp.h>

#include "socket/control.h"

/* Newer than some systems' headers. */
#define STAMPING_ID_TCP (1U << 16)
#define STAMPING_RX_FILTER (1U << 17)
#define STAMPING_KEY_MESSAGE 81 /* SCM_TS_OPT_ID */

#define STAMPING_TX_SOFTWARE                                                   \
	((uint32_t)(SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_TX_SOFTWARE | \
		    SOF_TIMESTAMPING_TX_ACK))
#define STAMPING_TX_DATAGRAM                                                   \
	((uint32_t)(SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_TX_SOFTWARE | \
		    SOF_TIMESTAMPING_TX_HARDWARE))
#define STAMPING_HARDWARE ((uint32_t)(SOF_TIMESTAMPING_TX_HARDWARE | SOF_TIMESTAMPING_RX_HARDWARE))

struct stamping {
	uint32_t flags;	  /* SO_TIMESTAMPING */
	bool micro, nano; /* SO_TIMESTAMP, SO_TIMESTAMPNS */
	bool is_new;	  /* the last to be set was a _NEW form */
};

/* The stamps that one send asks for. */
struct stamp_request {
	uint32_t flags, key;
	bool names_key;
};

/* When received bytes came, in ns, or 0. */
struct arrival_time {
	uint64_t software, device;
};

/* Returns false for any other control message, or one that the kernel might refuse. */
bool stamp_request_take(struct stamp_request *request, const struct control_item *item);
/* Takes all of a send's control data. Returns whether there is nothing else in it. */
bool stamp_request_read(struct stamp_request *request, const struct msghdr *message);
/* From the control data that the kernel gave to Shunt. Times that are not there are left alone. */
void arrival_time_read(struct arrival_time *time, struct msghdr *message);

/* Whether it wants reports that only the kernel's own packets have, or those of a later kernel. */
bool stamping_needs_kernel(const struct stamping *stamping);
/* Sets the same options on another socket. */
void stamping_apply(const struct stamping *stamping, int fd);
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

#include "transport/shm/route_news.h"

#include <errno.h>
#include <linux/rtnetlink.h>
#include <sys/epoll.h>

#include "base/netlink.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "reactor/reactor.h"

#define MAX_MESSAGES 256

_Atomic uint32_t route_news_count;

static int listener = -1;

static void hear(struct reactor_fd *entry, uint32_t events)
{
	(void)entry, (void)events;
	route_news_count++;
	for (int turn = 0; turn < MAX_MESSAGES; turn++)
		if (sys_call(SYS_recvfrom, listener, NULL, 0, MSG_DONTWAIT, NULL, NULL) == -EAGAIN)
			return;
}

static struct reactor_fd entry;

int route_news_start(void)
{
	const struct sockaddr_nl groups = {
		.nl_family = AF_NETLINK,
		.nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE |
			     RTMGRP_IPV4_RULE | RTMGRP_IPV6_IFADDR | RTMGRP_IPV6_ROUTE,
	};
	int error;

	if (listener >= 0)
		return 0;
	entry = (struct reactor_fd){ &listener, EPOLLIN, hear };
	error = ownfd_open(&listener, netlink_open(NETLINK_ROUTE));
	if (!error)
		error = (int)sys_call(SYS_bind, listener, &groups, sizeof(groups));
	if (!error)
		error = reactor_add(&entry);
	if (error)
		ownfd_close(&listener);
	return error;
}

void route_news_stop(void)
{
	if (listener < 0)
		return;
	reactor_remove(&entry);
	ownfd_close(&listener);
}

/* What on_fallback does for a socket's own reasons, and for a group's. */
#include <arpa/inet.h>
#include <stdio.h>
#include <sys/mman.h>

#include "udp/group.h"

#define LOG_FD 201

static void set_up(const char *action)
{
	char settings[256];

	snprintf(settings, sizeof(settings),
		 "log = { file = \"/proc/self/fd/%d\"; }; rdma = { peers = \"198.51.100.77\"; };\n"
		 "rules = ({ protocol = \"udp\"; on_fallback = \"%s\"; });\n",
		 LOG_FD, action);
	group_set_up(settings);
	MUST(dup2(MUST(memfd_create("log", 0)), LOG_FD));
}

static int count_lines(int fd, const char *reason)
{
	char text[8192] = "", start[32];
	int count = 0;

	MUST(pread(LOG_FD, text, sizeof(text) - 1, 0));
	snprintf(start, sizeof(start), "fd %d ", fd);
	for (char *rest = text, *line; (line = strsep(&rest, "\n"));)
		count += strstr(line, start) && strstr(line, reason);
	return count;
}

/* Returns the socket whose call failed, or -1 on the kernel, where none does. */
static int exchange_until_failure(struct pair *pair)
{
	char byte;

	for (int i = 0; test_has_shunt() || i < 20; i++) {
		if (sendto(pair->sender, "x", 1, 0, &pair->to.any, pair->to.size) < 0)
			return errno == ENOLINK ? pair->sender : -errno;
		if (recv(pair->receiver, &byte, 1, 0) < 0)
			return errno == ENOLINK ? pair->receiver : -errno;
		usleep(2000);
	}
	return -1;
}

static struct pair with_option(bool of_group, bool of_sender)
{
	const struct pair pair =
		of_group ? group_open(NET_IPV4, 1 + of_sender) : pair_open(NET_IPV4);

	net_set_option(pair.receiver, SOL_IP, IP_MULTICAST_ALL, 0);
	if (of_sender)
		net_set_option(pair.sender, SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);
	else
		net_set_option(pair.receiver, SOL_IP, IP_RECVFRAGSIZE, 1);
	return pair;
}

TEST_IN_C(ShmOnFallback, AnOptionIsLoggedOnce)
{
	set_up("log");
	for (int form = 0; form < 4; form++) {
		struct pair pair = with_option(form & 2, form & 1);
		const int fd = form & 1 ? pair.sender : pair.receiver;

		pair_exchange_slow(&pair);
		pair_exchange_slow(&pair);
		CHECK_EQ(count_lines(fd, "socket_option"), test_has_shunt());
	}
}

TEST_IN_C(ShmOnFallback, AnOptionFailsTheCallsOfItsOwnSocket)
{
	set_up("fail");
	for (int form = 0; form < 4; form++) {
		struct pair pair = with_option(form & 2, form & 1);

		CHECK_EQ(exchange_until_failure(&pair), !test_has_shunt() ? -1
							: form & 1	  ? pair.sender
									  : pair.receiver);
		pair_close(&pair);
	}
}

TEST_IN_C(ShmOnFallback, AGroupThatNoFastPathServesFailsItsSender)
{
	struct pair feed;

	set_up("fail");
	feed = group_open(NET_IPV4, 1);
	group_make_fast(&feed, 1);
	net_set_option(feed.sender, SOL_IP, IP_MULTICAST_LOOP, 0);
	for (int i = 0; (test_has_shunt() || i < 20) &&
			sendto(feed.sender, "x", 1, 0, &feed.to.any, feed.to.size) == 1;
	     i++)
		usleep(2000);
	CHECK(!test_has_shunt() || errno == ENOLINK);
	CHECK_EQ(count_lines(feed.sender, "multicast"), test_has_shunt());
}

/* A source that is none of this host's addresses stands for another host. */
TEST_IN_C(ShmOnFallback, AGroupFromAnotherHostWithNoRuleFailsItsMember)
{
	struct sockaddr_in stranger = { AF_INET, 0, { inet_addr("198.51.100.77") }, { 0 } };
	const struct in_addr interface = { inet_addr(NET_INTERFACE_IPV4) };
	const int on = 1;
	struct pair feed;

	set_up("fail");
	feed = group_open(NET_IPV4, 1);
	feed.sender = (int)KERNEL_CALL(SYS_socket, AF_INET, SOCK_DGRAM, 0);
	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, feed.sender, SOL_IP, IP_TRANSPARENT, &on, sizeof(on)),
		 0);
	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, feed.sender, SOL_IP, IP_MULTICAST_IF, &interface,
			     sizeof(interface)),
		 0);
	CHECK_EQ(KERNEL_CALL(SYS_bind, feed.sender, &stranger, sizeof(stranger)), 0);
	for (int i = 0; test_has_shunt() || i < 20; i++) {
		char byte;

		pair_send_plainly(&feed, 1);
		if (recv(feed.receiver, &byte, 1, 0) < 0)
			break;
		usleep(2000);
	}
	CHECK(!test_has_shunt() || errno == ENOLINK);
	CHECK_EQ(count_lines(feed.receiver, "multicast"), test_has_shunt());
}

TEST_IN_C(ShmOnFallback, APlainSenderFailsNoRead)
{
	struct pair feed;

	set_up("fail");
	feed = group_open(NET_IPV4, 1);
	for (int i = 0; i < 100; i++) {
		pair_send_plainly(&feed, SMALL);
		pair_receive(&feed, SMALL);
		usleep(15000);
	}
}

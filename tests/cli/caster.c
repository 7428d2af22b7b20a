/*
 * The application in the command tests of UDP. Its arguments are steps, run in order on one socket.
 * The first address decides the family.
 *
 *   bind ADDRESS PORT          with SO_REUSEADDR
 *   join GROUP INTERFACE, leave GROUP INTERFACE
 *   to ADDRESS PORT            where the next datagrams go
 *   via INTERFACE              after `to`: the way for groups
 *   option LEVEL NAME VALUE    set an integer option
 *   send COUNT                 one a millisecond
 *   cast FILE                  the same until the file exists
 *   burst COUNT                large ones, with no pause
 *   receive COUNT, hear        that many, or until it is killed
 *   listen FILE                the same until the file exists
 *   open                       go on with a new socket
 *   touch FILE, await FILE, close
 */
#include <fcntl.h>
#include <net/if.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/harness.h"

#define SMALL 64
/* So that a sender whose case has died does not go on for ever. */
#define MOST_CAST 200000

static char **next_word;
static int fd = -1;
static struct net_address target;
static char bytes[1400];

static const char *word(void)
{
	CHECK(*next_word);
	return *next_word++;
}

static int number(void)
{
	return (int)strtol(word(), NULL, 10);
}

static struct net_address address(bool has_port)
{
	const struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM };
	const char *host = word();
	struct net_address result = { 0 };
	struct addrinfo *found;

	CHECK_EQ(getaddrinfo(host, has_port ? word() : NULL, &hints, &found), 0);
	result.size = found->ai_addrlen;
	memcpy(&result.storage, found->ai_addr, result.size);
	freeaddrinfo(found);
	if (fd < 0)
		fd = MUST(socket(result.any.sa_family, SOCK_DGRAM, 0));
	return result;
}

static void set_membership(int name)
{
	struct group_req request = { .gr_group = address(false).storage };

	request.gr_interface = if_nametoindex(word());
	MUST(setsockopt(fd, request.gr_group.ss_family == AF_INET ? SOL_IP : SOL_IPV6, name,
			&request, sizeof(request)));
}

static void set_interface(void)
{
	const struct ip_mreqn way = { .imr_ifindex = (int)if_nametoindex(word()) };

	if (target.any.sa_family == AF_INET)
		MUST(setsockopt(fd, SOL_IP, IP_MULTICAST_IF, &way, sizeof(way)));
	else
		net_set_option(fd, SOL_IPV6, IPV6_MULTICAST_IF, way.imr_ifindex);
}

static bool run_socket_step(const char *step)
{
	if (!strcmp(step, "bind")) {
		const struct net_address local = address(true);

		net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
		MUST(bind(fd, &local.any, local.size));
	} else if (!strcmp(step, "join") || !strcmp(step, "leave")) {
		set_membership(*step == 'j' ? MCAST_JOIN_GROUP : MCAST_LEAVE_GROUP);
	} else if (!strcmp(step, "to")) {
		target = address(true);
	} else if (!strcmp(step, "via")) {
		set_interface();
	} else if (!strcmp(step, "option")) {
		const int level = number(), name = number();

		net_set_option(fd, level, name, number());
	} else if (!strcmp(step, "open")) {
		fd = -1;
	} else if (!strcmp(step, "close")) {
		MUST(close(fd));
		fd = -1;
	} else {
		return false;
	}
	return true;
}

static void send_one(size_t size, useconds_t pause)
{
	CHECK_EQ(MUST(sendto(fd, bytes, size, 0, &target.any, target.size)), size);
	/* Each is unlike the one before. */
	for (size_t i = 0; i < sizeof(int) && !++bytes[i]; i++)
		continue;
	if (pause)
		usleep(pause);
}

static void run_other_step(const char *step)
{
	if (!strcmp(step, "send")) {
		for (int count = number(); count; count--)
			send_one(SMALL, 1000);
	} else if (!strcmp(step, "cast")) {
		const char *file = word();

		for (int count = 0; count < MOST_CAST && access(file, F_OK); count++)
			send_one(SMALL, 1000);
	} else if (!strcmp(step, "burst")) {
		for (int count = number(); count; count--)
			send_one(sizeof(bytes), 0);
	} else if (!strcmp(step, "receive") || !strcmp(step, "hear")) {
		for (int count = *step == 'r' ? number() : INT32_MAX; count; count--)
			MUST(recv(fd, bytes, sizeof(bytes), 0));
	} else if (!strcmp(step, "listen")) {
		for (const char *file = word(); access(file, F_OK);)
			MUST(recv(fd, bytes, sizeof(bytes), 0));
	} else if (!strcmp(step, "touch")) {
		close(MUST(creat(word(), 0644)));
	} else if (!strcmp(step, "await")) {
		/* AWAIT would remark on a long wait, and a script's stderr is checked. */
		for (const char *file = word(); access(file, F_OK);)
			usleep(2000);
	} else {
		CASE_FAIL("no step is named '%s'", step);
	}
}

int main(int argc, char **argv)
{
	CHECK(argc > 1);
	for (next_word = argv + 1; *next_word;) {
		const char *step = word();

		if (!run_socket_step(step))
			run_other_step(step);
	}
	return EXIT_SUCCESS;
}

/*
 * Holds both ends of one flow, and prints the path that it settles on.
 *
 *   flow tcp|udp|[late-]connected|[late-]replies FROM:PORT TO:PORT [BOUND]
 *
 * `connected` is UDP from a connected socket, and `replies` is UDP to one; with `late-` it connects
 * once the flow has settled. The receiver is bound to TO, or to BOUND and TO's port, and joins TO
 * if that is a group. FROM's port may be 0. The result is "shm"; or "sender" or "receiver", for the
 * end that a rule keeps on the kernel; or else the reasons of both.
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/harness.h"

static struct sockaddr_in parse(char *text)
{
	struct sockaddr_in address = { .sin_family = AF_INET };

	CHECK_EQ(inet_pton(AF_INET, strsep(&text, ":"), &address.sin_addr), 1);
	address.sin_port = text ? htons((uint16_t)strtoul(text, NULL, 10)) : 0;
	return address;
}

static int open_at(int type, const struct sockaddr_in *address)
{
	const int fd = net_socket(NET_IPV4, type);

	if (type == SOCK_STREAM)
		net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	MUST(bind(fd, (const struct sockaddr *)address, sizeof(*address)));
	return fd;
}

static void connect_to(int fd, const struct sockaddr_in *address)
{
	MUST(connect(fd, (const struct sockaddr *)address, sizeof(*address)));
}

static void pass_byte(int sender, int receiver, const struct sockaddr_in *to)
{
	char byte;

	CHECK_EQ(sendto(sender, "x", 1, 0, (const struct sockaddr *)to, to ? sizeof(*to) : 0), 1);
	CHECK_EQ(recv(receiver, &byte, 1, 0), 1);
}

static const char *outcome(int sender, int receiver)
{
	if (status_of(sender).send_path == SHUNT_PATH_SHM)
		return "shm";
	if (!strcmp(status_of(sender).reason, "rule"))
		return "sender";
	return strcmp(status_of(receiver).reason, "rule") ? NULL : "receiver";
}

/* Goes some rounds past the first outcome, so that the slower end has one too. */
static const char *settle(int sender, int receiver, const struct sockaddr_in *to, int type)
{
	const char *result = NULL;

	for (int round = 0, settled = 0; round < 3000 && settled < 20; round++) {
		pass_byte(sender, receiver, to);
		if (type == SOCK_STREAM)
			pass_byte(receiver, sender, NULL);
		result = outcome(sender, receiver);
		settled += result != NULL;
		usleep(1000);
	}
	return result;
}

int main(int argc, char **argv)
{
	struct sockaddr_in from, to, bound;
	int type, sender, receiver;
	const char *result;
	bool is_connected;

	CHECK(argc == 4 || argc == 5);
	type = strcmp(argv[1], "tcp") ? SOCK_DGRAM : SOCK_STREAM;
	is_connected = type == SOCK_STREAM || strstr(argv[1], "connected");
	from = parse(argv[2]);
	bound = to = parse(argv[3]);
	if (argv[4])
		bound.sin_addr = parse(argv[4]).sin_addr;
	sender = open_at(type, &from);
	receiver = open_at(type, &bound);
	if (IN_MULTICAST(ntohl(to.sin_addr.s_addr))) {
		const struct ip_mreq membership = { to.sin_addr, from.sin_addr };

		MUST(setsockopt(receiver, SOL_IP, IP_ADD_MEMBERSHIP, &membership,
				sizeof(membership)));
	}
	if (type == SOCK_STREAM)
		MUST(listen(receiver, 1));
	if (strstr(argv[1], "late-"))
		CHECK(settle(sender, receiver, &to, type));
	if (is_connected)
		connect_to(sender, &to);
	if (type == SOCK_STREAM)
		receiver = net_accept(receiver);
	if (strstr(argv[1], "replies"))
		connect_to(receiver, &from);
	result = settle(sender, receiver, is_connected ? NULL : &to, type);
	if (result)
		puts(result);
	else
		printf("%s/%s\n", status_of(sender).reason, status_of(receiver).reason);
	/* A reset leaves no TIME_WAIT, so the next run can have the same ports. */
	MUST(setsockopt(sender, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 },
			sizeof(struct linger)));
	MUST(close(sender));
	return EXIT_SUCCESS;
}

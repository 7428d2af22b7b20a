/* Who may read a group's memory on one host, and who may write to it. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "transport/shm/group.h"
#include "udp/group.h"

TEST_IN_C(ShmGroupGuard, AMemberCannotWriteToTheRing)
{
	FILE *maps;
	char line[512], path[80], *rest;
	int count = 0;

	group_set_up(NULL);
	group_open_fast(NET_IPV4);
	maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof(line), maps)) {
		const uintptr_t start = strtoul(line, &rest, 16), end = strtoul(rest + 1, NULL, 16);
		int fd;

		if (!strstr(line, " r--s ") || !strstr(line, "memfd:shunt-link"))
			continue;
		count++;
		/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
		CHECK_FAILS(mprotect((void *)start, end - start, PROT_READ | PROT_WRITE), EACCES);
		snprintf(path, sizeof(path), "/proc/self/map_files/%lx-%lx", start, end);
		fd = open(path, O_RDWR);
		CHECK_FAILS(fd < 0 ? fd : write(fd, "x", 1), EPERM);
	}
	fclose(maps);
	CHECK_EQ(count, test_has_shunt());
}

static struct endpoint endpoint_from(const struct net_address *address, uint16_t port)
{
	struct endpoint endpoint = { { [10] = 0xff, 0xff }, htons(port) };

	memcpy(endpoint.address + 12, &((const struct sockaddr_in *)&address->storage)->sin_addr,
	       4);
	return endpoint;
}

/* Calls the feed's publisher in that socket's name. */
static bool is_admitted(struct pair *feed, int socket_fd, uid_t user)
{
	const struct net_address source = group_source(NET_IPV4);
	const struct endpoint group = endpoint_from(&feed->to, GROUP_PORT),
			      sender = endpoint_from(&source, net_port(feed->sender));
	const struct name name = name_of_publisher(&group, &sender);
	const int fd = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
	struct group_greeting greeting = { 0 };
	ssize_t size;

	MUST(getsockopt(socket_fd, SOL_SOCKET, SO_COOKIE, &greeting.cookie,
			&(socklen_t){ sizeof(uint64_t) }));
	MUST(seteuid(user));
	MUST(connect(fd, (const struct sockaddr *)&name.address, name.size));
	MUST(seteuid(0));
	CHECK_EQ(write(fd, &greeting, sizeof(greeting)), sizeof(greeting));
	while ((size = recv(fd, &greeting, sizeof(greeting), MSG_DONTWAIT)) < 0) {
		pair_send(feed, SMALL);
		recv(feed->receiver, NULL, 0, MSG_DONTWAIT);
		usleep(100);
	}
	feed->received = feed->sent;
	close(fd);
	return size;
}

static int bind_to(struct net_address address)
{
	const int fd = MUST(socket(address.any.sa_family, SOCK_DGRAM, 0));

	net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (address.any.sa_family == AF_INET6)
		net_set_option(fd, SOL_IPV6, IPV6_V6ONLY, 1);
	MUST(bind(fd, &address.any, address.size));
	return fd;
}

TEST_IN_C(ShmGroupGuard, OnlyTheOwnerOfASocketThatTheKernelWouldDeliverToIsAdmitted)
{
	const struct net_address elsewhere = net_address_for(NET_IPV4, 9);
	struct pair feed;
	int fd;

	process_require_root();
	group_set_up(NULL);
	feed = group_open_fast(NET_IPV4);
	if (!test_has_shunt())
		return;
	CHECK(is_admitted(&feed, bind_to(feed.to), 0));
	CHECK(!is_admitted(&feed, feed.receiver, NOBODY));
	CHECK(!is_admitted(&feed, bind_to(address_any(NET_IPV4, GROUP_PORT + 1)), 0));
	CHECK(!is_admitted(&feed, bind_to(group_address(NET_IPV4, 2)), 0));
	CHECK(!is_admitted(&feed, bind_to(net_address_for(NET_IPV4, GROUP_PORT)), 0));
	CHECK(!is_admitted(&feed, bind_to(address_any(NET_IPV6, GROUP_PORT)), 0));
	fd = bind_to(feed.to);
	MUST(connect(fd, &elsewhere.any, elsewhere.size));
	CHECK(!is_admitted(&feed, fd, 0));
	fd = bind_to(feed.to);
	MUST(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", 2));
	CHECK(!is_admitted(&feed, fd, 0));
	pair_exchange_fast(&feed, SMALL);
}

static int bind_as(uid_t user, struct net_address address)
{
	int fd;

	MUST(seteuid(user));
	fd = bind_to(address);
	MUST(seteuid(0));
	return fd;
}

TEST_IN_C(ShmGroupGuard, AnotherUserIsAdmittedOnlyWhereTheFirewallLetsTheGroupIn)
{
	struct pair feeds[2];
	int fds[3];

	process_require_root();
	group_set_up(NULL);
	group_block("ip daddr 239.1.0.2");
	for (int i = 0; i < 2; i++)
		fds[i] = bind_as(NOBODY, group_address(NET_IPV4, i + 1));
	fds[2] = bind_as(NOBODY, group_address(NET_IPV4, 2));
	feeds[0] = group_open_fast(NET_IPV4);
	feeds[1] = group_open(NET_IPV4, 2);
	for (int i = 0; i < 50; i++, usleep(1000))
		pair_send(&feeds[1], SMALL);
	if (!test_has_shunt())
		return;
	CHECK(is_admitted(&feeds[0], fds[0], NOBODY));
	CHECK(!is_admitted(&feeds[1], fds[1], NOBODY));
	/* It cannot escape the test by keeping the port to itself. */
	net_set_option(fds[2], SOL_SOCKET, SO_REUSEADDR, 0);
	CHECK(!is_admitted(&feeds[1], fds[2], NOBODY));
}

static int count_sockets_on_port(void)
{
	FILE *file = fopen("/proc/self/net/udp", "r");
	char line[256], local[32];
	int count = 0;

	while (fgets(line, sizeof(line), file))
		count += sscanf(line, "%*s %*[0-9A-F]:%31s", local) == 1 &&
			 strtoul(local, NULL, 16) == GROUP_PORT;
	fclose(file);
	return count;
}

TEST_IN_C(ShmGroupGuard, AnotherUsersMemberGoesFastAndNoProbeOutlastsASend)
{
	_Atomic uint64_t *read = shared_alloc(sizeof(*read));
	struct pair feed;
	pid_t member;

	process_require_root();
	group_set_up(NULL);
	feed = (struct pair){ .sender = net_socket(NET_IPV4, SOCK_DGRAM),
			      .to = group_address(NET_IPV4, 1) };
	member = MUST(fork());
	if (!member) {
		close(feed.sender);
		MUST(setuid(NOBODY));
		feed = group_join(&feed);
		for (*read = 1; test_has_shunt() && !status_of(feed.receiver).fast_bytes_received;
		     ++*read)
			pair_receive(&feed, SMALL);
		*read = UINT64_MAX;
		pause();
	}
	for (;; usleep(1500)) {
		AWAIT(*read > feed.sent);
		if (*read == UINT64_MAX)
			break;
		pair_send(&feed, SMALL);
		CHECK_EQ(count_sockets_on_port(), 1);
	}
	kill(member, SIGKILL);
	CHECK_EQ(child_wait(member), -SIGKILL);
}

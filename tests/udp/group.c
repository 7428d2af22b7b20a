#include "udp/group.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define RULES_FD 200

void group_set_up(const char *rules)
{
	if (rules) {
		const int fd = MUST(memfd_create("rules", 0));

		CHECK_EQ(write(fd, rules, strlen(rules)), strlen(rules));
		MUST(dup2(fd, RULES_FD));
		close(fd);
		case_restart_with("SHUNT_CONFIG=/proc/self/fd/200", NULL);
	}
	net_enter_namespace();
	net_add_interface();
}

void group_block(const char *match)
{
	char command[200];

	snprintf(command, sizeof(command),
		 "LD_PRELOAD= PATH=$PATH:/usr/sbin nft 'table ip t { chain c { "
		 "type filter hook input priority 0; %s drop; }; }'",
		 match);
	if (system(command))
		case_skip("no nftables");
}

static struct net_address parse(enum net_family family, const char *ipv4, const char *ipv6,
				uint16_t port)
{
	struct net_address address = address_any(family == NET_IPV6 ? NET_IPV6 : NET_IPV4, port);

	if (family == NET_IPV6)
		inet_pton(AF_INET6, ipv6, &((struct sockaddr_in6 *)&address.storage)->sin6_addr);
	else
		inet_pton(AF_INET, ipv4, &((struct sockaddr_in *)&address.storage)->sin_addr);
	return address;
}

struct net_address group_address(enum net_family family, int number)
{
	char ipv4[32], ipv6[32];

	snprintf(ipv4, sizeof(ipv4), "239.1.0.%d", number);
	snprintf(ipv6, sizeof(ipv6), "ff15::%d", number);
	return parse(family, ipv4, ipv6, GROUP_PORT);
}

struct net_address group_source(enum net_family family)
{
	return parse(family, NET_INTERFACE_IPV4, NET_INTERFACE_IPV6, 0);
}

int group_socket(enum net_family family)
{
	const struct net_address any = address_any(family, GROUP_PORT);
	const int fd = net_socket(family, SOCK_DGRAM | SOCK_CLOEXEC);

	net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	MUST(bind(fd, &any.any, any.size));
	return fd;
}

static int level_of(const struct net_address *group)
{
	return group->any.sa_family == AF_INET ? SOL_IP : SOL_IPV6;
}

void group_set(int fd, int name, const struct net_address *group, const struct net_address *source)
{
	struct group_source_req request = { .gsr_interface = if_nametoindex(NET_INTERFACE),
					    .gsr_group = group->storage };

	if (source)
		request.gsr_source = source->storage;
	MUST(setsockopt(fd, level_of(group), name, &request,
			source ? sizeof(request) : sizeof(struct group_req)));
}

struct pair group_join(const struct pair *feed)
{
	struct pair member = *feed;

	member.receiver = group_socket(feed->family);
	member.received = feed->sent;
	group_set(member.receiver, MCAST_JOIN_GROUP, &feed->to, NULL);
	return member;
}

struct pair group_open(enum net_family family, int number)
{
	return group_join(&(struct pair){ .sender = net_socket(family, SOCK_DGRAM | SOCK_CLOEXEC),
					  .family = family,
					  .to = group_address(family, number) });
}

struct pair group_join_plainly(const struct pair *feed)
{
	const struct net_address any = address_any(feed->family, GROUP_PORT);
	const struct group_req request = { if_nametoindex(NET_INTERFACE), feed->to.storage };
	struct pair member = *feed;
	const int fd = (int)KERNEL_CALL(SYS_socket, any.any.sa_family, SOCK_DGRAM, 0), on = 1;

	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), 0);
	CHECK_EQ(KERNEL_CALL(SYS_bind, fd, &any.any, any.size), 0);
	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, fd, level_of(&feed->to), MCAST_JOIN_GROUP, &request,
			     sizeof(request)),
		 0);
	member.receiver = fd;
	member.received = feed->sent;
	return member;
}

void group_receive_plainly(struct pair *member, size_t size)
{
	static uint8_t bytes[LARGEST];

	CHECK_EQ(KERNEL_CALL(SYS_read, member->receiver, bytes, sizeof(bytes)), size);
	pattern_check(bytes, size, member->received++, 0);
}

void group_make_fast(struct pair *members, size_t count)
{
	size_t fast;

	do {
		fast = 0;
		pair_send(members, SMALL);
		for (size_t i = 0; i < count; i++) {
			const uint64_t before = status_of(members[i].receiver).fast_bytes_received;

			pair_receive(&members[i], SMALL);
			fast += status_of(members[i].receiver).fast_bytes_received != before;
		}
		usleep(300);
	} while (test_has_shunt() && fast < count);
}

struct pair group_open_fast(enum net_family family)
{
	struct pair feed = group_open(family, 1);

	group_make_fast(&feed, 1);
	return feed;
}

void group_omit_copies(struct pair *members, size_t count)
{
	uint64_t before;

	do {
		before = group_kernel_sends();
		group_make_fast(members, count);
	} while (test_has_shunt() && group_kernel_sends() != before);
}

void group_catch_up(struct pair *member, uint64_t end)
{
	while (member->received < end)
		pair_receive(member, SMALL);
}

void group_receive_fast(struct pair *member, size_t size)
{
	pair_receive_by(member, size, test_has_shunt());
}

uint64_t group_kernel_sends(void)
{
	FILE *file = fopen("/proc/self/net/snmp", "r");
	char line[1024], *field = NULL;

	CHECK(file);
	while (!field && fgets(line, sizeof(line), file))
		if (!strncmp(line, "Udp: ", 5) && line[5] != 'I')
			field = line + 5;
	fclose(file);
	CHECK(field);
	for (int skipped = 0; skipped < 3; skipped++)
		field = strchr(field, ' ') + 1;
	return strtoull(field, NULL, 10);
}

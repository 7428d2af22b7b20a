/* Multicast within a network namespace of the case's own. A pair is a sender and one member. */
#pragma once

#include "udp/pair.h"

#define GROUP_PORT 7000

/* Restarts the case with these rules, unless NULL, and enters the namespace. */
void group_set_up(const char *rules);
struct net_address group_address(enum net_family family, int number);
struct net_address group_source(enum net_family family);
/* Bound to the wildcard address with SO_REUSEADDR, as feed handlers are. */
int group_socket(enum net_family family);
/* MCAST_JOIN_GROUP and its kin. `source` may be NULL. */
void group_set(int fd, int name, const struct net_address *group, const struct net_address *source);

/* A sender, and a member that has heard nothing yet. */
struct pair group_open(enum net_family family, int number);
/* A further member, which hears what the feed sends from now on. */
struct pair group_join(const struct pair *feed);
/* The same by system calls that Shunt does not see, and its reading. */
struct pair group_join_plainly(const struct pair *feed);
void group_receive_plainly(struct pair *member, size_t size);
/* Sends by the first, until all the members get the datagrams by the path of this run. */
void group_make_fast(struct pair *members, size_t count);
/* The next datagram has come by that path alone. */
void group_receive_fast(struct pair *member, size_t size);
/* How many UDP datagrams the kernel has sent in this namespace. */
uint64_t group_kernel_sends(void);

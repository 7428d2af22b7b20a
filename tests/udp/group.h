/* Multicast within a network namespace of the case's own. A pair is a sender and one member. */
#pragma once

#include "udp/pair.h"

#define GROUP_PORT 7000
#define NO_MIRROR "rules = ({ address = \"239.1.0.0/16\"; mirror = false; });\n"

/* Restarts the case with these rules, unless NULL, and enters the namespace. */
void group_set_up(const char *rules);
/* Has the firewall drop what comes in and matches, in nft's words, or skips the case. */
void group_block(const char *match);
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
/* Group 1, opened and made fast. */
struct pair group_open_fast(enum net_family family);
/* As group_make_fast(), until the kernel sends no copies either. */
void group_omit_copies(struct pair *members, size_t count);
/* Reads SMALL datagrams up to that number. */
void group_catch_up(struct pair *member, uint64_t end);
/* The next datagram has come by that path alone. */
void group_receive_fast(struct pair *member, size_t size);
/* How many UDP datagrams the kernel has sent in this namespace. */
uint64_t group_kernel_sends(void);

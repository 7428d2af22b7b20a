/* Groups that a rule sends over RDMA, which only that run has a fast path for. */
#pragma once

#include <arpa/inet.h>

#include "udp/pair.h"

/* The second byte of a group's address. */
enum group_kind {
	DIRECT = 77,
	MIRRORED = 78,
	UNRULED = 79
};

bool is_fast_run(void);
void load_rules(void);
struct in_addr own_address(void);
/* Each of the lab's hosts has groups of its own. */
struct in_addr group_of(enum group_kind kind, uint32_t number);
void set_membership(int fd, int name, struct in_addr group);
int bind_any(uint16_t port);
int member_of(struct in_addr group, uint16_t port);
struct pair pair_for(struct in_addr group, int receiver);
void make_sender_fast(struct pair *pair);
struct pair feed_of(enum group_kind kind);
/* Another member, which hears what is sent from now on. */
struct pair another_member(const struct pair *feed, enum group_kind kind);
/* The next datagram has come, and has come over RDMA alone where there is that. */
void receive_fast(struct pair *member, size_t size);
void check_silence(int fd);

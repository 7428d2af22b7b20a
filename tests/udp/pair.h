/* A UDP sender and receiver that exchange numbered datagrams, with proof of the path. */
#pragma once

#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "harness/harness.h"

#define LARGEST 65507
#define SMALL 64

/* Like CHECK_EQ, for a call that is to fail with that errno. */
#define CHECK_FAILS(call, error) CHECK_EQ((call) < 0 ? errno : 0, error)

struct pair {
	int sender, receiver;
	enum net_family family;
	struct net_address to;
	uint64_t sent, received; /* datagram n has the pattern of seed n */
};

/* A bound receiver, and a sender that is neither bound nor connected. */
struct pair pair_open(enum net_family family);
/* Another sender to the same receiver. */
struct pair pair_beside(const struct pair *other);
/* The other way between the same two sockets. The sender must have sent. */
struct pair pair_reversed(const struct pair *pair);
/* pair_open() and pair_make_fast(). */
struct pair pair_fast(enum net_family family);
void pair_close(const struct pair *pair);

void pair_send(struct pair *pair, size_t size);
/* By a system call that Shunt does not see. */
void pair_send_plainly(struct pair *pair, size_t size);
/* Waits for the next datagram, which must have that size. */
void pair_receive(struct pair *pair, size_t size);
/* The same for one that has come by a fast path alone, or else by the kernel. */
void pair_receive_by(struct pair *pair, size_t size, bool is_fast);
void pair_exchange(struct pair *pair, size_t size);
/* Exchanges datagrams until they take the path of this run. */
void pair_make_fast(struct pair *pair);
/* Exchanges one, which must take that path by Shunt's count and by the kernel's queue. */
void pair_exchange_fast(struct pair *pair, size_t size);
/* Exchanges more than an upgrade takes, all through the kernel. */
void pair_exchange_slow(struct pair *pair);

/*
 * Whether fewer than `size` bytes have gone over RDMA since `before`. An emulated host can stand
 * still for longer than a lease, and its datagrams then rightly go through the kernel.
 */
bool lease_lapsed(const struct pair *pair, const struct shunt_status *before, size_t size);
/* Between the exchanges that lead to an upgrade. An emulated host needs its CPU for RDMA. */
void pause_for_upgrade(void);
bool kernel_has_input(int fd);
void check_is_empty(int fd);
/* Returns once a datagram that was sent before must have arrived. */
void await_arrivals(void);
/* Waits for that reason, in a run that has Shunt, while the pair keeps exchanging. */
void pair_await_reason(struct pair *pair, int fd, const char *reason);
/* The wildcard address of that family. */
struct net_address address_any(enum net_family family, uint16_t port);
/* The first control message of that level and type, or NULL. */
const void *control_find(struct msghdr *message, int level, int type);

/* A message with room for any datagram and its control data. */
struct parcel {
	struct msghdr message;
	struct iovec part;
	struct sockaddr_storage name;
	_Alignas(struct cmsghdr) char control[512];
	uint8_t bytes[LARGEST + 32];
};

/* The pair's next datagram, for parcel_send(). */
void parcel_init(struct parcel *parcel, struct pair *pair, size_t size);
void parcel_add(struct parcel *parcel, int level, int type, const void *value, size_t size);
/* Sends it, and on one host proves the path. */
void parcel_send(struct parcel *parcel, const struct pair *pair);
ssize_t parcel_receive(struct parcel *parcel, int fd, int flags);
/* The value of a control message that must be there, and have one byte or four. */
int parcel_number(struct parcel *parcel, int level, int type);

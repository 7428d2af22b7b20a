/* Who owns the other end of a connection on this host, by the kernel's word. */
#pragma once

#include "base/endpoint.h"

struct owner {
	uint32_t uid;
	uint64_t cookie;
};

/* Whether none of these look-ups can succeed for that protocol. The first call has the kernel go
 * through its table. */
bool owner_lacks_diag(uint8_t protocol);

/* Finds the socket at the flow's remote end. -ENOENT when this network namespace has none. */
int owner_find(struct owner *owner, const struct flow *flow);
/* It keeps its netlink socket until this, as the thread may change namespace. Both need
 * reactor_lock. */
void owner_close(void);
/* As owner_find(), with no lock and nothing kept. */
int owner_find_once(struct owner *owner, const struct flow *flow);
/* Returns 0 if that end is on this host, -ENOENT if it is not known to be, or a shortage. */
int owner_find_local(const struct flow *flow);

/*
 * Finds the UDP socket to which the kernel would give such a datagram, if it came to this host by
 * that interface: whether the destination is one of this host's addresses is not looked at.
 */
int owner_find_receiver(struct owner *owner, const struct endpoint *source,
			const struct endpoint *destination, int interface);

/* A UDP socket, as anybody may see it. */
struct port_user {
	struct owner owner;
	struct flow flow; /* the remote port is 0 unless it is connected */
	int interface;	  /* that it is bound to, or 0 */
	bool ipv6_only;
	bool is_flagged; /* by port_user_flag(), or the kernel is too old to say */
};

/* A flag that stays with a bound socket whoever holds it, and changes nothing for it. */
void port_user_flag(int fd, bool is_set);
bool port_user_is_flagged(int fd);
/* Whether its addresses admit a group's flow, given as the sender sees it. It may be no member. */
bool port_user_admits(const struct port_user *user, const struct flow *flow, int interface);

/* Visits every UDP socket of both families that has the port. */
int owner_visit_port(uint16_t port, void (*visit)(const struct port_user *user, void *context),
		     void *context);
/* Whether that source of datagrams is on this host, and no socket has its port any more. */
bool owner_has_closed(const struct endpoint *source);
/* Finds one of them by its cookie. */
int owner_find_port_user(struct port_user *user, uint16_t port, uint64_t cookie);

/* Whether the process at the other end of a Unix socket runs as that owner. */
bool owner_is_behind(const struct owner *owner, int unix_fd);

/* Call it before /proc goes out of sight, and after the user namespace may have changed. */
void owner_review_users(void);
/* The same for the credentials that came with a message. */
bool owner_is_user(const struct owner *owner, uint32_t uid);

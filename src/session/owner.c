#include "session/owner.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/netlink.h"
#include "base/ownfd.h"
#include "base/sys.h"

/* INET_DIAG_SOCKOPT, of Linux 5.10. Its ninth bit is IP_BIND_ADDRESS_NO_PORT. */
#define DIAG_SOCKOPT 22

struct diag_request {
	struct nlmsghdr header;
	struct inet_diag_req_v2 query;
};

struct diag_reply {
	struct nlmsghdr header;
	union {
		struct nlmsgerr error;
		struct inet_diag_msg socket;
	};
};

/* Each question to a kernel that lacks the module makes it run modprobe. */
#define DIAG_RETRY SECOND

static int kept_fd = -1;

bool owner_lacks_diag(uint8_t protocol)
{
	static struct {
		_Atomic bool is_there;
		_Atomic uint64_t next_try;
	} modules[2];
	__typeof__(*modules) *module = &modules[protocol == IPPROTO_UDP];
	const uint64_t now = clock_coarse();

	if (!module->is_there && now >= module->next_try) {
		module->is_there = !netlink_lacks_diag(protocol);
		module->next_try = now + DIAG_RETRY;
	}
	return !module->is_there;
}

/* For TCP `source` is the socket's own end, and for UDP where a datagram for it comes from. */
static int ask(int fd, struct inet_diag_msg *found, uint8_t protocol, const struct endpoint *source,
	       const struct endpoint *destination, int interface)
{
	const bool ipv4 = endpoint_is_ipv4(source);
	const size_t size = ipv4 ? 4 : 16;
	struct diag_request request = {
		.header = { .nlmsg_len = sizeof(request),
			    .nlmsg_type = SOCK_DIAG_BY_FAMILY,
			    .nlmsg_flags = NLM_F_REQUEST },
		.query = { .sdiag_family = ipv4 ? AF_INET : AF_INET6,
			   .sdiag_protocol = protocol,
			   .id = { .idiag_sport = source->port,
				   .idiag_dport = destination->port,
				   .idiag_if = (uint32_t)interface,
				   .idiag_cookie = { INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE } } },
	};
	struct diag_reply reply = { 0 };
	long length;

	memcpy(request.query.id.idiag_src, source->address + 16 - size, size);
	memcpy(request.query.id.idiag_dst, destination->address + 16 - size, size);
	length = fd >= 0 ? netlink_exchange(fd, &request, sizeof(request), &reply, sizeof(reply))
			 : netlink_ask(NETLINK_SOCK_DIAG, &request, sizeof(request), &reply,
				       sizeof(reply));
	if (length < 0)
		return (int)length;
	*found = reply.socket;
	return reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY && (size_t)length == sizeof(reply)
		       ? 0
		       : -ENOENT;
}

static struct owner owner_of(const struct inet_diag_msg *found)
{
	return (struct owner){ found->idiag_uid,
			       found->id.idiag_cookie[0] | (uint64_t)found->id.idiag_cookie[1]
								   << 32 };
}

static int find(int fd, struct owner *owner, const struct flow *flow)
{
	struct inet_diag_msg found = { 0 };
	const int error = ask(fd, &found, IPPROTO_TCP, &flow->remote, &flow->local, 0);

	if (error)
		return error;
	/* With no connection to match, the lookup settles for a listener, which has no peer. */
	if (found.id.idiag_dport != flow->local.port)
		return -ENOENT;
	*owner = owner_of(&found);
	return 0;
}

int owner_find(struct owner *owner, const struct flow *flow)
{
	int error = kept_fd < 0 ? -ENOENT : find(kept_fd, owner, flow);

	if (!error)
		return 0;
	owner_close();
	error = ownfd_open(&kept_fd, netlink_open(NETLINK_SOCK_DIAG));
	return error ? error : find(kept_fd, owner, flow);
}

int owner_find_once(struct owner *owner, const struct flow *flow)
{
	return find(-1, owner, flow);
}

void owner_close(void)
{
	ownfd_close(&kept_fd);
}

int owner_find_receiver(struct owner *owner, const struct endpoint *source,
			const struct endpoint *destination, int interface)
{
	struct inet_diag_msg found = { 0 };
	const int error = ask(-1, &found, IPPROTO_UDP, source, destination, interface);

	if (!error)
		*owner = owner_of(&found);
	return error;
}

void port_user_flag(int fd, bool is_set)
{
	sys_set_socket_option(fd, SOL_IP, IP_BIND_ADDRESS_NO_PORT, is_set);
}

bool port_user_is_flagged(int fd)
{
	return sys_socket_option(fd, SOL_IP, IP_BIND_ADDRESS_NO_PORT) > 0;
}

bool port_user_admits(const struct port_user *user, const struct flow *flow, int interface)
{
	const struct endpoint *group = &flow->remote, *bound = &user->flow.local;
	const bool has_family =
		endpoint_is_ipv4(group) ? !user->ipv6_only : !endpoint_is_ipv4(bound);

	return (endpoint_is_wildcard(bound) ? has_family : endpoint_equal(bound, group)) &&
	       (!user->flow.remote.port || endpoint_equal(&user->flow.remote, &flow->local)) &&
	       (!user->interface || user->interface == interface);
}

struct port_visit {
	void (*visit)(const struct port_user *user, void *context);
	void *context;
};

static void visit_socket(const void *payload, size_t size, void *context)
{
	const struct port_visit *visit = context;
	const struct inet_diag_msg *found = payload;
	const size_t address_size = found->idiag_family == AF_INET ? 4 : 16;
	struct port_user user = { .owner = owner_of(found),
				  .flow = { .local.port = found->id.idiag_sport,
					    .remote.port = found->id.idiag_dport },
				  .interface = (int)found->id.idiag_if,
				  .is_flagged = true };
	long left = (long)(size - sizeof(*found));

	endpoint_set_address(&user.flow.local, found->id.idiag_src, address_size);
	endpoint_set_address(&user.flow.remote, found->id.idiag_dst, address_size);
	for (const struct rtattr *attribute = (const void *)(found + 1); RTA_OK(attribute, left);
	     attribute = RTA_NEXT(attribute, left))
		if (attribute->rta_type == INET_DIAG_SKV6ONLY)
			user.ipv6_only = *(const uint8_t *)RTA_DATA(attribute);
		else if (attribute->rta_type == DIAG_SOCKOPT)
			user.is_flagged = ((const uint8_t *)RTA_DATA(attribute))[1] & 1;
	visit->visit(&user, visit->context);
}

int owner_visit_port(uint16_t port, void (*visit)(const struct port_user *user, void *context),
		     void *context)
{
	struct diag_request request = {
		.header = { .nlmsg_len = sizeof(request),
			    .nlmsg_type = SOCK_DIAG_BY_FAMILY,
			    .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP },
		.query = { .sdiag_protocol = IPPROTO_UDP,
			   .idiag_states = UINT32_MAX,
			   .id.idiag_sport = port },
	};
	int error = 0;

	for (int turn = 0; turn < 2 && !error; turn++) {
		request.query.sdiag_family = turn ? AF_INET6 : AF_INET;
		error = netlink_dump(NETLINK_SOCK_DIAG, &request, sizeof(request), visit_socket,
				     &(struct port_visit){ visit, context });
	}
	return error;
}

static void note_user(const struct port_user *user, void *is_used)
{
	(void)user;
	*(bool *)is_used = true;
}

bool owner_has_closed(const struct endpoint *source)
{
	bool is_used = false;

	return address_is_local(source, 0) &&
	       !owner_visit_port(source->port, note_user, &is_used) && !is_used;
}

static void keep_if_wanted(const struct port_user *user, void *context)
{
	struct port_user *wanted = context;

	if (user->owner.cookie == wanted->owner.cookie)
		*wanted = *user;
}

int owner_find_port_user(struct port_user *user, uint16_t port, uint64_t cookie)
{
	int error;

	*user = (struct port_user){ .owner.cookie = cookie };
	error = port ? owner_visit_port(port, keep_if_wanted, user) : 0;
	if (user->flow.local.port)
		return 0;
	return error ? error : -ENOENT;
}

/* As of the last time that /proc could be asked. */
static _Atomic bool all_users_are_mapped;

static void read_user_map(void)
{
	char text[128];

	if (sys_read_text("/proc/self/uid_map", text, sizeof(text)) > 0)
		all_users_are_mapped = strstr(text, " 4294967295\n");
}

void owner_review_users(void)
{
	all_users_are_mapped = false;
	read_user_map();
}

/* Every user without a mapping in this user namespace shows as the one overflow uid. */
static bool may_be_unmapped(uint32_t uid)
{
	static _Atomic unsigned long overflow_uid;
	char text[128];

	if (!overflow_uid)
		overflow_uid = sys_read_text("/proc/sys/kernel/overflowuid", text, sizeof(text)) > 0
				       ? strtoul(text, NULL, 10)
				       : 65534;
	if (uid != overflow_uid)
		return false;
	read_user_map();
	return !all_users_are_mapped;
}

bool owner_is_user(const struct owner *owner, uint32_t uid)
{
	return uid == owner->uid && !may_be_unmapped(uid);
}

bool owner_is_behind(const struct owner *owner, int unix_fd)
{
	struct ucred peer = { 0 };

	return !sys_getsockopt(unix_fd, SOL_SOCKET, SO_PEERCRED, &peer, sizeof(peer)) &&
	       owner_is_user(owner, peer.uid);
}

int owner_find_local(const struct flow *flow)
{
	struct owner owner;
	int error;

	if (endpoint_is_loopback(&flow->remote) ||
	    !memcmp(flow->local.address, flow->remote.address, sizeof(flow->local.address)))
		return 0;
	error = owner_find_once(&owner, flow);
	return !error || error == -EMFILE || error == -ENFILE || error == -ENOMEM ? error : -ENOENT;
}

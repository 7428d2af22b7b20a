#include "veth.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/rtnetlink.h>
#include <linux/veth.h>
#include <net/if.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/netlink.h"
#include "base/unix.h"

/* Above those of the devices that a new namespace may have. */
#define CLIENT_INDEX 100
/* 198.18.0.1, which is set aside for benchmarks. */
#define CLIENT_ADDRESS 0xc6120001

struct word_attribute {
	struct rtattr header;
	uint32_t value;
};

struct pair_request {
	struct nlmsghdr header;
	struct ifinfomsg link;
	struct rtattr info, kind;
	char kind_name[8];
	struct rtattr data, peer;
	struct ifinfomsg peer_link;
	struct word_attribute peer_network;
};

static int command(int netlink, struct nlmsghdr *request, uint16_t type, size_t size)
{
	struct {
		struct nlmsghdr header;
		struct nlmsgerr answer;
	} reply = { 0 };
	long result;

	*request = (struct nlmsghdr){ .nlmsg_len = (uint32_t)size,
				      .nlmsg_type = type,
				      .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE };
	result = netlink_exchange(netlink, request, size, &reply, sizeof(reply));
	return result < 0 ? (int)result : reply.answer.error;
}

static int add_pair(int netlink, int client_network)
{
#define UP_TO_THE_END(member) (sizeof(struct pair_request) - offsetof(struct pair_request, member))
	struct pair_request request = {
		.link.ifi_index = CLIENT_INDEX + 1,
		.info = { UP_TO_THE_END(info), IFLA_LINKINFO },
		.kind = { RTA_LENGTH(sizeof(request.kind_name)), IFLA_INFO_KIND },
		.kind_name = "veth",
		.data = { UP_TO_THE_END(data), IFLA_INFO_DATA },
		.peer = { UP_TO_THE_END(peer), VETH_INFO_PEER },
		.peer_link.ifi_index = CLIENT_INDEX,
		.peer_network = { { sizeof(struct word_attribute), IFLA_NET_NS_FD },
				  (uint32_t)client_network },
	};

	return command(netlink, &request.header, RTM_NEWLINK, sizeof(request));
}

static int bring_up(int netlink, bool is_server)
{
	struct {
		struct nlmsghdr header;
		struct ifaddrmsg address;
		struct word_attribute local;
	} address = { .address = { AF_INET, 30, .ifa_index = CLIENT_INDEX + is_server },
		      .local = { { sizeof(struct word_attribute), IFA_LOCAL },
				 veth_address(is_server).sin_addr.s_addr } };
	struct {
		struct nlmsghdr header;
		struct ifinfomsg link;
	} up = { .link = { .ifi_index = CLIENT_INDEX + is_server,
			   .ifi_flags = IFF_UP,
			   .ifi_change = IFF_UP } };
	const int error = command(netlink, &address.header, RTM_NEWADDR, sizeof(address));

	return error ? error : command(netlink, &up.header, RTM_SETLINK, sizeof(up));
}

/* In a child, since a process cannot leave a user namespace. `fds` is in the order of the struct.
 */
static int build(int fds[3])
{
	int netlinks[2], error;

	if (geteuid() && unshare(CLONE_NEWUSER))
		return -errno;
	fds[2] = open("/proc/self/ns/user", O_RDONLY | O_CLOEXEC);
	for (int end = 0; end < 2; end++) {
		if (unshare(CLONE_NEWNET))
			return -errno;
		fds[end] = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
		netlinks[end] = netlink_open(NETLINK_ROUTE);
	}
	error = add_pair(netlinks[1], fds[0]);
	for (int end = 0; end < 2 && !error; end++)
		error = bring_up(netlinks[end], end);
	return error;
}

int veth_make(struct veth *veth)
{
	int channel[2], fds[3], error = -ECHILD;
	struct unix_message message = { &error, sizeof(error), fds, ARRAY_SIZE(fds), false, NULL };
	pid_t child;

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel))
		return -errno;
	child = fork();
	if (!child) {
		error = build(fds);
		message.fd_count = error ? 0 : ARRAY_SIZE(fds);
		_exit(unix_send(channel[1], &message) < 0);
	}
	if (child > 0 && waitpid(child, NULL, 0) == child)
		unix_receive(channel[0], &message);
	close(channel[0]);
	close(channel[1]);
	if (!error)
		*veth = (struct veth){ { fds[0], fds[1] }, fds[2] };
	return error;
}

struct sockaddr_in veth_address(bool of_server)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_addr.s_addr = htonl(CLIENT_ADDRESS + of_server) };
}

int veth_enter(const struct veth *veth, bool as_server)
{
	if (geteuid() && setns(veth->users, CLONE_NEWUSER))
		return -1;
	return setns(veth->networks[as_server], CLONE_NEWNET);
}

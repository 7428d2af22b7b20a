/* Groups that a rule sends over RDMA, which only that run has a fast path for. */
#include <arpa/inet.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "udp/pair.h"

#define RULES_FD 200

/* The second byte of a group's address. */
enum group_kind {
	DIRECT = 77,
	MIRRORED = 78,
	UNRULED = 79
};

static const char rules[] =
	"rules = ({ address = \"239.77.0.0/16\"; path = \"rdma\"; mirror = false; },\n"
	"         { address = \"239.78.0.0/16\"; path = \"rdma\"; });\n";

static bool is_fast_run(void)
{
	return test_path() == SHUNT_PATH_RDMA;
}

static void load_rules(void)
{
	const int fd = MUST(memfd_create("rules", 0));

	CHECK_EQ(write(fd, rules, strlen(rules)), strlen(rules));
	MUST(dup2(fd, RULES_FD));
	close(fd);
	case_restart_with("SHUNT_CONFIG=/proc/self/fd/200", NULL);
}

static struct in_addr own_address(void)
{
	const struct net_address address = net_address_for(NET_IPV4, 0);

	return ((const struct sockaddr_in *)&address.storage)->sin_addr;
}

/* Each of the lab's hosts has groups of its own. */
static struct in_addr group_of(enum group_kind kind, uint32_t number)
{
	const uint32_t host = ntohl(own_address().s_addr) & 0xff;

	return (struct in_addr){ htonl(239U << 24 | (uint32_t)kind << 16 | host << 8 | number) };
}

static void set_membership(int fd, int name, struct in_addr group)
{
	const struct ip_mreq request = { group, own_address() };

	MUST(setsockopt(fd, SOL_IP, name, &request, sizeof(request)));
}

static int bind_any(uint16_t port)
{
	const struct net_address any = address_any(NET_IPV4, port);
	const int fd = net_socket(NET_IPV4, SOCK_DGRAM);

	/* Only afterwards, lest the kernel pick a port that another case has. */
	net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, port != 0);
	net_set_option(fd, SOL_IP, IP_MULTICAST_ALL, 0);
	MUST(bind(fd, &any.any, any.size));
	net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	return fd;
}

static int member_of(struct in_addr group, uint16_t port)
{
	const int fd = bind_any(port);

	set_membership(fd, IP_ADD_MEMBERSHIP, group);
	return fd;
}

static struct pair pair_for(struct in_addr group, int receiver)
{
	const struct in_addr interface = own_address();
	struct pair pair = { .sender = net_socket(NET_IPV4, SOCK_DGRAM),
			     .receiver = receiver,
			     .to = address_any(NET_IPV4, net_port(receiver)) };

	((struct sockaddr_in *)&pair.to.storage)->sin_addr = group;
	MUST(setsockopt(pair.sender, SOL_IP, IP_MULTICAST_IF, &interface, sizeof(interface)));
	return pair;
}

static void make_sender_fast(struct pair *pair)
{
	do {
		pair_exchange(pair, SMALL);
		usleep(1000);
	} while (is_fast_run() && status_of(pair->sender).send_path != SHUNT_PATH_RDMA);
}

static struct pair feed_of(enum group_kind kind)
{
	const struct in_addr group = group_of(kind, 1);
	struct pair pair;

	load_rules();
	pair = pair_for(group, member_of(group, 0));
	make_sender_fast(&pair);
	return pair;
}

/* Another member, which hears what is sent from now on. */
static struct pair another_member(const struct pair *feed, enum group_kind kind)
{
	struct pair member = *feed;

	member.receiver = member_of(group_of(kind, 1), net_port(feed->receiver));
	member.received = feed->sent;
	return member;
}

/* The next datagram has come, and has come over RDMA alone where there is that. */
static void receive_fast(struct pair *member, size_t size)
{
	const uint64_t before = status_of(member->receiver).fast_bytes_received;

	CHECK_EQ(net_await(member->receiver, POLLIN), POLLIN);
	CHECK_EQ(kernel_has_input(member->receiver), !is_fast_run());
	pair_receive(member, size);
	CHECK_EQ(status_of(member->receiver).fast_bytes_received - before,
		 is_fast_run() ? size : 0);
}

static void check_silence(int fd)
{
	await_arrivals();
	CHECK_EQ(net_readiness(fd), POLLOUT);
	check_is_empty(fd);
}

TEST_IN_C(Multicast, TwoMembersOnOneHostGetOneCopyEachUntilOneCloses)
{
	struct pair first = feed_of(DIRECT), second = another_member(&first, DIRECT);

	pair_send(&first, 1316);
	receive_fast(&first, 1316);
	receive_fast(&second, 1316);
	check_silence(second.receiver);
	close(second.receiver);
	pair_send(&first, 1472);
	receive_fast(&first, 1472);
	check_silence(first.receiver);
}

TEST_IN_C(Multicast, AGroupWithNoRuleStaysOffRdma)
{
	const struct in_addr group = group_of(UNRULED, 1);
	struct pair pair;

	load_rules();
	pair = pair_for(group, member_of(group, 0));
	if (!is_fast_run()) {
		pair_make_fast(&pair);
		return;
	}
	pair_exchange_slow(&pair);
	status_check_reason(pair.sender, "multicast");
}

TEST_IN_C(Multicast, ASocketHearsEachOfItsGroupsUntilItLeaves)
{
	struct pair one = feed_of(DIRECT), two = pair_for(group_of(DIRECT, 2), one.receiver);
	_Alignas(struct cmsghdr) char control[64];
	struct msghdr message = { .msg_control = control, .msg_controllen = sizeof(control) };
	struct in_pktinfo info;

	set_membership(one.receiver, IP_ADD_MEMBERSHIP, group_of(DIRECT, 2));
	make_sender_fast(&two);
	net_set_option(one.receiver, SOL_IP, IP_PKTINFO, 1);
	pair_send(&two, SMALL);
	MUST(recvmsg(one.receiver, &message, MSG_PEEK));
	CHECK(control_find(&message, SOL_IP, IP_PKTINFO));
	memcpy(&info, control_find(&message, SOL_IP, IP_PKTINFO), sizeof(info));
	CHECK_EQ(info.ipi_addr.s_addr, group_of(DIRECT, 2).s_addr);
	CHECK_EQ(info.ipi_spec_dst.s_addr, own_address().s_addr);
	receive_fast(&two, SMALL);

	set_membership(one.receiver, IP_DROP_MEMBERSHIP, group_of(DIRECT, 2));
	pair_send(&two, SMALL);
	pair_send(&one, 100);
	receive_fast(&one, 100);
	check_silence(one.receiver);
}

static void set_source(int fd, int name, struct in_addr source)
{
	const struct ip_mreq_source request = { .imr_multiaddr = group_of(DIRECT, 1),
						.imr_interface = own_address(),
						.imr_sourceaddr = source };

	MUST(setsockopt(fd, SOL_IP, name, &request, sizeof(request)));
}

TEST_IN_C(Multicast, SourceFiltersChooseWhoIsHeard)
{
	const struct in_addr stranger = { inet_addr("192.0.2.99") };
	struct pair feed = feed_of(DIRECT), picky = feed;

	picky.receiver = bind_any(net_port(feed.receiver));
	set_source(picky.receiver, IP_ADD_SOURCE_MEMBERSHIP, stranger);
	pair_exchange(&feed, SMALL);
	check_silence(picky.receiver);

	set_source(picky.receiver, IP_ADD_SOURCE_MEMBERSHIP, own_address());
	set_source(feed.receiver, IP_BLOCK_SOURCE, own_address());
	picky.received = feed.sent;
	pair_send(&feed, SMALL);
	receive_fast(&picky, SMALL);
	check_silence(feed.receiver);

	set_source(picky.receiver, IP_DROP_SOURCE_MEMBERSHIP, own_address());
	set_source(feed.receiver, IP_UNBLOCK_SOURCE, own_address());
	feed.received = feed.sent;
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
	check_silence(picky.receiver);
}

TEST_IN_C(Multicast, AGroupMayBeJoinedBeforeTheBindAndBeBoundTo)
{
	struct pair feed = feed_of(DIRECT), early = feed;

	early.receiver = net_socket(NET_IPV4, SOCK_DGRAM);
	net_set_option(early.receiver, SOL_SOCKET, SO_REUSEADDR, 1);
	set_membership(early.receiver, IP_ADD_MEMBERSHIP, group_of(DIRECT, 1));
	MUST(bind(early.receiver, &feed.to.any, feed.to.size));
	pair_send(&feed, SMALL);
	receive_fast(&early, SMALL);
}

TEST_IN_C(Multicast, WithTheLoopOffTheSendersHostHearsNothing)
{
	struct pair feed = feed_of(DIRECT);

	/* Loopback itself brings everything back. */
	if (own_address().s_addr == htonl(INADDR_LOOPBACK))
		return;
	net_set_option(feed.sender, SOL_IP, IP_MULTICAST_LOOP, 0);
	do {
		pair_send(&feed, SMALL);
		usleep(10000);
	} while (status_of(feed.sender).send_path != test_path());
	pair_send(&feed, SMALL);
	check_silence(feed.receiver);
}

static int plain_member(const struct pair *feed)
{
	const struct net_address any = address_any(NET_IPV4, net_port(feed->receiver));
	const struct ip_mreq request = { group_of(MIRRORED, 1), own_address() };
	const int fd = (int)KERNEL_CALL(SYS_socket, AF_INET, SOCK_DGRAM, 0), on = 1;

	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), 0);
	CHECK_EQ(KERNEL_CALL(SYS_bind, fd, &any.any, any.size), 0);
	CHECK_EQ(KERNEL_CALL(SYS_setsockopt, fd, SOL_IP, IP_ADD_MEMBERSHIP, &request,
			     sizeof(request)),
		 0);
	return fd;
}

TEST_IN_C(Multicast, WithAMirrorFastAndPlainMembersEachGetOneCopy)
{
	struct pair first = feed_of(MIRRORED), second = another_member(&first, MIRRORED);
	uint8_t bytes[SMALL];
	int plain;

	/* A new member starts with what the kernel has. */
	pair_exchange(&first, SMALL);
	pair_receive(&second, SMALL);
	check_silence(second.receiver);
	plain = plain_member(&first);
	/* One member keeps up, and the other reads it all afterwards. */
	for (int i = 0; i < 100; i++) {
		pair_exchange(&first, SMALL);
		CHECK_EQ(KERNEL_CALL(SYS_read, plain, bytes, SMALL), SMALL);
		pattern_check(bytes, SMALL, first.sent - 1, 0);
	}
	await_arrivals();
	for (int i = 0; i < 100; i++)
		pair_receive(&second, SMALL);
	CHECK_EQ(status_of(second.receiver).fast_bytes_received > 0, is_fast_run());
	check_silence(first.receiver);
	check_silence(second.receiver);
	CHECK(!kernel_has_input(plain));
}

TEST_IN_C(Multicast, AMirrorKeepsDatagramsThatTheSenderRepeats)
{
	struct pair feed = feed_of(MIRRORED);
	char beat[4];

	for (int i = 0; i < 20; i++)
		CHECK_EQ(sendto(feed.sender, "beat", 4, 0, &feed.to.any, feed.to.size), 4);
	CHECK_EQ(KERNEL_CALL(SYS_sendto, feed.sender, "beat", 4, 0, &feed.to.any, feed.to.size), 4);
	for (int i = 0; i < 21; i++)
		CHECK_EQ(recv(feed.receiver, beat, sizeof(beat), 0), 4);
	check_silence(feed.receiver);
}

static int counted_fd;
static _Atomic int member_calls;

static int count_member_call(const struct seccomp_data *call)
{
	const struct pollfd *polled = (const void *)(uintptr_t)call->args[0];

	member_calls += call->nr == SYS_ppoll ? call->args[1] == 1 && polled->fd == counted_fd
					      : (int)call->args[0] == counted_fd;
	return 0;
}

/* The first few of a new member may come either way. */
static struct pair settle(struct pair feed)
{
	uint64_t before;

	do {
		before = status_of(feed.receiver).fast_bytes_received;
		pair_send(&feed, SMALL);
		await_arrivals();
		pair_receive(&feed, SMALL);
	} while (is_fast_run() && status_of(feed.receiver).fast_bytes_received == before);
	check_silence(feed.receiver);
	return feed;
}

static void count_calls_on(int fd)
{
	static const long calls[] = { SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_ppoll,
				      SYS_ioctl };
	struct call_filter filter;

	counted_fd = fd;
	call_filter_init(&filter, calls, 5, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
	call_supervise(&filter, count_member_call);
}

/* The read that finds nothing makes two to four calls of its own, whatever came before it. */
#define BURST 256

/* Each burst is read to its end. The kernel has brought the first datagrams alone, as it does. */
static void check_batches(struct pair feed)
{
	net_set_option(feed.receiver, SOL_SOCKET, SO_RCVBUF, 1024 * BURST);
	for (int i = 0; i < 12; i++) {
		pair_send_plainly(&feed, SMALL);
		pair_receive(&feed, SMALL);
		usleep(5000);
	}
	count_calls_on(feed.receiver);
	/* The first burst pays for having found out where those were sent to. */
	for (int burst = 0; burst < 3; burst++) {
		for (int i = 0; i < BURST; i++)
			pair_send(&feed, SMALL);
		await_arrivals();
		member_calls = 0;
		for (int i = 0; i < BURST; i++)
			pair_receive(&feed, SMALL);
		CHECK(!burst || (member_calls == 0) == is_fast_run());
		check_is_empty(feed.receiver);
		CHECK(!burst || !is_fast_run() || member_calls <= BURST / 32);
		CHECK(!kernel_has_input(feed.receiver));
	}
}

TEST_IN_C(Multicast, AMirrorsCopiesAreReadInBatchesAndHoldUpNoDelivery)
{
	check_batches(settle(feed_of(MIRRORED)));
}

/* Connecting binds a socket to one of the host's addresses, unless it is bound to the group. */
static struct pair connected_mirrored_feed(void)
{
	const struct in_addr group = group_of(MIRRORED, 1);
	struct net_address address = address_any(NET_IPV4, 0);
	struct pair feed;
	int fd;

	load_rules();
	fd = net_socket(NET_IPV4, SOCK_DGRAM);
	((struct sockaddr_in *)&address.storage)->sin_addr = group;
	MUST(bind(fd, &address.any, address.size));
	feed = pair_for(group, fd);
	address = net_address_for(NET_IPV4, net_bind(feed.sender, NET_IPV4, 0));
	MUST(connect(fd, &address.any, address.size));
	set_membership(fd, IP_ADD_MEMBERSHIP, group);
	make_sender_fast(&feed);
	return settle(feed);
}

TEST_IN_C(Multicast, AConnectedMemberReadsCopiesInBatches)
{
	check_batches(connected_mirrored_feed());
}

TEST_IN_C(Multicast, AMemberWithAnErrorQueueReadsCopiesInBatches)
{
	const struct pair feed = settle(feed_of(MIRRORED));

	net_set_option(feed.receiver, SOL_IP, IP_RECVERR, 1);
	check_batches(feed);
}

TEST_IN_C(Multicast, ReadingTheCopiesTakesNoErrorFromTheProgram)
{
	struct pair feed = settle(feed_of(MIRRORED));
	const int fd = feed.receiver, closed = net_socket(NET_IPV4, SOCK_DGRAM);
	const struct net_address nobody = net_address_for(NET_IPV4, net_bind(closed, NET_IPV4, 0));

	close(closed);
	net_set_option(fd, SOL_IP, IP_RECVERR, 1);
	for (int way = 0; way < 4; way++) {
		for (int i = 0; i < 60; i++)
			pair_send(&feed, SMALL);
		await_arrivals();
		for (int i = 0; i < 60; i++)
			pair_receive(&feed, SMALL);
		CHECK_EQ(sendto(fd, "x", 1, 0, &nobody.any, nobody.size), 1);
		CHECK_EQ(net_await(fd, POLLIN), POLLERR);
		if (way == 0)
			CHECK_FAILS(recv(fd, NULL, 0, MSG_DONTWAIT), ECONNREFUSED);
		else if (way == 1)
			CHECK_EQ(net_option(fd, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
		else if (way == 2)
			CHECK_FAILS(sendto(fd, "x", 1, 0, &nobody.any, nobody.size), ECONNREFUSED);
		MUST(recv(fd, NULL, 0, MSG_ERRQUEUE));
		CHECK_EQ(net_option(fd, SOL_SOCKET, SO_ERROR), 0);
		check_silence(fd);
	}
}

TEST_IN_C(Multicast, EachPathOfAMirrorMakesUpForTheOthersLosses)
{
	struct pair feed = settle(feed_of(MIRRORED));
	uint32_t number, seen[120] = { 0 };

	for (number = 0; number < 120; number++) {
		uint32_t copy;

		/* The first few lose the kernel's copy, and some later ones never go over RDMA. */
		if (number >= 10 && number % 9 == 0)
			KERNEL_CALL(SYS_sendto, feed.sender, &number, 4, 0, &feed.to.any,
				    feed.to.size);
		else
			CHECK_EQ(sendto(feed.sender, &number, 4, 0, &feed.to.any, feed.to.size), 4);
		if (number < 10 && is_fast_run())
			CHECK_EQ(KERNEL_CALL(SYS_read, feed.receiver, &copy, 4), 4);
	}
	for (int i = 0; i < 120; i++) {
		CHECK_EQ(recv(feed.receiver, &number, sizeof(number), 0), 4);
		CHECK(number < 120 && !seen[number]++);
	}
	check_silence(feed.receiver);
}

/* From a child that has none of the sockets. Returns what the command printed. */
static const char *disable_when(struct stage *stage)
{
	char *output = shared_alloc(1024), command[4200];

	snprintf(command, sizeof(command), "LD_PRELOAD= %s disable %d 2>&1", test_file("../shunt"),
		 getpid());
	if (!MUST(fork())) {
		FILE *pipe;

		stage_await(stage, 1);
		pipe = popen(command, "r"); // NOLINT(cert-env33-c)
		CHECK(pipe && fread(output, 1, 1023, pipe) < 1023);
		CHECK_EQ(pclose(pipe) == 0, test_has_shunt());
		stage_reach(stage, 2);
		_exit(0);
	}
	return output;
}

TEST_IN_C(Multicast, DisablingMovesAMemberOrSaysWhyNot)
{
	struct stage *stage = stage_new();
	struct pair mirrored, direct;
	const char *output;
	char expected[64];

	load_rules();
	output = disable_when(stage);
	mirrored = pair_for(group_of(MIRRORED, 1), member_of(group_of(MIRRORED, 1), 0));
	direct = pair_for(group_of(DIRECT, 1), member_of(group_of(DIRECT, 1), 0));
	make_sender_fast(&mirrored);
	make_sender_fast(&direct);
	stage_reach(stage, 1);
	stage_await(stage, 2);
	snprintf(expected, sizeof(expected), "fd %d stays on RDMA", direct.receiver);
	CHECK_EQ(strstr(output, expected) != NULL, is_fast_run());
	CHECK_EQ(strchr(output, '\n') != strrchr(output, '\n'), false);
	pair_await_reason(&mirrored, mirrored.receiver, "disabled");
	pair_exchange_slow(&mirrored);
	check_silence(mirrored.receiver);
}

TEST_IN_C(Multicast, AFastMemberHearsAPlainSender)
{
	struct pair feed = feed_of(DIRECT);

	pair_send_plainly(&feed, SMALL);
	pair_receive(&feed, SMALL);
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
}

/* As a daemon does: the child hears through its parent, and then by a membership of its own. */
TEST_IN_C(Multicast, AForkedChildGoesOnHearingTheGroup)
{
	struct pair feed = feed_of(DIRECT);
	struct stage *stage = stage_new();
	const pid_t child = MUST(fork());

	if (!child) {
		close(feed.sender);
		stage_reach(stage, 1);
		pair_receive(&feed, 100);
		stage_reach(stage, 2);
		stage_await(stage, 3);
		AWAIT(!is_fast_run() || status_of(feed.receiver).receive_path == SHUNT_PATH_RDMA);
		stage_reach(stage, 4);
		receive_fast(&feed, 101);
		_exit(0);
	}
	stage_await(stage, 1);
	/* The fork sent the sender to the kernel. A new one turns fast while it is blocked. */
	feed.sender = pair_for(group_of(DIRECT, 1), feed.receiver).sender;
	set_source(feed.receiver, IP_BLOCK_SOURCE, own_address());
	do {
		CHECK_EQ(sendto(feed.sender, "", 0, 0, &feed.to.any, feed.to.size), 0);
		usleep(10000);
	} while (is_fast_run() && status_of(feed.sender).send_path != SHUNT_PATH_RDMA);
	await_arrivals();
	set_source(feed.receiver, IP_UNBLOCK_SOURCE, own_address());
	pair_send(&feed, 100);
	stage_await(stage, 2);
	close(feed.receiver);
	stage_reach(stage, 3);
	stage_await(stage, 4);
	pair_send(&feed, 101);
	CHECK_EQ(child_wait(child), 0);
}

TEST_IN_C(Multicast, AMemberThatChangesItsCredentialsJoinsAgain)
{
	struct pair feed = feed_of(DIRECT);

	MUST(setuid(getuid()));
	make_sender_fast(&feed);
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
}

/* How many lines say that a member cannot hear, of those in the file that stderr leads to. */
static int count_complaints(const char *reason)
{
	char text[4096] = "", wanted[64];
	int count = 0;

	MUST(pread(STDERR_FILENO, text, sizeof(text) - 1, 0));
	snprintf(wanted, sizeof(wanted), "mirror = false: %s", reason);
	for (const char *at = text; (at = strstr(at, wanted)); at++)
		count++;
	return count;
}

TEST_IN_C(Multicast, WithoutAMirrorAMemberThatCannotHearSaysSoOnce)
{
	int saved, counts[2];

	load_rules();
	saved = MUST(dup(STDERR_FILENO));
	for (enum group_kind kind = DIRECT; kind <= MIRRORED; kind++) {
		const int fd = member_of(group_of(kind, 1), 0);

		MUST(dup2(MUST(memfd_create("log", 0)), STDERR_FILENO));
		net_set_option(fd, SOL_IP, IP_RECVORIGDSTADDR, 1);
		net_set_option(fd, SOL_IP, IP_RECVFRAGSIZE, 1);
		counts[kind == MIRRORED] = count_complaints("socket_option");
		MUST(dup2(saved, STDERR_FILENO));
	}
	CHECK_EQ(counts[0], test_has_shunt());
	CHECK_EQ(counts[1], 0);
}

TEST_IN_C(Multicast, AMemberHearsAGroupThatItJoinedBeforeAnExec)
{
	const struct in_addr group = group_of(DIRECT, 1);
	struct pair feed;

	if (!test_number("MEMBER", 0)) {
		load_rules();
		MUST(dup2(member_of(group, 0), 100));
		unsetenv("SHUNT_TEST_RESTARTED");
		case_restart_with("MEMBER=1", NULL);
	}
	feed = pair_for(group, 100);
	make_sender_fast(&feed);
	pair_send(&feed, SMALL);
	receive_fast(&feed, SMALL);
}

TEST_IN_C(Multicast, AGroupMayBeJoinedByInterfaceIndex)
{
	struct pair feed = feed_of(DIRECT), member = feed;
	struct group_req request = { .gr_interface = if_nametoindex(is_fast_run() ? "eth0" : "lo"),
				     .gr_group = feed.to.storage };

	member.receiver = bind_any(net_port(feed.receiver));
	MUST(setsockopt(member.receiver, SOL_IP, MCAST_JOIN_GROUP, &request, sizeof(request)));
	member.received = feed.sent;
	pair_exchange(&feed, SMALL);
	receive_fast(&member, SMALL);
	MUST(setsockopt(member.receiver, SOL_IP, MCAST_LEAVE_GROUP, &request, sizeof(request)));
	pair_exchange(&feed, SMALL);
	check_silence(member.receiver);
}

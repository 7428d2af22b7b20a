/* Whatever a peer on this host says or writes, it costs at most its own connection. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/name.h"
#include "base/sys.h"
#include "base/unix.h"
#include "harness/harness.h"
#include "session/format.h"

#define STRANGER 12345

/* The end that misbehaves goes past the library, so it makes no offer of its own. */
static void exchange_with_raw_end(const struct end *own, int raw)
{
	char byte = 'x';

	CHECK_EQ(write(own->fd, &byte, 1), 1);
	CHECK_EQ(KERNEL_CALL(SYS_read, raw, &byte, 1), 1);
	CHECK_EQ(KERNEL_CALL(SYS_write, raw, "y", 1), 1);
	CHECK_EQ(read(own->fd, &byte, 1), 1);
	CHECK_EQ(byte, 'y');
}

static void settle(const struct end *own, int raw, const char *reason)
{
	AWAIT((exchange_with_raw_end(own, raw), !strcmp(status_of(own->fd).reason, reason)));
	for (int round = 0; round < 50; round++)
		exchange_with_raw_end(own, raw);
	CHECK_EQ(traffic_of(own->fd).fast_sent, 0);
}

static struct name rendezvous_of(int fd)
{
	struct flow flow;

	CHECK_EQ(flow_of_socket(&flow, fd), 0);
	return name_of_flow("shunt/tcp", &flow);
}

static int squat(const struct name *name)
{
	const int listener = MUST(socket(AF_UNIX, SOCK_STREAM, 0));

	MUST(bind(listener, (const struct sockaddr *)&name->address, name->size));
	MUST(listen(listener, 8));
	return listener;
}

static struct shm_message honest_message(int fd)
{
	struct shm_message message = { SHM_MAGIC, SHM_VERSION, 0, 1, 1, SHM_GUEST, SHM_MIN_RING };

	CHECK_EQ(sys_getsockopt(fd, SOL_SOCKET, SO_COOKIE, &message.cookie, sizeof(message.cookie)),
		 0);
	return message;
}

TEST_IN_C(BadPeer, SquatterOfAnotherUserIsToldNothing)
{
	struct stage *const steps = stage_new();
	struct end own, raw;
	pid_t squatter;

	process_require_root();
	ends_connect(&own, &raw);
	const struct name name = rendezvous_of(own.fd);

	squatter = MUST(fork());
	if (!squatter) {
		char byte;

		close(own.fd), close(raw.fd);
		MUST(setuid(STRANGER));
		const int listener = squat(&name);

		stage_reach(steps, 1);
		CHECK_EQ(read(MUST(accept(listener, NULL, NULL)), &byte, 1), 0);
		stage_await(steps, 2);
		_exit(0);
	}
	stage_await(steps, 1);
	settle(&own, raw.fd, "peer_unverified");
	stage_reach(steps, 2);
	CHECK_EQ(child_wait(squatter), 0);
}

/* Greets the offer that `own` makes, from a child, which checks that it is given no memory. */
static void greet(uid_t user, void (*spoil)(struct shm_message *), const char *reason)
{
	struct end own, raw;
	pid_t guest;

	ends_connect(&own, &raw);
	const struct name name = rendezvous_of(own.fd);
	struct shm_message hello = honest_message(raw.fd);

	spoil(&hello);
	guest = MUST(fork());
	if (!guest) {
		const int fd = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
		char control[64];
		struct iovec part = { &hello, sizeof(hello) };
		struct msghdr answer = { NULL, 0, &part, 1, control, sizeof(control), 0 };

		close(own.fd), close(raw.fd);
		MUST(setuid(user));
		AWAIT(!connect(fd, (const struct sockaddr *)&name.address, name.size));
		send(fd, &hello, sizeof(hello), MSG_NOSIGNAL);
		CHECK(recvmsg(fd, &answer, 0) <= 0 || !answer.msg_controllen);
		_exit(0);
	}
	settle(&own, raw.fd, reason);
	CHECK_EQ(child_wait(guest), 0);
}

static void keep(struct shm_message *message)
{
	(void)message;
}

static void other_cookie(struct shm_message *message)
{
	message->cookie++;
}

static void other_version(struct shm_message *message)
{
	message->version++;
}

static void other_magic(struct shm_message *message)
{
	message->magic++;
}

TEST_IN_C(BadPeer, GuestOfAnotherUserGetsNoMemory)
{
	process_require_root();
	greet(STRANGER, keep, "peer_unverified");
}

TEST_IN_C(BadPeer, GuestWithAnotherSocketGetsNoMemory)
{
	greet(getuid(), other_cookie, "peer_unverified");
}

TEST_IN_C(BadPeer, GuestOfAnotherVersionStaysOnTheKernel)
{
	greet(getuid(), other_version, "version");
}

TEST_IN_C(BadPeer, GuestThatSpeaksAnotherProtocolStaysOnTheKernel)
{
	greet(getuid(), other_magic, "protocol");
}

/* Returns whether the mail for that connection is answered within the time that an offer lives. */
static bool is_mail_answered(int session, struct ready_set *ready, int raw)
{
	struct shm_mail mail = { MAIL_OFFER, .ring_size = SHM_MIN_RING,
				 .cookie = honest_message(raw).cookie };
	struct ucred self = { getpid(), geteuid(), getegid() };
	char byte;

	CHECK_EQ(flow_of_socket(&mail.flow, raw), 0);
	ready->mail_count++;
	CHECK_EQ(unix_send(session, &(struct unix_message){ &mail, sizeof(mail), .sender = &self }),
		 sizeof(mail));
	for (int round = 0; round < 50; round++) {
		CHECK_EQ(KERNEL_CALL(SYS_write, raw, "x", 1), 1);
		CHECK_EQ(KERNEL_CALL(SYS_read, raw, &byte, 1), 1);
	}
	return KERNEL_CALL(SYS_read, session, &mail, sizeof(mail)) == sizeof(mail) &&
	       mail.kind == MAIL_ANSWER;
}

static void mail_as_root_and_as_stranger(const struct end raw[3])
{
	const struct name name = rendezvous_of(raw[0].fd);
	struct shm_message message = honest_message(raw[0].fd);
	struct session_memory *shared;
	int session, fds[2];
	char byte;

	do {
		CHECK_EQ(KERNEL_CALL(SYS_write, raw[0].fd, "x", 1), 1);
		CHECK_EQ(KERNEL_CALL(SYS_read, raw[0].fd, &byte, 1), 1);
	} while ((session = unix_connect(unix_socket(), &name)) < 0);
	CHECK_EQ(write(session, &message, sizeof(message)), sizeof(message));
	do {
		CHECK_EQ(KERNEL_CALL(SYS_write, raw[0].fd, "x", 1), 1);
		CHECK_EQ(KERNEL_CALL(SYS_read, raw[0].fd, &byte, 1), 1);
	} while (unix_receive(session, &(struct unix_message){ &message, sizeof(message), fds,
							       .fd_count = 2 }) < 0);
	shared = sys_map(sizeof(*shared), fds[1]);
	CHECK(is_mail_answered(session, &shared->ready[!message.session_side], raw[1].fd));
	MUST(setuid(STRANGER));
	CHECK(!is_mail_answered(session, &shared->ready[!message.session_side], raw[2].fd));
}

TEST_IN_C(BadPeer, SessionGivesNoConnectionOfAUserThatThePeerHasCeasedToBe)
{
	struct pollfd own[3];
	struct end ends[3], raw[3];
	pid_t peer;
	char byte;

	process_require_root();
	for (size_t i = 0; i < 3; i++)
		ends_connect(&raw[i], &ends[i]);
	peer = MUST(fork());
	for (size_t i = 0; i < 3; i++) {
		close(peer ? raw[i].fd : ends[i].fd);
		own[i] = (struct pollfd){ ends[i].fd, POLLIN, 0 };
	}
	if (!peer) {
		mail_as_root_and_as_stranger(raw);
		_exit(0);
	}
	for (bool is_open = true; is_open;) {
		MUST(poll(own, 3, -1));
		for (size_t i = 0; i < 3; i++)
			if (own[i].revents)
				is_open &= read(own[i].fd, &byte, 1) == 1 &&
					   write(own[i].fd, &byte, 1) == 1;
	}
	CHECK_EQ(child_wait(peer), 0);
}

/* Answers the offer that `own` makes with this memory. */
static void answer_with(int memory, uint32_t ring_size)
{
	const int fds[] = { MUST(memory),
			    MUST(sys_memfd("session", sizeof(struct session_memory))) };
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(fds))];
	} rights = { .header = { CMSG_LEN(sizeof(fds)), SOL_SOCKET, SCM_RIGHTS } };
	struct end own, raw;
	struct shm_message message;
	struct iovec part = { &message, sizeof(message) };
	const struct msghdr answer = { NULL, 0, &part, 1, &rights, sizeof(rights), 0 };
	int guest;

	ends_connect(&own, &raw);
	const struct name name = rendezvous_of(own.fd);
	const int listener = squat(&name);

	message = honest_message(raw.fd);
	message.ring_size = ring_size;
	memcpy(rights.space + CMSG_LEN(0), fds, sizeof(fds));
	net_set_blocking(listener, false);
	AWAIT((exchange_with_raw_end(&own, raw.fd), (guest = accept(listener, NULL, NULL)) >= 0));
	MUST(sendmsg(guest, &answer, 0));
	settle(&own, raw.fd, "protocol");
}

TEST_IN_C(BadPeer, MemoryThatCouldShrinkIsRefused)
{
	const int memory = MUST(memfd_create("link", 0));

	MUST(ftruncate(memory, SHM_HEADER_SIZE + 2 * (size_t)SHM_MIN_RING));
	answer_with(memory, SHM_MIN_RING);
}

TEST_IN_C(BadPeer, MemoryShorterThanItsRingsIsRefused)
{
	answer_with(sys_memfd("link", SHM_HEADER_SIZE + SHM_MIN_RING), SHM_MIN_RING);
}

TEST_IN_C(BadPeer, RingThatIsNoPowerOfTwoIsRefused)
{
	answer_with(sys_memfd("link", SHM_HEADER_SIZE + 2 * (size_t)5000), 5000);
}

static _Atomic uint64_t *find_mapping(const char *name)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	void *start = NULL;
	char line[512];

	CHECK(maps);
	while (!start && fgets(line, sizeof(line), maps))
		if (strstr(line, name))
			CHECK_EQ(sscanf(line, "%p", &start), 1);
	fclose(maps);
	CHECK(start);
	return start;
}

/* Mostly values near the true ones, since wild ones are the easiest to refuse. */
static void scribble(unsigned int seed, const _Atomic bool *stop)
{
	_Atomic uint64_t *const areas[] = { find_mapping("shunt-link"),
					    find_mapping("shunt-session") };
	const size_t words[] = { sizeof(struct shm_link_header) / 8,
				 sizeof(struct ready_set[2]) / 8 };

	for (unsigned int turn = 0; !*stop; turn++) {
		const size_t area = turn % 8 == 0;
		_Atomic uint64_t *word =
			&areas[area][(size_t)rand_r(&seed) % words[area] / 16 * 16 +
				     (size_t)rand_r(&seed) % 3];
		const uint64_t noise = (uint64_t)rand_r(&seed);

		if (noise % 64 == 0)
			*word = noise * UINT64_C(0x9e3779b97f4a7c15);
		else if (noise % 2)
			*word ^= noise >> 8 & 7;
		else
			*word += (noise >> 8) % 8192 - 4096;
		if (turn % 16 == 0)
			usleep(20);
	}
}

static void use_every_way(int fd, int set)
{
	static char buffer[100000];
	struct epoll_event event;

	send(fd, buffer, 100, MSG_DONTWAIT | MSG_NOSIGNAL);
	send(fd, buffer, sizeof(buffer), MSG_DONTWAIT | MSG_NOSIGNAL);
	CHECK(recv(fd, buffer, 1000, MSG_DONTWAIT | MSG_PEEK) <= 1000);
	CHECK(recv(fd, buffer, sizeof(buffer), MSG_DONTWAIT) <= (ssize_t)sizeof(buffer));
	net_count(fd, FIONREAD);
	net_readiness(fd);
	MUST(epoll_wait(set, &event, 1, 1));
}

static void suffer_scribbling(const struct end *good, unsigned int seed)
{
	struct stage *const steps = stage_new();
	_Atomic bool *const stop = shared_alloc(sizeof(*stop));
	const int listener = net_listen(NET_IPV4), set = MUST(epoll_create1(0));
	const pid_t peer = MUST(fork());
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT | EPOLLET };
	struct end bad = { 0 };

	if (!peer) {
		close(good->fd);
		bad.fd = net_connect(NET_IPV4, net_port(listener));
		end_make_fast(&bad, false);
		stage_await(steps, 1);
		scribble(seed, stop);
		KERNEL_CALL(SYS_exit_group, 0);
	}
	bad.fd = net_accept(listener);
	end_make_fast(&bad, true);
	AWAIT((ends_exchange(good, NULL), status_is_fast(good->fd)));
	stage_reach(steps, 1);
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, bad.fd, &event));
	for (int round = 0; round < 40; round++) {
		use_every_way(bad.fd, set);
		end_send_fast(good, 100);
		end_receive(good, 100);
	}
	*stop = true;
	CHECK_EQ(child_wait(peer), 0);
	use_every_way(bad.fd, set);
	close(bad.fd), close(set), close(listener);
}

TEST_IN_C(BadPeer, ScribblingOnRingsAndReadySetsHarmsNoOtherConnection)
{
	const int listener = net_listen(NET_IPV4);
	struct sequence echoed = { 1, 0, 0 };

	peer_start(PEER_SHUNT, "connect %d echo", net_port(listener));
	const struct end good = { MUST(accept4(listener, NULL, NULL, SOCK_CLOEXEC)), &echoed,
				  &echoed };

	for (unsigned int seed = 1; seed <= 20; seed++)
		suffer_scribbling(&good, seed);
}

/* Offers that nobody answers hold descriptors only up to the cap, and the rest still meet. */
TEST_IN_C(BadPeer, ManyConnectionsUpgradeWhileSilentOnesFillTheOffers)
{
	enum {
		SILENT = 20,
		BUSY = 50
	};
	struct end own[BUSY], other[BUSY], first, second;
	size_t descriptors;

	case_restart_with("SHUNT_UPGRADE_MAX_OFFERS=4", NULL);
	ends_connect(&first, &second);
	ends_make_fast(&first, &second);
	descriptors = folder_size("/proc/self/fd");
	for (int i = 0; i < SILENT; i++) {
		ends_connect(&own[0], &other[0]);
		for (int round = 0; round < 6; round++)
			exchange_with_raw_end(&own[0], other[0].fd);
	}
	/* The sockets, the offers and a netlink socket. */
	CHECK(folder_size("/proc/self/fd") <= descriptors + 2 * SILENT + 4 + 1);
	for (int i = 0; i < BUSY; i++) {
		ends_connect(&own[i], &other[i]);
		for (int round = 0; round < 12; round++)
			ends_exchange(&own[i], &other[i]);
	}
	for (int i = 0; i < BUSY; i++)
		ends_check_fast(&own[i], &other[i]);
}

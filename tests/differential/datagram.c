/*
 * Makes the same random calls on two pairs of UDP sockets, one through Shunt and one by system
 * calls that it does not see, and demands the same results.
 */
#include <inttypes.h>
#include <net/if.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <sys/epoll.h>

#include "udp/group.h"

#define STEPS 400
#define BATCH 4
#define PARTS 3
/* Well inside what the kernel's default buffer holds, so that neither side drops. */
#define MOST_QUEUED 24
#define MOST_BYTES 70000
#define MOST_SEGMENTS 4
#define STAMPS (STAMPS_KEYED & ~SOF_TIMESTAMPING_TX_SOFTWARE)

enum side {
	PLAIN,
	SHUNT
};

/* What one call was given and left behind. */
struct envelope {
	struct mmsghdr header;
	struct iovec parts[PARTS];
	struct sockaddr_storage name;
	_Alignas(struct cmsghdr) uint8_t control[200];
	uint8_t bytes[LARGEST + 100];
};

static struct {
	uint64_t seed, random;
	int step;
	struct pair pairs[2];
	int sets[2];
	bool connected, is_group, merges;
	int stamp; /* the flag for the kind that it asks for, or 0 */
	size_t largest;
	bool stays_fast; /* so nothing is done that takes it to the kernel for a while */
	size_t queued, queued_bytes, sizes[MOST_QUEUED + BATCH * MOST_SEGMENTS];
	struct envelope envelopes[2][BATCH];
} run;

static size_t below(size_t limit)
{
	return random_below(&run.random, limit);
}

static long call6(enum side side, long number, long a, long b, long c, long d, long e, long f)
{
	long result;

	if (side == PLAIN)
		return kernel_call6(number, a, b, c, d, e, f);
	result = syscall(number, a, b, c, d, e, f);
	return result < 0 ? -errno : result;
}

#define CALL_PAD(side, number, a, b, c, d, e, f, ...) \
	call6(side, number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define CALL(...) CALL_PAD(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

static void agree(const char *what, long plain, long shunt)
{
	if (plain != shunt)
		CASE_FAIL("seed %" PRIu64 ", step %d, %s: the kernel gives %ld and Shunt %ld",
			  run.seed, run.step, what, plain, shunt);
}

/* Splits `size` bytes into parts, of which any may be empty. */
static void lay_out(size_t index, size_t size, size_t part_count)
{
	size_t start = 0;

	for (size_t i = 0; i < part_count; i++) {
		const size_t length = i + 1 == part_count ? size - start : below(size - start + 1);

		for (enum side side = PLAIN; side <= SHUNT; side++) {
			struct envelope *envelope = &run.envelopes[side][index];

			envelope->parts[i] = (struct iovec){ envelope->bytes + start, length };
			envelope->header =
				(struct mmsghdr){ .msg_hdr = { .msg_iov = envelope->parts,
							       .msg_iovlen = part_count } };
		}
		start += length;
	}
}

static long call_in_form(enum side side, bool sends, size_t form, size_t count, int flags)
{
	const int fd = sends ? run.pairs[side].sender : run.pairs[side].receiver;
	struct envelope *first = run.envelopes[side];
	struct msghdr *message = &first->header.msg_hdr;
	struct mmsghdr batch[BATCH];
	long result;

	if (form == 0)
		return CALL(side, sends ? SYS_sendto : SYS_recvfrom, fd, first->parts->iov_base,
			    first->parts->iov_len, flags, message->msg_name,
			    sends ? (long)message->msg_namelen : (long)&message->msg_namelen);
	if (form == 1)
		return CALL(side, sends ? SYS_sendmsg : SYS_recvmsg, fd, message, flags);
	if (form == 2)
		return CALL(side, sends ? SYS_writev : SYS_readv, fd, first->parts,
			    message->msg_iovlen);
	if (form == 3)
		return CALL(side, sends ? SYS_write : SYS_read, fd, first->parts->iov_base,
			    first->parts->iov_len);
	for (size_t i = 0; i < count; i++)
		batch[i] = first[i].header;
	result = CALL(side, sends ? SYS_sendmmsg : SYS_recvmmsg, fd, batch, count, flags, NULL);
	for (size_t i = 0; i < count; i++)
		first[i].header = batch[i];
	return result;
}

static size_t parts_for(size_t form)
{
	return form == 0 || form == 3 ? 1 : 1 + below(PARTS);
}

static void add_control(size_t index, int level, int type, const void *value, size_t size)
{
	for (enum side side = PLAIN; side <= SHUNT; side++) {
		struct envelope *envelope = &run.envelopes[side][index];
		struct msghdr *message = &envelope->header.msg_hdr;
		uint8_t *end = envelope->control + message->msg_controllen;

		memcpy(end, &(struct cmsghdr){ CMSG_LEN(size), level, type },
		       sizeof(struct cmsghdr));
		memcpy(end + CMSG_LEN(0), value, size);
		message->msg_control = envelope->control;
		message->msg_controllen += CMSG_SPACE(size);
	}
}

/* Some of it is wrong. Returns the size of the segments, or 0. */
static uint16_t prepare_control(size_t index, size_t size)
{
	const int traffic_class = (int)below(run.stays_fast ? 256 : 260),
		  stamps = below(2) ? run.stamp : 0;
	const struct in6_pktinfo origin = { 0 };
	uint16_t segment = 0;

	if (!below(3))
		add_control(index, SOL_IP, IP_TOS, &traffic_class,
			    run.stays_fast || below(9) ? sizeof(int) : 2);
	if (!below(3))
		add_control(index, SOL_IPV6, IPV6_TCLASS, &traffic_class, sizeof(int));
	if (!below(4) && !(run.stays_fast && run.connected))
		add_control(index, SOL_IP, IP_PKTINFO, &origin, sizeof(struct in_pktinfo));
	if (!below(4))
		add_control(index, SOL_SOCKET, SO_TIMESTAMPING, &stamps, sizeof(stamps));
	/* A device need not leave segments together, nor need a move to the kernel. */
	if (!below(2) && size < 4000 &&
	    !(run.merges && (run.is_group || !run.stays_fast || run.stamp))) {
		segment = (uint16_t)(size / (1 + below(MOST_SEGMENTS)) + 1);
		add_control(index, SOL_UDP, UDP_SEGMENT, &segment, sizeof(segment));
	}
	return segment;
}

static void expect(size_t size, size_t segment)
{
	do {
		const size_t length = segment && segment < size && !run.merges ? segment : size;

		run.sizes[run.queued++] = length;
		run.queued_bytes += length;
		size -= length;
	} while (size);
}

static void prepare_send(size_t index, size_t size, size_t form)
{
	const bool named = below(run.connected ? 3 : 40) != (run.connected ? 1 : 0);
	const size_t mistake = below(60);
	const uint64_t content = random_next(&run.random);

	lay_out(index, size, parts_for(form));
	for (enum side side = PLAIN; side <= SHUNT; side++) {
		struct envelope *envelope = &run.envelopes[side][index];
		struct msghdr *message = &envelope->header.msg_hdr;

		pattern_fill(envelope->bytes, size, content, 0);
		message->msg_name = named ? &run.pairs[side].to : NULL;
		message->msg_namelen = named ? run.pairs[side].to.size : 0;
		if (mistake == 0)
			envelope->parts->iov_base = NULL;
		else if (mistake == 1 && named)
			message->msg_namelen = 7;
	}
}

static void send_some(void)
{
	const size_t form = below(5), count = form == 4 ? 1 + below(BATCH) : 1;
	size_t sizes[BATCH] = { 0 }, segments[BATCH] = { 0 }, room = MOST_BYTES - run.queued_bytes;
	long results[2];

	if (run.queued >= MOST_QUEUED)
		return;
	for (size_t i = 0; i < count; i++) {
		sizes[i] = below(10) ? random_size(&run.random, run.largest) : 0;
		sizes[i] = sizes[i] > room ? below(room + 1) : sizes[i];
		room -= sizes[i];
		prepare_send(i, below(50) ? sizes[i] : LARGEST + 50, form);
		if ((form == 1 || form == 4) && !below(3))
			segments[i] = prepare_control(i, sizes[i]);
	}
	for (enum side side = PLAIN; side <= SHUNT; side++)
		results[side] = call_in_form(side, true, form, count, 0);
	agree("send", results[PLAIN], results[SHUNT]);
	/* writev alone sends nothing for no bytes. */
	for (long i = 0; i < (form == 4 ? results[PLAIN] : results[PLAIN] >= (form == 2)); i++) {
		agree("length sent", run.envelopes[PLAIN][i].header.msg_len,
		      run.envelopes[SHUNT][i].header.msg_len);
		expect(sizes[i], segments[i]);
	}
}

/* Times differ from call to call, and so do the two senders' ports. */
static void blur(enum side side, struct envelope *envelope)
{
	struct msghdr *message = &envelope->header.msg_hdr;
	const uint16_t port = htons(net_port(run.pairs[side].sender));
	uint8_t *name = (uint8_t *)&envelope->name;

	if (!memcmp(name + 2, &port, sizeof(port)))
		memset(name + 2, 0, sizeof(port));
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR(message, header))
		if (header->cmsg_level == SOL_SOCKET && header->cmsg_len >= CMSG_LEN(0))
			memset(CMSG_DATA(header), 0,
			       header->cmsg_len < CMSG_LEN(16) ? header->cmsg_len - CMSG_LEN(0)
							       : 16);
}

static void compare_received(size_t index, size_t room)
{
	struct envelope *plain = &run.envelopes[PLAIN][index],
			*shunt = &run.envelopes[SHUNT][index];

	agree("length", plain->header.msg_len, shunt->header.msg_len);
	agree("flags", plain->header.msg_hdr.msg_flags, shunt->header.msg_hdr.msg_flags);
	agree("name size", plain->header.msg_hdr.msg_namelen, shunt->header.msg_hdr.msg_namelen);
	agree("control size", (long)plain->header.msg_hdr.msg_controllen,
	      (long)shunt->header.msg_hdr.msg_controllen);
	blur(PLAIN, plain);
	blur(SHUNT, shunt);
	agree("name", 0, memcmp(&plain->name, &shunt->name, sizeof(plain->name)));
	agree("control", 0, memcmp(plain->control, shunt->control, sizeof(plain->control)));
	agree("bytes", 0, memcmp(plain->bytes, shunt->bytes, room + 8));
}

static void prepare_receive(size_t index, size_t room, size_t form)
{
	static const socklen_t name_rooms[] = { 0, 2, 8, 16, 28, 128 };
	const socklen_t name_room = name_rooms[below(6)];
	/* A member's filter makes the kernel use room for a count of drops. */
	const size_t control_room =
		below(2) || run.is_group ? sizeof(run.envelopes[0][0].control) : below(100);
	const bool named = below(4);

	lay_out(index, room, parts_for(form));
	for (enum side side = PLAIN; side <= SHUNT; side++) {
		struct envelope *envelope = &run.envelopes[side][index];
		struct msghdr *message = &envelope->header.msg_hdr;

		memset(envelope->bytes, 0xee, room + 8);
		memset(&envelope->name, 0, sizeof(envelope->name));
		memset(envelope->control, 0, sizeof(envelope->control));
		message->msg_name = named ? &envelope->name : NULL;
		message->msg_namelen = name_room;
		message->msg_control = envelope->control;
		message->msg_controllen = control_room;
	}
}

static void receive_some(void)
{
	const size_t form = below(5);
	/*
	 * Over RDMA a datagram takes time, so only those that are known to be coming are asked for.
	 */
	const bool waits = test_path() == SHUNT_PATH_RDMA && run.queued;
	size_t count = form == 4 ? 1 + below(BATCH) : 1, rooms[BATCH] = { 0 }, taken;
	const int flags = (below(4) ? 0 : MSG_PEEK) | (below(4) ? 0 : MSG_TRUNC);
	long results[2];

	if (waits && count > run.queued)
		count = run.queued;
	if ((form == 2 || form == 3) && !run.queued)
		return;
	for (size_t i = 0; i < count; i++) {
		rooms[i] = below(2) ? LARGEST : random_size(&run.random, LARGEST) - 1;
		prepare_receive(i, rooms[i], form);
	}
	for (enum side side = PLAIN; side <= SHUNT; side++)
		results[side] =
			call_in_form(side, false, form, count, flags | (waits ? 0 : MSG_DONTWAIT));
	agree("receive", results[PLAIN], results[SHUNT]);
	taken = results[PLAIN] < 0 ? 0 : (size_t)(form == 4 ? results[PLAIN] : 1);
	for (size_t i = 0; i < count; i++)
		compare_received(i, rooms[i]);
	if (form == 2 || form == 3 ? !rooms[0] : flags & MSG_PEEK)
		return;
	for (; taken; taken--) {
		run.queued_bytes -= run.sizes[0];
		memmove(run.sizes, run.sizes + 1, --run.queued * sizeof(*run.sizes));
	}
}

/* Only a send's own stamps are compared, since they are there when it returns. */
static void read_stamp(void)
{
	long results[2];
	int events[2];

	prepare_receive(0, 0, 1);
	for (enum side side = PLAIN; side <= SHUNT; side++) {
		struct pollfd entry = { run.pairs[side].sender, 0, 0 };

		CALL(side, SYS_ppoll, &entry, 1, &(struct timespec){ 0 }, NULL, 8);
		events[side] = entry.revents;
		results[side] = CALL(side, SYS_recvmsg, entry.fd,
				     &run.envelopes[side]->header.msg_hdr, MSG_ERRQUEUE);
	}
	agree("errors polled", events[PLAIN], events[SHUNT]);
	agree("error queue", results[PLAIN], results[SHUNT]);
	compare_received(0, 0);
}

static void look(void)
{
	long sizes[2], events[2], ready[2];

	for (enum side side = PLAIN; side <= SHUNT; side++) {
		struct pollfd entry = { run.pairs[side].receiver, -1, 0 };
		struct epoll_event event = { 0 };
		int size = -1;

		CALL(side, SYS_ioctl, entry.fd, FIONREAD, &size);
		CALL(side, SYS_ppoll, &entry, 1, &(struct timespec){ 0 }, NULL, 8);
		CALL(side, SYS_epoll_pwait, run.sets[side], &event, 1, 0, NULL, 8);
		sizes[side] = size;
		events[side] = entry.revents;
		ready[side] = event.events;
	}
	agree("FIONREAD", sizes[PLAIN], sizes[SHUNT]);
	agree("poll", events[PLAIN], events[SHUNT]);
	agree("epoll", ready[PLAIN], ready[SHUNT]);
}

static void set_both(bool of_sender, int level, int name, int value)
{
	long results[2];

	for (enum side side = PLAIN; side <= SHUNT; side++)
		results[side] = CALL(side, SYS_setsockopt,
				     of_sender ? run.pairs[side].sender : run.pairs[side].receiver,
				     level, name, &value, sizeof(value));
	agree("setsockopt", results[PLAIN], results[SHUNT]);
}

static void set_option(void)
{
	static const int flags[][2] = {
		{ SOL_SOCKET, SO_TIMESTAMP },	  { SOL_SOCKET, SO_TIMESTAMPNS },
		{ SOL_SOCKET, SO_TIMESTAMP_NEW }, { SOL_SOCKET, SO_RXQ_OVFL },
		{ SOL_SOCKET, SO_REUSEADDR },	  { SOL_SOCKET, SO_REUSEPORT },
		{ SOL_IP, IP_PKTINFO },		  { SOL_IPV6, IPV6_RECVPKTINFO },
		{ SOL_IP, IP_RECVTTL },		  { SOL_IPV6, IPV6_RECVHOPLIMIT },
		{ SOL_IP, IP_RECVTOS },		  { SOL_IPV6, IPV6_RECVTCLASS },
	};
	static const int numbers[][2] = { { SOL_IP, IP_TOS },
					  { SOL_IPV6, IPV6_TCLASS },
					  { SOL_IP, IP_TTL },
					  { SOL_IPV6, IPV6_UNICAST_HOPS } };
	const int *flag = flags[below(sizeof(flags) / sizeof(*flags))], *number = numbers[below(4)];
	const size_t kind = below(40);

	/* The kernel notes some of this on arrival. */
	if (run.queued)
		return;
	if (kind == 0 && !run.stays_fast) {
		set_both(true, number[0], number[1], 1 + (int)below(255));
	} else if (kind < 4 && test_path() != SHUNT_PATH_RDMA) {
		run.merges = below(2);
		set_both(false, SOL_UDP, UDP_GRO, run.merges);
	} else if (kind < 8) {
		set_both(true, SOL_SOCKET, SO_TIMESTAMPING, STAMPS | (below(2) ? run.stamp : 0));
	} else {
		set_both(false, flag[0], flag[1], (int)below(2));
	}
}

/* The sides differ in their ports. */
static void join_group(enum side side, enum net_family family)
{
	struct pair *pair = &run.pairs[side];

	pair->to = group_address(family, 1);
	((struct sockaddr_in *)&pair->to.storage)->sin_port = htons(net_port(pair->receiver));
	group_set(pair->receiver, MCAST_JOIN_GROUP, &pair->to, NULL);
}

static void open_side(enum side side, enum net_family family, bool wildcard)
{
	const struct net_address local =
		wildcard ? address_any(family, 0) : net_address_for(family, 0);
	struct pair *pair = &run.pairs[side];

	*pair = (struct pair){ .sender = net_socket(family, SOCK_DGRAM),
			       .receiver = net_socket(family, SOCK_DGRAM) };
	MUST(bind(pair->receiver, &local.any, local.size));
	pair->to = net_address_for(family, net_port(pair->receiver));
	if (run.is_group)
		join_group(side, family);
	net_set_option(pair->sender, SOL_SOCKET, SO_TIMESTAMPING, STAMPS);
	if (run.connected)
		MUST(connect(pair->sender, &pair->to.any, pair->to.size));
	/* A set that was made unseen would keep both sides on the kernel. */
	run.sets[side] = MUST(epoll_create1(0));
	CHECK_EQ(CALL(side, SYS_epoll_ctl, run.sets[side], EPOLL_CTL_ADD, pair->receiver,
		      &(struct epoll_event){ .events = EPOLLIN | EPOLLOUT }),
		 0);
}

/* Half of the rounds start fast, and the others move in the middle of their calls. */
static void play(uint64_t seed)
{
	const bool starts_fast = seed % 2 || test_path() == SHUNT_PATH_RDMA;
	bool wildcard;

	run.seed = run.random = seed;
	run.queued = run.queued_bytes = 0;
	run.connected = below(2);
	run.merges = false;
	/* The kernel loses the stamp of a group's datagram that it has to fragment. */
	run.largest = run.is_group && below(2) ? 1400 : LARGEST;
	run.stamp = (run.is_group && run.largest == LARGEST) || !below(3)
			    ? 0
			    : SOF_TIMESTAMPING_TX_SCHED;
	run.stays_fast = starts_fast;
	wildcard = below(2) || run.is_group;
	for (enum side side = PLAIN; side <= SHUNT; side++)
		open_side(side, (enum net_family)(run.is_group ? seed / 2 % 2 : seed % 3),
			  wildcard);
	if (starts_fast)
		pair_make_fast(&run.pairs[SHUNT]);
	for (run.step = 0; run.step < STEPS; run.step++) {
		const size_t action = below(12);

		if (test_path() == SHUNT_PATH_RDMA && run.queued)
			net_await(run.pairs[SHUNT].receiver, POLLIN);
		if (action < 3)
			send_some();
		else if (action < 7)
			receive_some();
		else if (action < 9)
			look();
		else if (action < 11)
			read_stamp();
		else
			set_option();
	}
	if (starts_fast && test_has_shunt() &&
	    status_of(run.pairs[SHUNT].sender).fast_bytes_sent <= 1000)
		CASE_FAIL("seed %" PRIu64 " left the fast path: %s", seed,
			  status_of(run.pairs[SHUNT].sender).reason);
	for (enum side side = PLAIN; side <= SHUNT; side++) {
		pair_close(&run.pairs[side]);
		close(run.sets[side]);
	}
}

static void play_all(void)
{
	const uint64_t first = test_number("SHUNT_TEST_SEED", 1);
	const size_t rounds = test_scaled(test_number("SHUNT_TEST_ROUNDS", 100));

	for (uint64_t seed = first; seed < first + rounds; seed++)
		play(seed);
}

TEST_IN_C(DatagramDifferential, RandomCallsGiveTheKernelsResults)
{
	play_all();
}

TEST_IN_C(ShmDatagramDifferential, RandomCallsOnAGroupGiveTheKernelsResults)
{
	group_set_up(NULL);
	run.is_group = true;
	play_all();
}

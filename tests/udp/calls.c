/* What the calls on a UDP socket return: sizes, addresses, control messages and errors. */
#include <limits.h>
#include <linux/filter.h>
#include <linux/net_tstamp.h>
#include <linux/sockios.h>
#include <netinet/udp.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>

#include <pthread.h>
#include <sys/epoll.h>

#include "udp/pair.h"

struct inbox {
	struct msghdr message;
	struct iovec part;
	uint8_t bytes[2048];
	_Alignas(struct cmsghdr) char control[256];
};

static size_t receive_message(int fd, struct inbox *inbox)
{
	inbox->part = (struct iovec){ inbox->bytes, sizeof(inbox->bytes) };
	inbox->message = (struct msghdr){ .msg_iov = &inbox->part,
					  .msg_iovlen = 1,
					  .msg_control = inbox->control,
					  .msg_controllen = sizeof(inbox->control) };
	return (size_t)MUST(recvmsg(fd, &inbox->message, 0));
}

static uint64_t nanoseconds(const struct timespec *time)
{
	return (uint64_t)time->tv_sec * 1000000000 + (uint64_t)time->tv_nsec;
}

static uint64_t wall_clock(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return nanoseconds(&now);
}

TEST_IN_C(Datagram, EverySizeArrivesWholeAndALargerOneIsRefused)
{
	static const size_t sizes[] = { 0, 1, 1316, 1472, 1473, 4097, LARGEST };
	static const char huge[65528];

	for (enum net_family family = NET_IPV4; family <= NET_MAPPED; family++) {
		struct pair pair = pair_fast(family);
		const size_t limit = family == NET_IPV6 ? 65527 : LARGEST;

		for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++)
			pair_exchange_fast(&pair, sizes[i]);
		CHECK_FAILS(sendto(pair.sender, huge, limit + 1, 0, &pair.to.any, pair.to.size),
			    EMSGSIZE);
		pair_exchange_fast(&pair, limit);
		pair_close(&pair);
	}
}

TEST_IN_C(Datagram, SizesAcrossTheWholeRangeKeepTheirBoundaries)
{
	struct pair pair = pair_fast(NET_IPV4);
	const size_t step = test_path() == SHUNT_PATH_RDMA ? 2729 : 13;

	for (size_t size = 0; size <= LARGEST; size += size < 200 && step < 100 ? 1 : step)
		pair_exchange(&pair, size);
	pair_exchange_fast(&pair, SMALL);
}

static void exchange_batch(const struct pair *fast, const struct pair *plain)
{
	struct mmsghdr messages[100];
	struct iovec parts[100];
	uint32_t numbers[100], got;

	for (uint32_t i = 0; i < 100; i++) {
		const struct net_address *to = i >= 70 && i < 75 ? &plain->to : &fast->to;

		numbers[i] = i;
		parts[i] = (struct iovec){ &numbers[i], sizeof(*numbers) };
		messages[i].msg_hdr =
			(struct msghdr){ (void *)to, to->size, &parts[i], 1, NULL, 0, 0 };
	}
	CHECK_EQ(sendmmsg(fast->sender, messages, 100, 0), 100);
	for (uint32_t i = 0; i < 100; i++) {
		CHECK_EQ(messages[i].msg_len, sizeof(*numbers));
		messages[i].msg_hdr.msg_name = NULL;
	}
	CHECK_EQ(recvmmsg(fast->receiver, messages, 95, 0, NULL), 95);
	for (uint32_t i = 0; i < 95; i++)
		CHECK_EQ(numbers[i], i < 70 ? i : i + 5);
	for (uint32_t i = 70; i < 75; i++) {
		CHECK_EQ(KERNEL_CALL(SYS_read, plain->receiver, &got, sizeof(got)), sizeof(got));
		CHECK_EQ(got, i);
	}
}

TEST_IN_C(Datagram, BatchesKeepTheirOrderAcrossFastAndPlainDestinations)
{
	const struct pair fast = pair_fast(NET_IPV4), plain = pair_open(NET_IPV4);
	const size_t size = test_has_shunt() ? 95 * sizeof(uint32_t) : 0;
	struct shunt_status before;

	do {
		before = status_of(fast.sender);
		exchange_batch(&fast, &plain);
	} while (lease_lapsed(&fast, &before, size));
	CHECK_EQ(status_of(fast.sender).fast_bytes_sent - before.fast_bytes_sent, size);
}

static void send_between_others(struct pair pair, struct net_address unusual, socklen_t size)
{
	struct net_address with_room[2] = { unusual };
	struct parcel parcel;

	for (int i = 0; i < 7; i++) {
		parcel_init(&parcel, &pair, SMALL);
		if (i == 3) {
			parcel.message.msg_name = with_room;
			parcel.message.msg_namelen = size;
		}
		CHECK_EQ(sendmsg(pair.sender, &parcel.message, 0), SMALL);
	}
	await_arrivals();
	for (int i = 0; i < 7; i++)
		pair_receive(&pair, SMALL);
}

TEST_IN_C(Datagram, AnUnusualFormOfTheAddressKeepsItsPlaceInTheOrder)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct net_address to = pair.to;

	to.any.sa_family = AF_UNSPEC;
	send_between_others(pair, to, to.size);
	pair = pair_fast(NET_IPV4);
	send_between_others(pair, pair.to, sizeof(struct sockaddr_storage) + 1);
	pair = pair_fast(NET_IPV6);
	send_between_others(pair, pair.to, offsetof(struct sockaddr_in6, sin6_scope_id));
	pair = pair_fast(NET_IPV6);
	to = pair.to;
	((struct sockaddr_in6 *)&to.storage)->sin6_scope_id = 1;
	send_between_others(pair, to, to.size);
}

static _Atomic bool is_done;

static void *make_sets(void *unused)
{
	while (!is_done)
		close(MUST(epoll_create1(EPOLL_CLOEXEC)));
	return unused;
}

/*
 * For a moment each is an epoll set that Shunt does not know. The name keeps it from the library's
 * build with ThreadSanitizer, which misses Shunt's closes and takes a number's reuse for a race.
 */
TEST_IN_C(ShmDatagram, SetsThatAreMadeAndClosedMeanwhileKeepNothingOnTheKernel)
{
	pthread_t thread;

	CHECK_EQ(pthread_create(&thread, NULL, make_sets, NULL), 0);
	for (int i = 0; i < 50; i++) {
		const struct pair pair = pair_fast(NET_IPV4);

		pair_close(&pair);
	}
	is_done = true;
	CHECK_EQ(pthread_join(thread, NULL), 0);
}

TEST_IN_C(Datagram, ABatchWaitsForOneOrUntilItsTimeoutHasPassed)
{
	struct pair pair = pair_fast(NET_IPV4);
	uint8_t bytes[SMALL];
	struct iovec part = { bytes, sizeof(bytes) };
	struct mmsghdr messages[4];
	struct timespec timeout = { 0 };

	for (int i = 0; i < 4; i++)
		messages[i].msg_hdr = (struct msghdr){ .msg_iov = &part, .msg_iovlen = 1 };
	for (int i = 0; i < 3; i++)
		pair_send(&pair, SMALL);
	await_arrivals();
	CHECK_EQ(recvmmsg(pair.receiver, messages, 4, 0, &timeout), 1);
	CHECK_EQ(recvmmsg(pair.receiver, messages, 4, MSG_WAITFORONE, NULL), 2);
	CHECK_FAILS(recvmmsg(pair.receiver, messages, 4, MSG_DONTWAIT, NULL), EAGAIN);
	timeout.tv_nsec = -1;
	CHECK_FAILS(recvmmsg(pair.receiver, messages, 4, 0, &timeout), EINVAL);
}

TEST_IN_C(Datagram, AReceiverThatOnlyUsesNamelessBatchesIsUpgraded)
{
	struct pair pair = pair_open(NET_IPV4);
	uint8_t bytes[SMALL];
	struct iovec part = { bytes, sizeof(bytes) };
	struct mmsghdr messages[2] = { { .msg_hdr = { .msg_iov = &part, .msg_iovlen = 1 } } };

	messages[1] = messages[0];
	do {
		pair_send(&pair, SMALL);
		pair_send(&pair, SMALL);
		CHECK_EQ(recvmmsg(pair.receiver, messages, 2, 0, NULL), 2);
		pause_for_upgrade();
	} while (status_of(pair.receiver).receive_path != test_path());
}

static void *send_late(void *pair)
{
	AWAIT(task_is_asleep(getpid()));
	usleep(15000);
	pair_send_plainly(pair, SMALL);
	return NULL;
}

/* The kernel looks at the timeout only once a datagram has come. */
TEST_IN_C(Datagram, ABatchEndsWithADatagramThatComesAfterItsTimeout)
{
	struct pair pair = pair_open(NET_IPV4);
	struct mmsghdr messages[2] = { 0 };

	for (int i = 0; i < 20; i++) {
		struct timespec timeout = { 0, 10000000 };
		pthread_t sender;

		CHECK_EQ(pthread_create(&sender, NULL, send_late, &pair), 0);
		CHECK_EQ(recvmmsg(pair.receiver, messages, 2, 0, &timeout), 1);
		CHECK_EQ(timeout.tv_nsec, 0);
		pthread_join(sender, NULL);
	}
}

TEST_IN_C(Datagram, ABatchTakesWhatHasBeenPeekedPast)
{
	struct pair pair = pair_open(NET_IPV4);
	uint8_t bytes[SMALL];
	struct iovec part = { bytes, sizeof(bytes) };
	struct mmsghdr messages[2] = { { .msg_hdr = { .msg_iov = &part, .msg_iovlen = 1 } } };

	net_set_option(pair.receiver, SOL_SOCKET, SO_PEEK_OFF, 0);
	for (int i = 0; i < 40; i++) {
		pair_send(&pair, SMALL);
		net_await(pair.receiver, POLLIN);
		CHECK_EQ(recv(pair.receiver, bytes, SMALL, MSG_PEEK), SMALL);
		CHECK_EQ(recvmmsg(pair.receiver, messages, 2, MSG_DONTWAIT, NULL), 1);
	}
}

TEST_IN_C(Datagram, ABatchIsNotCutShortByTheErrorQueue)
{
	struct pair pair = pair_open(NET_IPV4);
	const struct pair closed = pair_open(NET_IPV4);
	struct mmsghdr messages[4] = { 0 };

	net_set_option(pair.receiver, SOL_IP, IP_RECVERR, 1);
	pair_make_fast(&pair);
	pair_close(&closed);
	CHECK_EQ(sendto(pair.receiver, "x", 1, 0, &closed.to.any, closed.to.size), 1);
	net_await(pair.receiver, POLLERR);
	CHECK_FAILS(recvmmsg(pair.receiver, messages, 4, MSG_DONTWAIT, NULL), ECONNREFUSED);
	for (int flags = 0; flags <= MSG_DONTWAIT; flags += MSG_DONTWAIT) {
		pair_send(&pair, SMALL);
		pair_send(&pair, SMALL);
		await_arrivals();
		CHECK_EQ(recvmmsg(pair.receiver, messages, 2, flags, NULL), 2);
	}
}

TEST_IN_C(Datagram, TimestampsTellWhenItArrivedAndNotWhenItWasRead)
{
	static const int names[] = { SO_TIMESTAMP, SO_TIMESTAMPNS, SO_TIMESTAMPING };
	const int software = SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE;
	struct inbox inbox;

	for (int i = 0; i < 3; i++) {
		struct pair pair = pair_open(NET_IPV4);
		struct timespec stamp;
		uint64_t before, after;
		bool through_kernel;

		net_set_option(pair.receiver, SOL_SOCKET, names[i], i == 2 ? software : 1);
		/* The kernel turns its stamping on from a work queue. */
		usleep(100000);
		pair_make_fast(&pair);
		do {
			before = wall_clock();
			pair_send(&pair, SMALL);
			net_await(pair.receiver, POLLIN);
			after = wall_clock();
			through_kernel = kernel_has_input(pair.receiver);
			usleep(5000);
			receive_message(pair.receiver, &inbox);
		} while (through_kernel && test_path() == SHUNT_PATH_RDMA);
		CHECK_EQ(through_kernel, !test_has_shunt());
		CHECK(control_find(&inbox.message, SOL_SOCKET, names[i]));
		memcpy(&stamp, control_find(&inbox.message, SOL_SOCKET, names[i]), sizeof(stamp));
		stamp.tv_nsec *= i ? 1 : 1000;
		CHECK(nanoseconds(&stamp) + 1000 >= before && nanoseconds(&stamp) <= after);
		pair_close(&pair);
	}
}

TEST_IN_C(Datagram, TheStampOfTheLastOneCanBeAskedFor)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct timespec stamp;
	uint64_t before;

	ioctl(pair.receiver, SIOCGSTAMPNS, &stamp);
	before = wall_clock();
	pair_exchange_fast(&pair, SMALL);
	MUST(ioctl(pair.receiver, SIOCGSTAMPNS, &stamp));
	CHECK(nanoseconds(&stamp) >= before && nanoseconds(&stamp) <= wall_clock());
}

/* Reads all that is queued, and then learns the number of drops from one more datagram. */
static void check_overflow(struct pair *pairs, size_t count, size_t sent_by_each)
{
	const int fd = pairs->receiver;
	const size_t room = (size_t)net_option(fd, SOL_SOCKET, SO_RCVBUF) / 1000 + 1;
	size_t received = 0, plain = 0;
	struct inbox inbox;
	uint32_t drops;

	for (size_t i = 0; i < sent_by_each * count; i++) {
		const struct shunt_status before = status_of(pairs[i % count].sender);

		pair_send(&pairs[i % count], 1000);
		plain += lease_lapsed(&pairs[i % count], &before, 1000);
	}
	await_arrivals();
	for (; net_readiness(fd) & POLLIN; received++) {
		CHECK_EQ(receive_message(fd, &inbox), 1000);
		/* Those that came first are the ones that are kept. */
		if (count == 1 && !plain)
			pattern_check(inbox.bytes, 1000, pairs->received++, 0);
	}
	CHECK(received >= 4);
	CHECK(received <= room + (plain < room ? plain : room));
	pair_send(pairs, SMALL);
	CHECK_EQ(receive_message(fd, &inbox), SMALL);
	CHECK(control_find(&inbox.message, SOL_SOCKET, SO_RXQ_OVFL));
	memcpy(&drops, control_find(&inbox.message, SOL_SOCKET, SO_RXQ_OVFL), sizeof(drops));
	CHECK_EQ(drops + received, sent_by_each * count);
	CHECK_EQ(status_of(fd).fast_bytes_received >= 4000, test_has_shunt());

	/* The count never runs backwards, whichever way the next one comes. */
	pair_send_plainly(pairs, SMALL);
	CHECK_EQ(receive_message(fd, &inbox), SMALL);
	CHECK(control_find(&inbox.message, SOL_SOCKET, SO_RXQ_OVFL));
	CHECK(!memcmp(&drops, control_find(&inbox.message, SOL_SOCKET, SO_RXQ_OVFL),
		      sizeof(drops)));
}

TEST_IN_C(Datagram, AnOverflowDropsAndCountsWithoutBlockingTheSender)
{
	struct pair pair = pair_fast(NET_IPV4);

	net_set_option(pair.receiver, SOL_SOCKET, SO_RCVBUF, 8192);
	net_set_option(pair.receiver, SOL_SOCKET, SO_RXQ_OVFL, 1);
	check_overflow(&pair, 1, test_scaled(2000));
}

TEST_IN_C(ShmDatagram, TheKernelsDropsAreToldWithTheNextFastOne)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct inbox inbox;
	uint32_t received = 0, drops;

	net_set_option(pair.receiver, SOL_SOCKET, SO_RCVBUF, 8000);
	net_set_option(pair.receiver, SOL_SOCKET, SO_RXQ_OVFL, 1);
	pair_make_fast(&pair);
	for (int i = 0; i < 40; i++)
		pair_send_plainly(&pair, 1000);
	for (; recv(pair.receiver, inbox.bytes, 1000, MSG_DONTWAIT) > 0; received++)
		continue;
	pair_send(&pair, SMALL);
	while (receive_message(pair.receiver, &inbox) != SMALL)
		received++;
	CHECK(control_find(&inbox.message, SOL_SOCKET, SO_RXQ_OVFL));
	memcpy(&drops, control_find(&inbox.message, SOL_SOCKET, SO_RXQ_OVFL), sizeof(drops));
	CHECK_EQ(drops + received, 40);
}

TEST_IN_C(Datagram, TheReceiveBufferBoundsAllSendersTogether)
{
	struct pair pairs[4] = { pair_fast(NET_IPV4) };

	for (int i = 1; i < 4; i++) {
		pairs[i] = pair_beside(pairs);
		pair_make_fast(&pairs[i]);
	}
	net_set_option(pairs->receiver, SOL_SOCKET, SO_RCVBUF, 8192);
	net_set_option(pairs->receiver, SOL_SOCKET, SO_RXQ_OVFL, 1);
	check_overflow(pairs, 4, 30);
}

TEST_IN_C(ShmDatagram, ALargerReceiveBufferTakesEffect)
{
	struct pair pair = pair_fast(NET_IPV4);
	const int size = 4 << 20;

	if (setsockopt(pair.receiver, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof(size)))
		case_skip("no permission to exceed net.core.rmem_max");
	pair_make_fast(&pair);
	for (int i = 0; i < 40; i++)
		pair_send(&pair, 30000);
	CHECK_EQ(kernel_has_input(pair.receiver), !test_has_shunt());
	for (int i = 0; i < 40; i++)
		pair_receive(&pair, 30000);
}

TEST_IN_C(Datagram, ASenderThatForbidsFragmentsIsRefusedAboveTheMtu)
{
	struct pair pair = pair_open(NET_IPV6);
	static const char large[65527];

	net_set_option(pair.sender, SOL_IPV6, IPV6_DONTFRAG, 1);
	pair_make_fast(&pair);
	CHECK_FAILS(sendto(pair.sender, large, sizeof(large), 0, &pair.to.any, pair.to.size),
		    EMSGSIZE);
	pair_exchange_fast(&pair, 1000);
}

TEST_IN_C(Datagram, PiecesSentWithMoreMakeOneDatagramInItsPlace)
{
	struct pair pair = pair_fast(NET_IPV4);
	char text[16];

	pair_send(&pair, SMALL);
	CHECK_EQ(sendto(pair.sender, "one ", 4, MSG_MORE, &pair.to.any, pair.to.size), 4);
	CHECK_EQ(sendto(pair.sender, "two", 4, 0, &pair.to.any, pair.to.size), 4);
	pair_send(&pair, SMALL);
	pair_receive(&pair, SMALL);
	CHECK_EQ(recv(pair.receiver, text, sizeof(text), 0), 8);
	CHECK(!strcmp(text, "one two"));
	pair_receive(&pair, SMALL);
	pair_make_fast(&pair);
	CHECK_EQ(sendto(pair.sender, "one ", 4, MSG_MORE, &pair.to.any, pair.to.size), 4);
	status_check_reason(pair.sender, "kernel_call");
}

TEST_IN_C(Datagram, ASocketFilterSeesEveryLaterDatagram)
{
	struct sock_filter drop_all = BPF_STMT(BPF_RET | BPF_K, 0);
	const struct sock_fprog program = { 1, &drop_all };
	struct pair pair = pair_fast(NET_IPV4);

	pair_send(&pair, SMALL);
	MUST(setsockopt(pair.receiver, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program)));
	pair_send(&pair, SMALL);
	await_arrivals();
	pair_receive(&pair, SMALL);
	check_is_empty(pair.receiver);
	status_check_reason(pair.receiver, "socket_option");
	net_set_option(pair.receiver, SOL_SOCKET, SO_DETACH_FILTER, 0);
	pair.received++;
	pair_make_fast(&pair);
}

TEST_IN_C(Datagram, ControlMessagesThatOnlyTheKernelHasKeepItThere)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct inbox inbox;

	net_set_option(pair.receiver, SOL_IP, IP_RECVORIGDSTADDR, 1);
	pair_send(&pair, SMALL);
	receive_message(pair.receiver, &inbox);
	CHECK(control_find(&inbox.message, SOL_IP, IP_ORIGDSTADDR));
	status_check_reason(pair.receiver, "socket_option");
}

TEST_IN_C(Datagram, ABadBufferLosesItsDatagramAndBadVectorsLoseNone)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct iovec nowhere = { NULL, SMALL }, negative = { &pair, SIZE_MAX };
	struct msghdr message = { .msg_iov = &nowhere, .msg_iovlen = 1 };

	pair_send(&pair, SMALL);
	CHECK_FAILS(recvmsg(pair.receiver, &message, 0), EFAULT);
	pair.received++;
	pair_send(&pair, SMALL);
	message.msg_iov = &negative;
	CHECK_FAILS(recvmsg(pair.receiver, &message, 0), EINVAL);
	message.msg_iovlen = IOV_MAX + 1;
	CHECK_FAILS(recvmsg(pair.receiver, &message, 0), EMSGSIZE);
	message.msg_name = &pair.to.storage;
	message.msg_namelen = pair.to.size;
	CHECK_FAILS(sendmsg(pair.sender, &message, 0), EMSGSIZE);
	pair_receive(&pair, SMALL);
	pair_exchange_fast(&pair, SMALL);
}

static void *bad_memory(void)
{
	return mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

TEST_IN_C(Datagram, ASendFromBadMemoryFailsAndSendsNothing)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct iovec part = { bad_memory(), SMALL };
	void *bad = part.iov_base;
	struct msghdr message = { &pair.to, pair.to.size, &part, 1, NULL, 0, 0 };

	CHECK_FAILS(sendto(pair.sender, bad, SMALL, 0, &pair.to.any, pair.to.size), EFAULT);
	CHECK_FAILS(sendto(pair.sender, "x", 1, 0, (struct sockaddr *)bad, pair.to.size), EFAULT);
	CHECK_FAILS(sendmsg(pair.sender, &message, 0), EFAULT);
	message.msg_iov = bad;
	CHECK_FAILS(sendmsg(pair.sender, &message, 0), EFAULT);
	CHECK_FAILS(sendmsg(pair.sender, bad, 0), EFAULT);
	CHECK_FAILS(sendmmsg(pair.sender, bad, 2, 0), EFAULT);
	CHECK_FAILS(writev(pair.sender, bad, 1), EFAULT);
	check_is_empty(pair.receiver);
	pair_exchange_fast(&pair, SMALL);
}

TEST_IN_C(Datagram, AReceiveIntoBadMemoryCostsWhatItDoesOnTheKernel)
{
	struct pair pair = pair_fast(NET_IPV4);
	const int fd = pair.receiver;
	void *bad = bad_memory();
	struct msghdr message = { .msg_iov = bad, .msg_iovlen = 1 };
	struct net_address name = { .size = sizeof(name.storage) };
	char byte;

	net_set_option(fd, SOL_IP, IP_PKTINFO, 1);
	pair_send(&pair, SMALL);
	CHECK_EQ(net_await(fd, POLLIN), POLLIN);
	/* These take nothing. */
	CHECK_FAILS(recvmsg(fd, bad, 0), EFAULT);
	CHECK_FAILS(recvmsg(fd, &message, 0), EFAULT);
	CHECK_FAILS(recvmmsg(fd, bad, 2, 0, NULL), EFAULT);
	CHECK_FAILS(recvmmsg(fd, &(struct mmsghdr){ 0 }, 1, 0, bad), EFAULT);
	CHECK_FAILS(readv(fd, bad, 1), EFAULT);
	CHECK_FAILS(recv(fd, bad, SMALL, MSG_PEEK), EFAULT);
	/* Control messages that cannot be stored are left out. */
	message = (struct msghdr){ .msg_control = bad, .msg_controllen = 100 };
	CHECK_EQ(recvmsg(fd, &message, MSG_PEEK), 0);
	CHECK_EQ(message.msg_controllen, 0);
	pair_receive(&pair, SMALL);

	/* These take one each. */
	net_set_option(fd, SOL_IP, IP_PKTINFO, 0);
	for (int i = 0; i < 4; i++)
		pair_send(&pair, SMALL);
	CHECK_FAILS(recv(fd, bad, SMALL, 0), EFAULT);
	CHECK_FAILS(recvfrom(fd, &byte, 1, 0, (struct sockaddr *)bad, &name.size), EFAULT);
	CHECK_FAILS(recvfrom(fd, &byte, 1, 0, &name.any, bad), EFAULT);
	pair.received += 3;
	pair_receive(&pair, SMALL);
	pair_exchange_fast(&pair, SMALL);
}

TEST_IN_C(Datagram, ASealLosesNothingAndPasses)
{
	struct pair pair = pair_fast(NET_IPV4);

	pair_send(&pair, SMALL);
	MUST(shunt_seal(pair.sender));
	pair_send_plainly(&pair, SMALL);
	pair_receive(&pair, SMALL);
	pair_receive(&pair, SMALL);
	pair_make_fast(&pair);
}

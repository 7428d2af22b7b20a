/* Transmit stamps for datagrams on a fast path. */
#include <pthread.h>
#include <sys/epoll.h>

#include "udp/group.h"

#define SCM_KEY 81 /* SCM_TS_OPT_ID */

static struct parcel parcel;

static void exchange_stamped(struct pair *pair, uint32_t *key)
{
	pair_exchange(pair, SMALL);
	stamp_read(pair->sender, SCM_TSTAMP_SND, (*key)++);
}

static void make_fast(struct pair *pair, uint32_t *key)
{
	const uint64_t before = status_of(pair->sender).fast_bytes_sent;

	do {
		exchange_stamped(pair, key);
		pause_for_upgrade();
	} while (test_has_shunt() && status_of(pair->sender).fast_bytes_sent == before);
}

static struct pair stamped_pair(uint32_t *key)
{
	struct pair pair = pair_open(NET_IPV4);

	*key = 0;
	net_set_option(pair.sender, SOL_SOCKET, SO_TIMESTAMPING, STAMPS_KEYED);
	make_fast(&pair, key);
	return pair;
}

TEST_IN_C(DatagramStamps, ComeWithTheirPacketAndBeforeItsArrival)
{
	for (enum net_family family = NET_IPV4; family <= NET_MAPPED; family++) {
		struct pair pair = pair_fast(family);
		const size_t udp = 14 + (family == NET_IPV6 ? 40 : 20);
		const uint64_t before = status_of(pair.sender).fast_bytes_sent;

		net_set_option(pair.sender, SOL_SOCKET, SO_TIMESTAMPING,
			       STAMPS_SENT | SOF_TIMESTAMPING_TX_SCHED);
		do {
			const uint64_t start = stamp_now();
			const struct stamp *stamp;

			pair_exchange(&pair, SMALL);
			stamp_read(pair.sender, SCM_TSTAMP_SCHED, 0);
			stamp = stamp_read(pair.sender, SCM_TSTAMP_SND, 0);
			CHECK(stamp->time >= start && stamp->time <= stamp_now());
			CHECK_EQ(stamp->level, family == NET_IPV4 ? SOL_IP : SOL_IPV6);
			CHECK_EQ(stamp->size, udp + 8 + SMALL);
			CHECK_EQ(stamp->packet[udp + 2] << 8 | stamp->packet[udp + 3],
				 net_port(pair.receiver));
			pattern_check(stamp->packet + udp + 8, SMALL, pair.sent - 1, 0);
			CHECK_EQ(net_readiness(pair.sender), POLLOUT);
		} while (test_has_shunt() && status_of(pair.sender).fast_bytes_sent == before);
	}
}

/* Some are always left unread, and the other destination has no fast path. */
TEST_IN_C(DatagramStamps, KeysRunOnAcrossMovesAndDestinations)
{
	for (int wants_errors = 0; wants_errors < 2; wants_errors++) {
		uint32_t key, sent;
		struct pair pair = stamped_pair(&key), plain = pair_open(NET_IPV4);
		const uint64_t before = status_of(pair.sender).fast_bytes_sent;

		plain.sender = pair.sender;
		net_set_option(pair.sender, SOL_IP, IP_RECVERR, wants_errors);
		for (sent = key;
		     sent - key < 3 || sent < 200 ||
		     (test_has_shunt() && status_of(pair.sender).fast_bytes_sent == before);
		     sent++) {
			if (sent % 7) {
				pair_exchange(&pair, SMALL);
			} else {
				pair_send(&plain, SMALL);
				CHECK_EQ(KERNEL_CALL(SYS_read, plain.receiver, parcel.bytes, SMALL),
					 SMALL);
			}
			if (sent % 50 == 0)
				shunt_seal(pair.sender);
			while (sent + 1 - key > (sent % 11 ? 3 : 0))
				stamp_read(pair.sender, SCM_TSTAMP_SND, key++);
			usleep(100);
		}
		while (key < sent)
			stamp_read(pair.sender, SCM_TSTAMP_SND, key++);
		CHECK(!stamp_try_read(pair.sender));
	}
}

TEST_IN_C(DatagramStamps, AMessageMayAskForItsOwnOrForNone)
{
	uint32_t key;
	struct pair pair = stamped_pair(&key);

	for (int flags = 0; flags <= SOF_TIMESTAMPING_TX_SCHED;
	     flags += SOF_TIMESTAMPING_TX_SCHED) {
		parcel_init(&parcel, &pair, SMALL);
		parcel_add(&parcel, SOL_SOCKET, SO_TIMESTAMPING, &flags, sizeof(flags));
		parcel_send(&parcel, &pair);
		pair_receive(&pair, SMALL);
	}
	stamp_read(pair.sender, SCM_TSTAMP_SCHED, key++);
	exchange_stamped(&pair, &key);
}

/* The first goes through the kernel, since the socket's waits have yet to be taken over. */
TEST_IN_C(ShmDatagramStamps, TheFirstToAskKeepsItsPlaceAmongUnreadOnes)
{
	struct pair pair = pair_fast(NET_IPV4);

	pair_send(&pair, SMALL);
	pair_send(&pair, SMALL);
	pair_receive(&pair, SMALL);
	parcel_init(&parcel, &pair, SMALL);
	parcel_add(&parcel, SOL_SOCKET, SO_TIMESTAMPING, &(int){ SOF_TIMESTAMPING_TX_SCHED },
		   sizeof(int));
	CHECK_EQ(sendmsg(pair.sender, &parcel.message, 0), SMALL);
	for (int i = 0; i < 3; i++) {
		pair_send(&pair, SMALL);
		status_of(pair.sender);
	}
	while (pair.received < pair.sent)
		pair_receive(&pair, SMALL);
}

TEST_IN_C(DatagramStamps, AMessageMayNameItsKey)
{
	uint32_t key;
	struct pair pair = stamped_pair(&key);
	const uint64_t before = status_of(pair.sender).fast_bytes_sent;

	for (uint32_t named = 1000; named < 1010; named++) {
		parcel_init(&parcel, &pair, SMALL);
		parcel_add(&parcel, SOL_SOCKET, SCM_KEY, &named, sizeof(named));
		/* Linux has this from 6.13 on. */
		if (sendmsg(pair.sender, &parcel.message, 0) < 0) {
			CHECK(errno == EINVAL && named == 1000);
			return;
		}
		pair_receive(&pair, SMALL);
		stamp_read(pair.sender, SCM_TSTAMP_SND, named);
	}
	CHECK_EQ(status_of(pair.sender).fast_bytes_sent > before, test_has_shunt());
}

TEST_IN_C(DatagramStamps, ABatchGetsOneForEachAndGivesThemBackAsABatch)
{
	uint32_t key;
	struct pair pair = stamped_pair(&key);
	struct iovec part = { "tick", 4 };
	struct mmsghdr batch[5];

	for (size_t i = 0; i < 5; i++)
		batch[i].msg_hdr =
			(struct msghdr){ &pair.to.any, pair.to.size, &part, 1, NULL, 0, 0 };
	CHECK_EQ(sendmmsg(pair.sender, batch, 5, 0), 5);
	stamp_read(pair.sender, SCM_TSTAMP_SND, key);
	memset(batch, 0, sizeof(batch));
	CHECK_EQ(recvmmsg(pair.sender, batch, 5, MSG_ERRQUEUE, NULL), 4);
	CHECK_EQ(batch[3].msg_hdr.msg_flags, MSG_ERRQUEUE | MSG_CTRUNC);
}

TEST_IN_C(DatagramStamps, EachIsAnEdgeAndNoneEndsARead)
{
	uint32_t key;
	struct pair pair = stamped_pair(&key);
	const int set = MUST(epoll_create1(0));
	struct epoll_event event = { .events = EPOLLPRI | EPOLLET };
	char byte;

	net_set_option(pair.sender, SOL_SOCKET, SO_SELECT_ERR_QUEUE, 1);
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, pair.sender, &event));
	for (int i = 0; i < 3; i++) {
		CHECK_EQ(epoll_wait(set, &event, 1, 0), 0);
		pair_exchange(&pair, SMALL);
		CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
		CHECK_EQ(event.events, EPOLLERR | EPOLLPRI);
	}
	net_set_timeout(pair.sender, SO_RCVTIMEO, 20000);
	CHECK_FAILS(recv(pair.sender, &byte, 1, 0), EAGAIN);
	stamp_read(pair.sender, SCM_TSTAMP_SND, key);
}

static _Atomic uint32_t collected;

static void *collect(void *fd)
{
	while (stamp_read(*(int *)fd, SCM_TSTAMP_SND, collected))
		collected++;
	return NULL;
}

TEST_IN_C(DatagramStamps, ReachAThreadThatWaitsForThemFromTheStart)
{
	static struct pair pair;
	pthread_t collector;

	pair = pair_open(NET_IPV4);
	net_set_option(pair.sender, SOL_SOCKET, SO_TIMESTAMPING, STAMPS_KEYED);
	pthread_create(&collector, NULL, collect, &pair.sender);
	while (pair.sent < 30 || (test_has_shunt() && !status_of(pair.sender).fast_bytes_sent)) {
		pause_for_upgrade();
		pair_exchange(&pair, SMALL);
		AWAIT(collected == pair.sent);
	}
}

TEST_IN_C(ShmDatagramStamps, AGroupsSenderGetsOneForEachDatagram)
{
	struct pair feed;
	uint32_t key = 0;

	group_set_up(NULL);
	feed = group_open(NET_IPV4, 1);
	net_set_option(feed.sender, SOL_SOCKET, SO_TIMESTAMPING,
		       (STAMPS_KEYED ^ SOF_TIMESTAMPING_TX_SOFTWARE) | SOF_TIMESTAMPING_TX_SCHED);
	while (key < 30 || (test_has_shunt() && !status_of(feed.receiver).fast_bytes_received)) {
		pair_exchange(&feed, SMALL);
		stamp_read(feed.sender, SCM_TSTAMP_SCHED, key++);
		CHECK(!stamp_try_read(feed.sender));
		usleep(300);
	}
}

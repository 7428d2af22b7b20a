/* Software timestamps on a connection's fast path. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "harness/harness.h"

#define SIZE 100
#define RECEIVED (SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE)

static struct end client, server;
static uint64_t keyed_from;

static void connect_fast(void)
{
	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
}

static void ask_for(int flags)
{
	net_set_option(client.fd, SOL_SOCKET, SO_TIMESTAMPING, flags);
	keyed_from = client.out->written;
}

static uint32_t last_key(void)
{
	return (uint32_t)(client.out->written - keyed_from - 1);
}

static uint64_t receive_stamp(size_t size, int flags, int type)
{
	_Alignas(struct cmsghdr) char control[256];
	char bytes[4 * SIZE];
	struct iovec part = { bytes, size };
	struct msghdr message = { NULL, 0, &part, 1, control, sizeof(control), 0 };

	CHECK_EQ(recvmsg(server.fd, &message, flags | MSG_WAITALL), size);
	if (!(flags & MSG_PEEK))
		end_received(&server, bytes, size);
	CHECK(!message.msg_controllen || ((const struct cmsghdr *)control)->cmsg_type == type);
	return stamp_of_message(&message);
}

/* The kernel turns stamping on a little after it is asked to. */
static void await_receive_stamps(int type)
{
	AWAIT((end_send(&client, SIZE), receive_stamp(SIZE, 0, type)));
}

TEST_IN_C(Stamps, OfArrivalComeInEveryForm)
{
	static const int names[] = { SO_TIMESTAMP_OLD, SO_TIMESTAMPNS_OLD, SO_TIMESTAMPING_OLD,
				     SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_NEW, SO_TIMESTAMPING_NEW };

	connect_fast();
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		uint64_t before, time;

		net_set_option(server.fd, SOL_SOCKET, names[i], i % 3 == 2 ? RECEIVED : 1);
		await_receive_stamps(names[i]);
		before = stamp_now();
		end_deliver(&client, &server, SIZE);
		time = receive_stamp(SIZE, MSG_PEEK, names[i]);
		CHECK(time >= before && time <= stamp_now() + 999);
		CHECK_EQ(receive_stamp(SIZE, 0, names[i]), time);
		net_set_option(server.fd, SOL_SOCKET, names[i], 0);
		end_send_fast(&client, SIZE);
		CHECK_EQ(receive_stamp(SIZE, 0, 0), 0);
	}
}

TEST_IN_C(Stamps, TellWhenTheLastByteArrivedAndNotWhenItWasRead)
{
	uint64_t times[3];

	connect_fast();
	net_set_option(server.fd, SOL_SOCKET, SO_TIMESTAMPNS, 1);
	await_receive_stamps(SO_TIMESTAMPNS);
	for (int i = 0; i < 3; i++) {
		times[i] = stamp_now();
		if (i < 2)
			end_deliver(&client, &server, SIZE);
		usleep(2000);
	}
	/* The kernel may merge what waits, and then keeps the later time. */
	for (int i = 0; i < 2; i++) {
		const uint64_t time = receive_stamp(SIZE / 2 + (size_t)i * SIZE, 0, SO_TIMESTAMPNS);

		CHECK(time >= times[i] && time <= times[test_has_shunt() ? i + 1 : 2]);
	}
}

TEST_IN_C(Stamps, OfArrivalGoOnAcrossMovesAndComeFromTheListener)
{
	const int listener = net_listen(NET_IPV4);

	net_set_option(listener, SOL_SOCKET, SO_TIMESTAMPNS, 1);
	ends_init(&client, &server);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	server.fd = net_accept(listener);
	await_receive_stamps(SO_TIMESTAMPNS);
	for (int move = 0; move < 3; move++) {
		do {
			const uint64_t before = stamp_now();

			end_send(&client, SIZE);
			CHECK(receive_stamp(SIZE, 0, SO_TIMESTAMPNS) >= before);
			end_send(&server, SIZE);
			end_receive(&client, SIZE);
		} while (!status_is_fast(server.fd));
		shunt_seal(client.fd);
	}
}

TEST_IN_C(Stamps, OfSendingComeInOrderWithTheLastBytesKey)
{
	connect_fast();
	ask_for(STAMPS_KEYED | SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_TX_ACK);
	for (size_t size = 1; size < 2000; size *= 3) {
		static const uint32_t types[] = { SCM_TSTAMP_SCHED, SCM_TSTAMP_SND,
						  SCM_TSTAMP_ACK };
		uint64_t time = stamp_now();

		end_send_fast(&client, size);
		end_receive(&server, size);
		for (size_t i = 0; i < 3; i++) {
			const struct stamp *stamp = stamp_read(client.fd, types[i], last_key());

			CHECK(stamp->time >= time && stamp->time <= stamp_now());
			CHECK_EQ(stamp->size, 0);
			time = stamp->time;
		}
		CHECK_EQ(net_readiness(client.fd), POLLOUT);
		CHECK(!stamp_try_read(client.fd));
	}
}

/* They are left unread meanwhile, which is no error of the connection's. */
TEST_IN_C(Stamps, KeysRunOnFromConnectAcrossMoves)
{
	uint32_t read = 0;

	ends_connect(&client, &server);
	ask_for(STAMPS_KEYED);
	for (int move = 0; move < 6; move++) {
		for (int fast = 0; fast < 3; fast += status_is_fast(client.fd)) {
			end_send(&client, SIZE);
			end_receive(&server, SIZE);
			end_send(&server, SIZE);
			end_receive(&client, SIZE);
			while (last_key() + 1 - read > 5 * SIZE)
				stamp_read(client.fd, SCM_TSTAMP_SND, (read += SIZE) - 1);
		}
		shunt_seal(move % 2 ? client.fd : server.fd);
	}
	while (read <= last_key())
		stamp_read(client.fd, SCM_TSTAMP_SND, (read += SIZE) - 1);
	CHECK(!stamp_try_read(client.fd));
	CHECK_EQ(traffic_of(client.fd).fast_sent > 0, test_has_shunt());
}

static void send_asking(int flags)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(flags))];
	char bytes[SIZE];
	struct iovec part = { bytes, SIZE };
	struct msghdr message = { NULL, 0, &part, 1, control, sizeof(control), 0 };
	const struct traffic before = traffic_of(client.fd);

	*CMSG_FIRSTHDR(&message) =
		(struct cmsghdr){ CMSG_LEN(sizeof(flags)), SOL_SOCKET, SO_TIMESTAMPING };
	memcpy(control + CMSG_LEN(0), &flags, sizeof(flags));
	end_prepare(&client, bytes, SIZE);
	CHECK_EQ(sendmsg(client.fd, &message, 0), SIZE);
	end_sent(&client, SIZE);
	traffic_check_sent(client.fd, &before, SIZE);
	end_receive(&server, SIZE);
}

TEST_IN_C(Stamps, ASendMayAskForItsOwnOrForNone)
{
	connect_fast();
	ask_for(STAMPS_KEYED & ~SOF_TIMESTAMPING_TX_SOFTWARE);
	end_send_fast(&client, 7);
	end_receive(&server, 7);
	send_asking(SOF_TIMESTAMPING_TX_SCHED);
	stamp_read(client.fd, SCM_TSTAMP_SCHED, 7 + SIZE - 1);
	net_set_option(client.fd, SOL_SOCKET, SO_TIMESTAMPING, STAMPS_KEYED);
	send_asking(0);
	CHECK(!stamp_try_read(client.fd));
}

TEST_IN_C(Stamps, BringTheirPacketBackUnlessToldNotTo)
{
	for (enum net_family family = NET_IPV4; family <= NET_MAPPED; family++) {
		const int listener = net_listen(family);
		const size_t ip_end = 14 + (family == NET_IPV6 ? 40 : 20);
		const struct stamp *stamp;
		char bytes[SIZE];

		ends_init(&client, &server);
		client.fd = net_connect(family, net_port(listener));
		server.fd = net_accept(listener);
		ends_make_fast(&client, &server);
		ask_for(STAMPS_SENT);
		end_prepare(&client, bytes, SIZE);
		end_send_fast(&client, SIZE);
		stamp = stamp_read(client.fd, SCM_TSTAMP_SND, 0);
		CHECK_EQ(stamp->level, family == NET_IPV4 ? SOL_IP : SOL_IPV6);
		CHECK_EQ(stamp->packet[ip_end + 2] << 8 | stamp->packet[ip_end + 3],
			 net_port(listener));
		CHECK_EQ(stamp->size,
			 ip_end + (size_t)(stamp->packet[ip_end + 12] >> 4) * 4 + SIZE);
		CHECK(!memcmp(stamp->packet + stamp->size - SIZE, bytes, SIZE));
	}
}

static void *receive_slowly(void *size)
{
	usleep(50000);
	end_receive(&server, *(size_t *)size);
	return NULL;
}

TEST_IN_C(Stamps, ASendThatHasToWaitGetsOnlyOne)
{
	static char bytes[16 << 20];
	size_t size = test_scaled(sizeof(bytes));
	pthread_t reader;

	connect_fast();
	ask_for(STAMPS_KEYED);
	end_prepare(&client, bytes, size);
	pthread_create(&reader, NULL, receive_slowly, &size);
	CHECK_EQ(send(client.fd, bytes, size, 0), size);
	end_sent(&client, size);
	pthread_join(reader, NULL);
	/* The kernel stamps a packet again if it has to send it again. */
	for (const struct stamp *stamp = stamp_read(client.fd, SCM_TSTAMP_SND, last_key()); stamp;
	     stamp = stamp_try_read(client.fd))
		CHECK_EQ(stamp->key, last_key());
}

TEST_IN_C(Stamps, ASendThatTimesOutHalfwayGetsOne)
{
	static char bytes[32 << 20];
	size_t size;

	connect_fast();
	ask_for(STAMPS_KEYED);
	net_set_timeout(client.fd, SO_SNDTIMEO, 50000);
	end_prepare(&client, bytes, sizeof(bytes));
	size = (size_t)MUST(send(client.fd, bytes, sizeof(bytes), 0));
	CHECK(size < sizeof(bytes));
	end_sent(&client, size);
	end_receive(&server, size);
	stamp_read(client.fd, SCM_TSTAMP_SND, last_key());
}

TEST_IN_C(Stamps, EachIsAnEdgeAndNoneEndsARead)
{
	const int set = MUST(epoll_create1(0));
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	char byte;

	connect_fast();
	ask_for(STAMPS_KEYED);
	MUST(epoll_ctl(set, EPOLL_CTL_ADD, client.fd, &event));
	for (int i = 0; i < 3; i++) {
		CHECK_EQ(epoll_wait(set, &event, 1, 0), 0);
		end_send_fast(&client, SIZE);
		CHECK_EQ(epoll_wait(set, &event, 1, -1), 1);
		CHECK_EQ(event.events, EPOLLERR);
		end_receive(&server, SIZE);
	}
	net_set_timeout(client.fd, SO_RCVTIMEO, 20000);
	CHECK_EQ(recv(client.fd, &byte, 1, 0) < 0 ? errno : 0, EAGAIN);
	CHECK_EQ(net_option(client.fd, SOL_SOCKET, SO_ERROR), 0);
	for (int i = 0; i < 3; i++)
		CHECK_EQ(recv(client.fd, &byte, 1, MSG_ERRQUEUE), 0);
	CHECK_EQ(net_readiness(client.fd), POLLOUT);
}

static _Atomic uint32_t collected;

/* The kernel stamps a segment again if it sends it again, as it may when an ACK is delayed. */
static void *collect(void *unused)
{
	for (uint32_t repeats = 0; net_await(client.fd, 0) == POLLERR;) {
		const struct stamp *stamp = stamp_try_read(client.fd);
		socklen_t size = sizeof(struct tcp_info);
		struct tcp_info info;

		CHECK(stamp && stamp->type == SCM_TSTAMP_SND);
		if (stamp->key == collected + SIZE - 1) {
			collected += SIZE;
			continue;
		}
		MUST(getsockopt(client.fd, IPPROTO_TCP, TCP_INFO, &info, &size));
		CHECK(stamp->key < collected && stamp->key % SIZE == SIZE - 1);
		CHECK(++repeats <= info.tcpi_total_retrans);
	}
	return unused;
}

TEST_IN_C(Stamps, ReachAThreadThatWaitsForThemFromTheStart)
{
	pthread_t collector;

	ends_connect(&client, &server);
	ask_for(STAMPS_KEYED);
	pthread_create(&collector, NULL, collect, NULL);
	for (int fast = 0; fast < 20; fast += status_is_fast(client.fd)) {
		usleep(200);
		end_send(&client, SIZE);
		AWAIT(collected == last_key() + 1);
		end_receive(&server, SIZE);
		end_send(&server, SIZE);
		end_receive(&client, SIZE);
	}
}

TEST_IN_C(Stamps, ThatAreNeverReadTakeNoMoreAndMoreMemory)
{
	const size_t rounds = test_scaled(100000);
	long memory;

	connect_fast();
	ask_for(STAMPS_SENT);
	memory = process_status("VmSize");
	for (size_t i = 0; i < rounds; i++) {
		end_send(&client, SIZE);
		end_receive(&server, SIZE);
	}
	CHECK(test_is_sanitized() || process_status("VmSize") - memory < 8192);
	end_send_fast(&client, SIZE);
}

/* Socket options and ioctls. */
#include <linux/sockios.h>
#include <sys/stat.h>

#include "harness/cases.h"

namespace
{
using Options = Fast;

TEST_F(Options, ReceiveTimeoutBelowAMillisecondExpires)
{
	for (const long microseconds : { 1L, 100L, 900L }) {
		net_set_timeout(server.fd, SO_RCVTIMEO, microseconds);
		EXPECT_EQ(outcome(end_try_receive(&server, 10, 0)), -EAGAIN);
	}
	ends_check_fast(&client, &server);
}

TEST_F(Options, ReceiveTimeoutDoesNotExpireEarlyAndCanBeCleared)
{
	const uint64_t start = time_now_ms();

	net_set_timeout(server.fd, SO_RCVTIMEO, 100000);
	EXPECT_EQ(outcome(end_try_receive(&server, 10, 0)), -EAGAIN);
	/* The kernel counts in ticks of up to 10 ms. */
	EXPECT_GE(time_now_ms() - start, 90U);
	net_set_timeout(server.fd, SO_RCVTIMEO, 0);

	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 10, 0)), 10); });

	usleep(150000);
	end_send_fast(&client, 10);
}

TEST_F(Options, ReceiveTimeoutReturnsWhatWaitallHasSoFar)
{
	net_set_timeout(server.fd, SO_RCVTIMEO, 500);
	end_deliver(&client, &server, 30);
	EXPECT_EQ(end_try_receive(&server, 100, MSG_WAITALL), 30);
}

TEST_F(Options, SendTimeoutEndsABlockedSend)
{
	long result;

	net_set_timeout(client.fd, SO_SNDTIMEO, 300);
	while ((result = outcome(end_try_send(&client, 256 * KiB, 0))) > 0)
		continue;
	EXPECT_EQ(result, -EAGAIN);
	end_receive(&server, end_unread(&server));
}

TEST(OptionsInherited, TimeoutAndLowWaterMarkComeFromTheListener)
{
	const int listener = net_listen(NET_IPV4);
	end client, server;

	net_set_timeout(listener, SO_RCVTIMEO, 500000);
	ends_init(&client, &server);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	server.fd = net_accept(listener);
	ends_make_fast(&client, &server);
	EXPECT_EQ(outcome(end_try_receive(&server, 10, 0)), -EAGAIN);

	net_set_option(listener, SOL_SOCKET, SO_RCVLOWAT, 10);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	server.fd = net_accept(listener);
	for (int round = 0; round < 100; round++) {
		end_send(&client, 9);
		AWAIT(net_count(server.fd, FIONREAD) == 9);
		ASSERT_EQ(net_readiness(server.fd), POLLOUT);
		end_send(&client, 1);
		end_receive(&server, 10);
	}
}

TEST_F(Options, LowWaterMarkHoldsBackReadinessButNotANonBlockingRead)
{
	end_deliver(&client, &server, 60);
	net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, 100);
	EXPECT_EQ(net_readiness(server.fd), POLLOUT);
	end_send(&client, 40);
	EXPECT_EQ(net_await(server.fd, POLLIN), POLLIN);
	end_receive(&server, 10);
	EXPECT_EQ(net_readiness(server.fd), POLLOUT);
	EXPECT_EQ(end_try_receive(&server, 200, MSG_DONTWAIT), 90);
	end_send(&client, 1);
	MUST(shutdown(client.fd, SHUT_WR));
	EXPECT_EQ(net_await(server.fd, POLLIN), POLLIN);
	EXPECT_EQ(end_try_receive(&server, 200, 0), 1);
}

TEST_F(Options, LowWaterMarkHoldsBackABlockingRead)
{
	net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, 100);

	const Thread reader([&] { EXPECT_EQ(end_try_receive(&server, 1000, 0), 180); });

	reader.await_blocked();
	end_send(&client, 60);
	reader.await_blocked();
	end_send(&client, 120);
}

TEST_F(Options, LowWaterMarkCountsBytesOnBothSidesOfASeal)
{
	net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, 100);
	end_send(&client, 60);

	const Thread waiter([&] { EXPECT_EQ(net_await(server.fd, POLLIN), POLLIN); });

	waiter.await_blocked();
	MUST(shunt_seal(client.fd));
	end_send(&client, 60);
}

TEST_F(Options, LowWaterMarkThatAChildSetsCounts)
{
	for (const int mark : { 100, 1 }) {
		ASSERT_EQ(child_wait(in_child([&] {
				  net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, mark);
			  })),
			  0);
		ends_make_fast(&client, &server);
		end_deliver(&client, &server, 1);
		EXPECT_EQ(net_readiness(server.fd) & POLLIN, mark == 1 ? POLLIN : 0);
		end_send(&client, 99);
		end_receive(&server, end_unread(&server));
	}
}

TEST_F(Options, LowWaterMarkMayExceedARing)
{
	net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, (int)MiB);

	const Thread writer([&] { end_send(&client, MiB); });

	EXPECT_EQ(net_await(server.fd, POLLIN), POLLIN);
	net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
	end_receive(&server, MiB);
}

TEST_F(Options, BufferSizesReadBackAsTheKernelsDo)
{
	net_set_option(server.fd, SOL_SOCKET, SO_RCVBUF, 8192);
	net_set_option(client.fd, SOL_SOCKET, SO_SNDBUF, 8192);
	EXPECT_EQ(net_option(server.fd, SOL_SOCKET, SO_RCVBUF), 16384);
	EXPECT_EQ(net_option(client.fd, SOL_SOCKET, SO_SNDBUF), 16384);
	ends_check_fast(&client, &server);
}

TEST_F(Options, SmallSendBufferHoldsALargeWriteBack)
{
	net_set_option(server.fd, SOL_SOCKET, SO_RCVBUF, 4096);
	net_set_option(client.fd, SOL_SOCKET, SO_SNDBUF, 4096);
	EXPECT_LT(MUST(end_try_send(&client, 250 * KiB, MSG_DONTWAIT)), 250 * (int)KiB);
	end_receive(&server, end_unread(&server));
	ends_make_fast(&client, &server);
	ends_check_fast(&client, &server);
}

TEST(OptionsOfAListener, SmallSendBufferIsInherited)
{
	const int listener = net_listen(NET_IPV4);
	end client, server;

	net_set_option(listener, SOL_SOCKET, SO_SNDBUF, 4096);
	ends_init(&client, &server);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	server.fd = net_accept(listener);
	net_set_option(client.fd, SOL_SOCKET, SO_RCVBUF, 4096);
	ends_make_fast(&client, &server);
	EXPECT_LT(MUST(end_try_send(&server, 250 * KiB, MSG_DONTWAIT)), 250 * (int)KiB);
}

TEST_F(Options, CorkedBytesArriveOnceUncorked)
{
	net_set_option(client.fd, IPPROTO_TCP, TCP_CORK, 1);
	end_send_fast(&client, 100);
	end_send_fast(&client, 100);
	EXPECT_EQ(net_option(client.fd, IPPROTO_TCP, TCP_CORK), 1);
	net_set_option(client.fd, IPPROTO_TCP, TCP_CORK, 0);
	end_receive(&server, 200);
}

TEST(OptionsCork, BytesHeldBeforeTheUpgradeComeFirst)
{
	end client, server;

	ends_connect(&client, &server);
	for (int round = 0; round < 100; round++) {
		net_set_option(client.fd, IPPROTO_TCP, TCP_CORK, 1);
		for (int piece = 0; piece < 3; piece++) {
			end_send(&client, 10);
			end_send(&server, 10);
			end_receive(&client, 10);
			net_readiness(server.fd);
		}
		net_set_option(client.fd, IPPROTO_TCP, TCP_CORK, 0);
		end_receive(&server, 30);
	}
	ends_make_fast(&client, &server);
}

TEST_F(Options, CommonOptionsLeaveTheConnectionFast)
{
	const int options[][3] = {
		{ SOL_SOCKET, SO_KEEPALIVE, 1 },
		{ SOL_SOCKET, SO_REUSEADDR, 1 },
		{ SOL_SOCKET, SO_PRIORITY, 1 },
		{ IPPROTO_IP, IP_TOS, 0x10 },
		{ IPPROTO_TCP, TCP_NODELAY, 0 },
		{ IPPROTO_TCP, TCP_QUICKACK, 1 },
		{ IPPROTO_TCP, TCP_KEEPIDLE, 100 },
		{ IPPROTO_TCP, TCP_USER_TIMEOUT, 90000 },
		{ IPPROTO_TCP, TCP_NOTSENT_LOWAT, 16384 },
	};

	for (const auto &option : options) {
		net_set_option(client.fd, option[0], option[1], option[2]);
		EXPECT_EQ(net_option(client.fd, option[0], option[1]), option[2]);
		ends_check_fast(&client, &server);
	}
}

TEST_F(Options, DescriptorIsTheKernelsSocket)
{
	tcp_info info{};
	socklen_t size = sizeof(info);
	struct stat status = {};

	MUST(fstat(client.fd, &status));
	EXPECT_TRUE(S_ISSOCK(status.st_mode));
	EXPECT_EQ(net_option(client.fd, SOL_SOCKET, SO_PROTOCOL), IPPROTO_TCP);
	EXPECT_EQ(net_option(client.fd, SOL_SOCKET, SO_ERROR), 0);
	EXPECT_GT(net_option(client.fd, IPPROTO_TCP, TCP_MAXSEG), 0);
	MUST(getsockopt(client.fd, IPPROTO_TCP, TCP_INFO, &info, &size));
	EXPECT_EQ(info.tcpi_state, TCP_ESTABLISHED);
}

TEST_F(Options, InputQueueCountsUnreadBytes)
{
	EXPECT_EQ(net_count(server.fd, FIONREAD), 0);
	end_deliver(&client, &server, 1000);
	end_receive(&server, 300);
	EXPECT_EQ(net_count(server.fd, SIOCINQ), 700);
	EXPECT_EQ(net_count(client.fd, SIOCINQ), 0);
	MUST(shutdown(client.fd, SHUT_WR));
	net_await(server.fd, POLLRDHUP);
	EXPECT_EQ(net_count(server.fd, SIOCINQ), 700);
}

/* Programs wait for this before they close, and the peer may read only afterwards. */
TEST_F(Options, OutputQueueEmptiesWithoutThePeerReading)
{
	end_deliver(&client, &server, 1000);
	AWAIT(net_count(client.fd, SIOCOUTQ) == 0);
	EXPECT_EQ(net_count(client.fd, SIOCOUTQNSD), 0);
	end_fill(&client);
	EXPECT_GT(net_count(client.fd, SIOCOUTQ), 0);
	EXPECT_LE((size_t)net_count(client.fd, SIOCOUTQ), end_unread(&server));
	end_receive(&server, end_unread(&server));
	AWAIT(net_count(client.fd, SIOCOUTQ) == 0);
}

/* The first integer of the control message that comes with the next 10 bytes, or -1. */
int receive_control(const end &from, int level, int type)
{
	char data[10];
	alignas(cmsghdr) char control[128];
	iovec part = { data, sizeof(data) };
	msghdr message = { nullptr, 0, &part, 1, control, sizeof(control), 0 };
	int value = -1;

	CHECK_EQ(recvmsg(from.fd, &message, 0), sizeof(data));
	end_received(&from, data, sizeof(data));
	for (cmsghdr *item = CMSG_FIRSTHDR(&message); item; item = CMSG_NXTHDR(&message, item))
		if (item->cmsg_level == level && item->cmsg_type == type)
			memcpy(&value, CMSG_DATA(item), sizeof(value));
	return value;
}

TEST_F(Options, InqControlMessageCountsWhatIsLeft)
{
	net_set_option(server.fd, IPPROTO_TCP, TCP_INQ, 1);
	for (int round = 0; round < 50; round++) {
		end_send(&client, 100);
		AWAIT(net_count(server.fd, FIONREAD) == 100);
		ASSERT_EQ(receive_control(server, IPPROTO_TCP, TCP_CM_INQ), 90);
		end_receive(&server, 90);
	}
}

TEST_F(Options, InqThatAChildSetsUnseenCountsAtOnce)
{
	const int on = 1;

	end_deliver(&client, &server, 10);
	ASSERT_EQ(receive_control(server, IPPROTO_TCP, TCP_CM_INQ), -1);
	ASSERT_EQ(child_wait(in_child([&] {
			  KERNEL_CALL(SYS_setsockopt, server.fd, IPPROTO_TCP, TCP_INQ, &on,
				      sizeof(on));
		  })),
		  0);
	for (int round = 0; round < 5; round++) {
		end_send(&client, 10);
		ASSERT_EQ(receive_control(server, IPPROTO_TCP, TCP_CM_INQ), 0);
	}
}

TEST_F(Options, TimestampsComeWithTheData)
{
	net_set_option(server.fd, SOL_SOCKET, SO_TIMESTAMP, 1);
	/* The kernel turns time stamping on a little later. */
	AWAIT((end_send(&client, 10), receive_control(server, SOL_SOCKET, SCM_TIMESTAMP) != -1));
	for (int round = 0; round < 50; round++) {
		end_send(&client, 10);
		ASSERT_NE(receive_control(server, SOL_SOCKET, SCM_TIMESTAMP), -1);
	}
}

TEST_F(Options, ZerocopySendsAreAcknowledgedOnTheErrorQueue)
{
	static char data[100];
	msghdr message{};

	net_set_option(client.fd, SOL_SOCKET, SO_ZEROCOPY, 1);
	for (int round = 0; round < 20; round++) {
		end_prepare(&client, data, sizeof(data));
		ASSERT_EQ(send(client.fd, data, sizeof(data), MSG_ZEROCOPY), 100);
		end_sent(&client, sizeof(data));
		end_receive(&server, sizeof(data));
		ASSERT_EQ(net_await(client.fd, 0), POLLERR);
		ASSERT_EQ(outcome(recvmsg(client.fd, &message, MSG_ERRQUEUE)), 0);
	}
}

void expect_sigio_for_each_arrival(const end &client, const end &server,
				   const std::function<void()> &turn_on)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGIO);
	sigprocmask(SIG_BLOCK, &signals, nullptr);
	MUST(fcntl(server.fd, F_SETOWN, getpid()));
	turn_on();
	for (int round = 0; round < 50; round++) {
		end_send(&client, 10);
		ASSERT_EQ(sigwaitinfo(&signals, nullptr), SIGIO);
		end_receive(&server, 10);
	}
}

TEST_F(Options, AsyncModeRaisesSigioForEachArrival)
{
	expect_sigio_for_each_arrival(
		client, server, [&] { MUST(fcntl(server.fd, F_SETFL, O_ASYNC | O_NONBLOCK)); });
}

TEST_F(Options, AsyncModeMayBeSetByIoctl)
{
	int on = 1;

	expect_sigio_for_each_arrival(client, server,
				      [&] { MUST(ioctl(server.fd, FIOASYNC, &on)); });
}

TEST(OptionsLowWater, LoweringItShowsTheKernelsBytesAtOnce)
{
	end client, server;

	case_restart_with("SHUNT_WAIT_KERNEL_INTERVAL=1s", nullptr);
	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
	shunt_seal(client.fd);
	end_send(&client, 100);
	net_await(server.fd, POLLIN);
	net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, 500);
	EXPECT_EQ(net_readiness(server.fd), POLLOUT);
	net_set_option(server.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
	EXPECT_EQ(net_readiness(server.fd), POLLIN | POLLOUT);
}

TEST(OptionsCork, BytesHeldForMoreAreNotStrandedByTheUpgrade)
{
	end client, server;

	ends_connect(&client, &server);
	net_set_option(client.fd, IPPROTO_TCP, TCP_NODELAY, 0);
	while (test_has_shunt() && !status_of(client.fd).send_path) {
		/* Shows how the server waits. */
		net_readiness(server.fd);
		ASSERT_EQ(end_try_send(&client, 10, MSG_MORE), 10);
		end_send(&server, 10);
		end_receive(&client, 10);
		end_try_receive(&server, 1, MSG_DONTWAIT);
	}
	end_send(&client, 10);
	EXPECT_EQ(net_count(client.fd, SIOCOUTQNSD), 0);
	EXPECT_EQ(net_option(client.fd, IPPROTO_TCP, TCP_NODELAY), 0);
	end_receive(&server, end_unread(&server));
}
} // namespace

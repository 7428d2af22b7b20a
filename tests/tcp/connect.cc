/* Listening, connecting and accepting stay the kernel's. */
#include "harness/cases.h"

namespace
{
long try_connect(int fd, uint16_t port)
{
	const net_address address = net_address_for(NET_IPV4, port);

	return outcome(connect(fd, &address.any, address.size));
}

/* Each case runs with offers made late, and with offers made in connect and accept. */
class Connect : public testing::TestWithParam<const char *>
{
protected:
	void SetUp() override
	{
		case_restart_with(GetParam(), nullptr);
		listener = net_listen(NET_IPV4);
		port = net_port(listener);
		ends_init(&client, &server);
		client.fd = net_socket(NET_IPV4, SOCK_STREAM);
	}

	int listener = -1;
	uint16_t port = 0;
	end client{}, server{};
};

TEST_P(Connect, WithoutBlockingCompletesLater)
{
	MUST(fcntl64(client.fd, F_SETFL, O_NONBLOCK));
	EXPECT_EQ(try_connect(client.fd, port), -EINPROGRESS);
	EXPECT_EQ(net_await(client.fd, POLLOUT), POLLOUT);
	EXPECT_EQ(net_option(client.fd, SOL_SOCKET, SO_ERROR), 0);
	EXPECT_EQ(try_connect(client.fd, port), 0);
	server.fd = MUST(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
	ends_make_fast(&client, &server);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -EAGAIN);
	EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
	EXPECT_EQ(fcntl(server.fd, F_GETFD), FD_CLOEXEC);
}

TEST_P(Connect, ASecondTimeLeavesTheConnectionAlone)
{
	EXPECT_EQ(try_connect(client.fd, port), 0);
	server.fd = net_accept(listener);
	ends_make_fast(&client, &server);
	end_deliver(&server, &client, 100);
	EXPECT_EQ(try_connect(client.fd, port), -EISCONN);
	EXPECT_EQ(outcome(listen(client.fd, 1)), -EINVAL);
	EXPECT_EQ(outcome(accept(client.fd, nullptr, nullptr)), -EINVAL);
	end_receive(&client, 100);
	ends_check_fast(&client, &server);
}

TEST_P(Connect, ToAClosedPortReportsTheRefusalOnce)
{
	const uint16_t closed = net_bind(net_socket(NET_IPV4, SOCK_STREAM), NET_IPV4, 0);

	net_set_blocking(client.fd, false);
	EXPECT_EQ(try_connect(client.fd, closed), -EINPROGRESS);
	EXPECT_EQ(net_await(client.fd, POLLOUT), POLLOUT | POLLERR | POLLHUP);
	EXPECT_EQ(net_option(client.fd, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
	EXPECT_EQ(net_option(client.fd, SOL_SOCKET, SO_ERROR), 0);
}

TEST_P(Connect, AfterARefusalCanSucceed)
{
	const uint16_t closed = net_bind(net_socket(NET_IPV4, SOCK_STREAM), NET_IPV4, 0);

	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -ENOTCONN);
	EXPECT_EQ(outcome(end_try_send(&client, 1, MSG_NOSIGNAL)), -EPIPE);
	EXPECT_EQ(net_readiness(client.fd), POLLOUT | POLLHUP);
	EXPECT_EQ(try_connect(client.fd, closed), -ECONNREFUSED);
	EXPECT_EQ(try_connect(client.fd, port), 0);
	server.fd = net_accept(listener);
	ends_make_fast(&client, &server);
}

TEST_P(Connect, ThenSendThenAcceptInOneThreadGivesABlockingSocket)
{
	net_set_blocking(listener, false);
	EXPECT_EQ(try_connect(client.fd, port), 0);
	for (int piece = 0; piece < 20; piece++)
		end_send(&client, 10);
	net_await(listener, POLLIN);
	server.fd = net_accept(listener);
	end_receive(&server, 200);
	ends_make_fast(&client, &server);

	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), 1); });

	reader.await_blocked();
	end_send_fast(&client, 1);
}

TEST_P(Connect, ToItselfEchoes)
{
	const uint16_t own = net_bind(client.fd, NET_IPV4, 0);

	ASSERT_EQ(try_connect(client.fd, own), 0);
	net_set_option(client.fd, IPPROTO_TCP, TCP_NODELAY, 1);
	client.in = client.out;
	for (int round = 0; round < 100; round++) {
		end_send(&client, 100);
		end_receive(&client, 100);
	}
}

TEST_P(Connect, ByFastOpenKeepsTheStreamInOrder)
{
	const net_address address = net_address_for(NET_IPV4, port);
	char data[100];

	net_set_option(listener, IPPROTO_TCP, TCP_FASTOPEN, 5);
	end_prepare(&client, data, sizeof(data));
	ASSERT_EQ(outcome(sendto(client.fd, data, sizeof(data), MSG_FASTOPEN, &address.any,
				 address.size)),
		  100);
	end_sent(&client, sizeof(data));
	server.fd = net_accept(listener);
	end_receive(&server, sizeof(data));
	ends_make_fast(&client, &server);
	ends_check_fast(&client, &server);
}

TEST_P(Connect, ShuttingTheListenerDownEndsAnAccept)
{
	const Thread acceptor(
		[&] { EXPECT_EQ(outcome(accept(listener, nullptr, nullptr)), -EINVAL); });

	acceptor.await_blocked();
	MUST(shutdown(listener, SHUT_RDWR));
}

TEST_P(Connect, ReusedNumbersNeverMixConnections)
{
	const int number = client.fd;

	end_close(&client);
	for (size_t round = 0; round < test_scaled(200); round++) {
		ends_init(&client, &server);
		client.fd = net_connect(NET_IPV4, port);
		ASSERT_EQ(client.fd, number);
		server.fd = net_accept(listener);
		if (round % 2)
			ends_make_fast(&client, &server);
		end_send(&client, 100);
		end_close(&client);
		/* Some leave their bytes unread. */
		if (round % 3)
			end_receive_to_eof(&server);
		end_close(&server);
	}
}

TEST_P(Connect, ReuseportSpreadsOverWorkers)
{
	constexpr int WORKERS = 4;
	const size_t connects = std::max<size_t>(test_scaled(400), 80);
	const int holder = net_socket(NET_IPV4, SOCK_STREAM);
	size_t served[WORKERS] = {};
	stage *const ready = stage_new();

	net_set_option(holder, SOL_SOCKET, SO_REUSEPORT, 1);
	port = net_bind(holder, NET_IPV4, 0);
	for (int worker = 0; worker < WORKERS; worker++) {
		in_child([&] {
			listener = net_socket(NET_IPV4, SOCK_STREAM);
			net_set_option(listener, SOL_SOCKET, SO_REUSEPORT, 1);
			net_bind(listener, NET_IPV4, port);
			MUST(listen(listener, 16));
			stage_reach(ready, worker + 1);
			for (size_t count = 0;; count++) {
				server.fd = net_accept(listener);
				CHECK_EQ(write(server.fd, &worker, sizeof(worker)), sizeof(worker));
				if (!count)
					end_make_fast(&server, false);
				end_close(&server);
			}
		});
		stage_await(ready, worker + 1);
	}
	for (size_t count = 0; count < connects; count++) {
		int worker = -1;

		client.fd = net_connect(NET_IPV4, port);
		ASSERT_EQ(recv(client.fd, &worker, sizeof(worker), MSG_WAITALL), 4);
		if (!served[worker]++)
			end_make_fast(&client, true);
		end_close(&client);
	}
	for (const size_t count : served)
		EXPECT_GT(count, 0U);
}

INSTANTIATE_TEST_SUITE_P(Profile, Connect,
			 testing::Values("SHUNT_PROFILE=default", "SHUNT_PROFILE=latency"),
			 [](const auto &row) { return strchr(row.param, '=') + 1; });
} // namespace

/* Later connections between two processes use their session, and its rings. */
#include <sys/resource.h>
#include <sys/socket.h>

#include <atomic>
#include <vector>

#include "harness/cases.h"

namespace
{
std::atomic<int> set_up_calls;

int count_set_up(const seccomp_data *call)
{
	set_up_calls += call->nr == SYS_memfd_create || call->args[0] == AF_UNIX ||
			call->args[0] == AF_NETLINK;
	return 0;
}

void count_set_up_calls()
{
	const long calls[] = { SYS_socket, SYS_memfd_create };
	call_filter filter;

	call_filter_init(&filter, calls, std::size(calls), SECCOMP_RET_USER_NOTIF,
			 SECCOMP_RET_ALLOW);
	call_supervise(&filter, count_set_up);
}

class ShmSession : public Fast
{
protected:
	void reconnect()
	{
		end_close(&client);
		end_close(&server);
		ends_connect(&client, &server);
		ends_make_fast(&client, &server);
	}

	void send_secret() const
	{
		char bytes[sizeof(SECRET)];

		ASSERT_EQ(send(client.fd, SECRET, sizeof(SECRET), 0), (ssize_t)sizeof(SECRET));
		ASSERT_EQ(recv(server.fd, bytes, sizeof(bytes), MSG_WAITALL),
			  (ssize_t)sizeof(SECRET));
		EXPECT_EQ(rings_contain(SECRET), test_has_shunt());
	}

	static constexpr char SECRET[] = "for this connection only";
};

TEST_F(ShmSession, SecondConnectionNeedsNoSocketAndNoMemfd)
{
	count_set_up_calls();
	for (int round = 0; round < 3; round++)
		reconnect();
	EXPECT_EQ(set_up_calls, 0);
}

TEST_F(ShmSession, RingsAreWipedBetweenConnections)
{
	send_secret();
	reconnect();
	EXPECT_FALSE(rings_contain(SECRET));
}

TEST_F(ShmSession, ForkedChildSeesNoLaterConnection)
{
	std::vector<end> ends(6);
	stage *const steps = stage_new();

	/* The last of these leaves slots to spare in a block, which its unread byte keeps mapped.
	 */
	for (size_t i = 0; i < ends.size(); i += 2) {
		ends_connect(&ends[i], &ends[i + 1]);
		ends_make_fast(&ends[i], &ends[i + 1]);
		end_deliver(&ends[i], &ends[i + 1], 1);
	}

	const pid_t child = in_child([&] {
		stage_await(steps, 1);
		EXPECT_FALSE(rings_contain(SECRET));
		for (size_t i = 1; i < ends.size(); i += 2)
			end_receive(&ends[i], 1);
	});

	for (end &each : ends)
		end_close(&each);
	reconnect();
	send_secret();
	stage_reach(steps, 1);
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(ShmSession, ManyConnectionsShareFewMemfds)
{
	std::vector<end> ends(2 * 200);

	count_set_up_calls();
	for (size_t i = 0; i < ends.size(); i += 2) {
		ends_connect(&ends[i], &ends[i + 1]);
		ends_make_fast(&ends[i], &ends[i + 1]);
	}
	EXPECT_LE(set_up_calls, 10);
}

TEST(ShmSessionEnd, ComesWhenItHasLainIdle)
{
	const int listener = net_listen(NET_IPV4);
	const auto connect_to_peer = [&] {
		const pid_t peer =
			peer_start(PEER_SHUNT, "connect %d follow echo", net_port(listener));
		const end own = { MUST(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)), nullptr,
				  nullptr };

		end_make_fast(&own, true);
		return std::pair(own.fd, peer);
	};
	pollfd kept = { connect_to_peer().first, POLLIN, 0 };
	end client, server;

	ASSERT_EQ(poll(&kept, 1, 10), 0);

	const size_t descriptors = folder_size("/proc/self/fd");

	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
	end_close(&client);
	end_close(&server);
	AWAIT(!poll(&kept, 1, 100) && folder_size("/proc/self/fd") <= descriptors);
}

/* Both ends are in one thread, so none takes mail while the other sends it. */
TEST_F(ShmSession, MoreOffersThanItsSocketHoldsAllSucceedSoon)
{
	std::vector<end> clients(700), servers(clients.size());
	char byte = 0;

	process_limit(RLIMIT_NOFILE, 2048);
	for (size_t i = 0; i < clients.size(); i++)
		ends_connect(&clients[i], &servers[i]);
	for (int round = 0; round < 10; round++) {
		for (const auto *side : { &clients, &servers })
			for (const end &each : *side)
				ASSERT_EQ(write(each.fd, &byte, 1), 1);
		for (const auto *side : { &clients, &servers })
			for (const end &each : *side)
				ASSERT_EQ(read(each.fd, &byte, 1), 1);
		/* Upkeep is once a tick. */
		usleep(10000);
	}
	for (const end &each : clients)
		ASSERT_TRUE(status_is_fast(each.fd)) << status_of(each.fd).reason;
}

/* Returns whether it left the kernel, or tried to. */
bool exchange_on_new_connection(int rounds)
{
	end client, server;

	ends_connect(&client, &server);
	for (int round = 0; round < rounds; round++)
		ends_exchange(&client, &server);

	const bool has_offered =
		test_has_shunt() && strcmp(status_of(client.fd).reason, "young") != 0;

	end_close(&client);
	end_close(&server);
	return has_offered;
}

TEST(ShmYouth, LastsLongerWhereUpgradesHaveNotPaid)
{
	EXPECT_EQ(exchange_on_new_connection(6), test_has_shunt());
	for (int connection = 0; connection < 10; connection++)
		exchange_on_new_connection(6);
	EXPECT_FALSE(exchange_on_new_connection(6));
	EXPECT_EQ(exchange_on_new_connection(200), test_has_shunt());
	for (int connection = 0; connection < 10; connection++)
		exchange_on_new_connection(30);
	exchange_on_new_connection(1);
	EXPECT_EQ(exchange_on_new_connection(6), test_has_shunt());
}

TEST(ShmYouth, IsSkippedWhileEveryUpgradePays)
{
	end client, server;

	for (int connection = 0; connection < 3; connection++)
		exchange_on_new_connection(10);
	ends_connect(&client, &server);
	for (const int fd : { client.fd, server.fd })
		net_readiness(fd);
	ends_check_fast(&client, &server);
	end_close(&client);
	end_close(&server);
	EXPECT_FALSE(exchange_on_new_connection(1));
}

std::atomic<int> watched_fds[2], steps_before_send, steps_after_send;

int note_whether_message_waits(const seccomp_data *)
{
	int unread = 0, more = 0;

	KERNEL_CALL(SYS_ioctl, watched_fds[0].load(), FIONREAD, &unread);
	KERNEL_CALL(SYS_ioctl, watched_fds[1].load(), FIONREAD, &more);
	++(unread + more ? steps_after_send : steps_before_send);
	return 0;
}

TEST(ShmUpgrade, IsMadeWhileMessagesAreOnTheirWay)
{
	const long calls[] = { SYS_bind, SYS_connect, SYS_accept4, SYS_memfd_create, SYS_statx };
	call_filter filter;
	end client, server;

	ends_connect(&client, &server);
	watched_fds[0] = client.fd;
	watched_fds[1] = server.fd;
	call_filter_init(&filter, calls, std::size(calls), SECCOMP_RET_USER_NOTIF,
			 SECCOMP_RET_ALLOW);
	call_supervise(&filter, note_whether_message_waits);
	for (int round = 0; round < 12; round++)
		ends_exchange(&client, &server);
	ends_check_fast(&client, &server);
	EXPECT_EQ(steps_before_send, 0);
	EXPECT_EQ(steps_after_send > 0, test_has_shunt());
}
} // namespace

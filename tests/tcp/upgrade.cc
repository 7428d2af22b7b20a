/* How a connection gets onto the fast path. */
#include <linux/sockios.h>

#include "harness/cases.h"

namespace
{
struct Families {
	const char *name;
	net_family listener, client;
};

using Family = testing::TestWithParam<Families>;

TEST_P(Family, TurnsFastAndKeepsItsAddresses)
{
	const int listener = net_listen(GetParam().listener);
	const net_address expected = net_address_for(GetParam().client, net_port(listener));
	net_address actual = { {}, sizeof(actual.storage) };
	end client, server;

	ends_init(&client, &server);
	client.fd = net_connect(GetParam().client, net_port(listener));
	server.fd = net_accept(listener);
	ends_make_fast(&client, &server);
	ends_check_fast(&client, &server);
	MUST(getpeername(client.fd, &actual.any, &actual.size));
	ASSERT_EQ(actual.size, expected.size);
	EXPECT_EQ(memcmp(&actual.storage, &expected.storage, actual.size), 0);
}

INSTANTIATE_TEST_SUITE_P(Upgrade, Family,
			 testing::Values(Families{ "Ipv4", NET_IPV4, NET_IPV4 },
					 Families{ "Ipv6", NET_IPV6, NET_IPV6 },
					 Families{ "Mapped", NET_MAPPED, NET_MAPPED },
					 Families{ "MappedServer", NET_MAPPED, NET_IPV4 },
					 Families{ "MappedClient", NET_IPV4, NET_MAPPED }),
			 ByName());

using UpgradeAgain = Fast;

TEST_F(UpgradeAgain, LeavesNoBytesHeldBackInTheKernel)
{
	if (test_has_shunt())
		MUST(shunt_seal(client.fd));
	EXPECT_EQ(end_try_send(&client, 10, MSG_MORE), 10);
	end_try_receive(&server, 10, MSG_DONTWAIT);
	end_send(&client, 10);
	EXPECT_EQ(net_count(client.fd, SIOCOUTQNSD), 0);
	end_receive(&server, end_unread(&server));
}

using UpgradeRemote = Remote;

TEST_F(UpgradeRemote, JoinsTwoProcesses)
{
	start_peer([](end &other) {
		end_receive(&other, 1000);
		end_send_fast(&other, 2000);
	});
	end_send_fast(&own, 1000);
	end_receive_to_eof(&own);
	EXPECT_EQ(own.in->read, 2000U);
}

TEST(Upgrade, JoinsAnotherProgramUnderTheLatencyProfile)
{
	case_restart_with("SHUNT_PROFILE=latency", nullptr);

	const int listener = net_listen(NET_IPV4);
	const pid_t peer = peer_start(PEER_SHUNT, "connect %d follow echo", net_port(listener));
	sequence echoed = { 1, 0, 0 };
	end own = { net_accept(listener), &echoed, &echoed };

	end_make_fast(&own, true);
	end_send_fast(&own, 1000);
	end_receive(&own, 1000);
	end_close(&own);
	EXPECT_EQ(child_wait(peer), 0);
}
} // namespace

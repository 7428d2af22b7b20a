/* The reason that shunt stat, the log and shunt doctor give is the true one. */
#include <linux/net_tstamp.h>

#include "cli/shell.h"

namespace
{

using OptionNames = Network;

std::string set(int level, int name, int value)
{
	return " option " + std::to_string(level) + " " + std::to_string(name) + " " +
	       std::to_string(value) + " ";
}

const std::string pacing = set(SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);

TEST_F(OptionNames, AreInTheTableTheJsonAndTheLog)
{
	EXPECT_TRUE(has(ok("serve; hold -s log.level=info -s log.file=log -- until shm" + pacing +
			   "ping 1 1\nshunt stat $client; connection $client '[.reason, .option]'; "
			   "cat log"),
			{ "kernel  socket_option,SO_MAX_PACING_RATE ",
			  "[\"socket_option\",\"SO_MAX_PACING_RATE\"]",
			  "socket_option (the option SO_MAX_PACING_RATE needs" }));
}

TEST_F(OptionNames, ComeFromEachWayThatTcpLearnsOfOne)
{
	const std::pair<std::string, std::string> ways[] = {
		{ "async", "O_ASYNC" },
		{ set(SOL_TCP, TCP_INQ, 1) + pacing, "TCP_INQ" },
		{ set(SOL_SOCKET, SO_TIMESTAMPING, SOF_TIMESTAMPING_OPT_CMSG), "SO_TIMESTAMPING" },
		/* It means nothing to TCP, and so has no name here. */
		{ set(SOL_IP, 26, 1), "0/26" },
	};

	for (const auto &[steps, name] : ways)
		EXPECT_EQ(ok("serve; hold -- " + steps + " settle; connection $client .option"),
			  name + "\n");
	EXPECT_EQ(ok("shunt run talker listen 7000" + pacing +
		     "accept echo & server=$!; hold -- ping 20 1; connection $server .option"),
		  "SO_MAX_PACING_RATE\n");
}

TEST_F(OptionNames, FollowTheOptionsOfAUdpSocket)
{
	const std::string route = set(SOL_SOCKET, SO_DONTROUTE, 1);

	EXPECT_EQ(ok("shunt run caster bind 127.0.0.1 5000" + set(SOL_IP, IP_RECVORIGDSTADDR, 1) +
		     "hear & receiver=$!\n"
		     "shunt run caster to 127.0.0.1 5000" +
		     pacing + "send 20" + route + "cast next" +
		     set(SOL_SOCKET, SO_MAX_PACING_RATE, -1) +
		     "cast never & sender=$!\n"
		     "for pid in $receiver $sender; do\n"
		     "  await_reason $pid socket_option; sockets $pid .option\n"
		     "done; touch next; await shows $sender '.option == \"SO_DONTROUTE\"'"),
		  "IP_RECVORIGDSTADDR\nSO_MAX_PACING_RATE\n");
}

} /* namespace */

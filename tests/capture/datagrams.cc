/* Each datagram is in the file once, with its true addresses, whoever has told of it. */
#include <arpa/inet.h>
#include <netinet/udp.h>

#include "capture/fixture.h"

namespace
{
using Payloads = std::vector<std::string>;

Payloads payloads_of(const std::vector<Packet> &packets)
{
	Payloads payloads;

	for (const Packet &packet : packets)
		payloads.push_back(packet.payload);
	return payloads;
}

std::string receive(int fd, size_t room = 65536)
{
	std::string bytes(room, '\0');

	bytes.resize((size_t)MUST(recv(fd, bytes.data(), room, 0)));
	return bytes;
}

int bind_wildcard(net_family family, uint16_t port = 0)
{
	const int fd = net_socket(family, SOCK_DGRAM);
	net_address any = net_address_for(family, port);

	if (family == NET_IPV4)
		((sockaddr_in *)&any.storage)->sin_addr = {};
	else
		((sockaddr_in6 *)&any.storage)->sin6_addr = {};
	net_set_option(fd, SOL_SOCKET, SO_REUSEADDR, port != 0);
	MUST(bind(fd, &any.any, any.size));
	return fd;
}

class Datagrams : public Capture
{
protected:
	void open(net_family family = NET_IPV4)
	{
		sender = net_socket(family, SOCK_DGRAM);
		receiver = bind_wildcard(family);
		port = net_port(receiver);
		to = net_address_for(family, port);
	}

	std::string fresh(size_t size)
	{
		std::string bytes(size, '\0');

		pattern_fill(bytes.data(), size, sent.size(), 0);
		return bytes;
	}

	void send(const std::string &bytes)
	{
		CHECK_EQ(sendto(sender, bytes.data(), bytes.size(), 0, &to.any, to.size),
			 bytes.size());
		sent.push_back(bytes);
	}

	void send_unseen(const std::string &bytes)
	{
		CHECK_EQ(KERNEL_CALL(SYS_sendto, sender, bytes.data(), bytes.size(), 0, &to.any,
				     to.size),
			 bytes.size());
		sent.push_back(bytes);
	}

	void exchange(size_t size)
	{
		send(fresh(size));
		CHECK(receive(receiver) == sent.back());
	}

	void make_fast()
	{
		AWAIT((exchange(64), status_of(receiver).fast_bytes_received));
	}

	int sender = -1, receiver = -1;
	uint16_t port = 0;
	net_address to{};
	Payloads sent;
};

class DatagramFamilies : public Datagrams, public testing::WithParamInterface<net_family>
{
};

TEST_P(DatagramFamilies, AppearOnceAcrossAnUpgrade)
{
	std::set<std::string> paths;

	open(GetParam());
	start();
	make_fast();
	for (const size_t size : { 0, 1, 1000, 9000, 65507 })
		exchange(size);

	const std::vector<Packet> packets = finish().datagrams(port);

	EXPECT_TRUE(payloads_of(packets) == sent);
	for (const Packet &packet : packets) {
		paths.insert(packet.path);
		EXPECT_EQ(packet.from, net_port(sender));
		EXPECT_EQ(packet.source, packet.destination);
		EXPECT_EQ(packet.source.find(':') != std::string::npos, GetParam() == NET_IPV6);
		EXPECT_EQ(packet.comment, "");
	}
	EXPECT_EQ(paths, both_paths());
}

INSTANTIATE_TEST_SUITE_P(Capture, DatagramFamilies,
			 testing::Values(NET_IPV4, NET_IPV6, NET_MAPPED));

TEST_F(Datagrams, ComeFromAFastReaderAlone)
{
	stage *const steps = stage_new();
	const int count = 50;

	open();

	/* From before the capture, and so none of its business. */
	const pid_t child = in_child([&] {
		close(receiver);
		for (int fast = 0; fast < count;
		     fast += status_of(sender).send_path != SHUNT_PATH_KERNEL) {
			stage_await(steps, (int)sent.size() + 1);
			send(fresh(200));
			usleep(1000);
		}
		send("");
	});

	close(sender);
	start();
	for (stage_reach(steps, 1); sent.empty() || !sent.back().empty();
	     stage_reach(steps, (int)sent.size() + 1))
		sent.push_back(receive(receiver));
	EXPECT_EQ(child_wait(child), 0);

	const std::vector<Packet> packets = finish().datagrams(port);

	EXPECT_TRUE(payloads_of(packets) == sent);
	EXPECT_EQ(packets.at(packets.size() - 2).path, fast_path());
	EXPECT_EQ(packets.at(0).path, "kernel");
	for (const Packet &packet : packets) {
		EXPECT_TRUE(packet.is_inbound);
		EXPECT_EQ(std::tie(packet.source, packet.from, packet.destination),
			  std::tie(packets[0].destination, packets[0].from, packets[0].source));
	}
}

TEST_F(Datagrams, ThatAreAllTheSameKeepTheirNumber)
{
	open();
	start();
	make_fast();
	for (int burst = 1; burst < 20; burst++) {
		for (int i = 0; i < burst; i++)
			send("heartbeat");
		for (int i = 0; i < burst; i++)
			receive(receiver);
	}
	EXPECT_EQ(payloads_of(finish().datagrams(port)), sent);
}

TEST_F(Datagrams, ThatAreReadInPartAppearOnceAndWhole)
{
	open();
	start();
	for (int round = 0; round < 2; round++) {
		send(fresh(300));
		EXPECT_EQ(receive(receiver, 10).size(), 10U);
		send(fresh(10));
		EXPECT_EQ(receive(receiver, 10).size(), 10U);
		make_fast();
	}
	EXPECT_TRUE(payloads_of(finish().datagrams(port)) == sent);
}

TEST_F(Datagrams, OfBatchesSegmentsAndCorksAreThoseOfTheWire)
{
	open();
	net_set_option(receiver, SOL_UDP, UDP_GRO, 1);
	MUST(connect(sender, &to.any, to.size));
	start();
	for (int round = 0; round < 2; round++) {
		const std::string bytes = fresh(250);
		alignas(cmsghdr) char control[3][64];
		char room[3][1000];
		iovec parts[3];
		mmsghdr messages[3] = {};

		for (size_t i = 0; i < 3; i++) {
			parts[i] = { (void *)&bytes[i * 50], 50 };
			messages[i].msg_hdr.msg_iov = &parts[i];
			messages[i].msg_hdr.msg_iovlen = 1;
			sent.push_back(bytes.substr(i * 50, 50));
		}
		CHECK_EQ(sendmmsg(sender, messages, 3, 0), 3);
		for (size_t i = 0; i < 3; i++)
			parts[i] = { room[i], sizeof(room[i]) };
		CHECK_EQ(recvmmsg(receiver, messages, 3, 0, nullptr), 3);

		net_set_option(sender, SOL_UDP, UDP_SEGMENT, 100);
		CHECK_EQ(write(sender, bytes.data(), 250), 250);
		net_set_option(sender, SOL_UDP, UDP_SEGMENT, 0);
		for (size_t at = 0; at < 250; at += 100)
			sent.push_back(bytes.substr(at, 100));
		for (int left = 250; left;
		     left -= MUST(recvmsg(receiver, &messages[0].msg_hdr, 0))) {
			messages[0].msg_hdr.msg_control = control[0];
			messages[0].msg_hdr.msg_controllen = sizeof(control[0]);
		}

		CHECK_EQ(::send(sender, "in ", 3, MSG_MORE), 3);
		CHECK_EQ(write(sender, "pieces", 6), 6);
		net_set_option(sender, SOL_UDP, UDP_CORK, 1);
		CHECK_EQ(write(sender, "cor", 3), 3);
		CHECK_EQ(write(sender, "ked", 3), 3);
		net_set_option(sender, SOL_UDP, UDP_CORK, 0);
		for (const char *whole : { "in pieces", "corked" }) {
			EXPECT_EQ(receive(receiver), whole);
			sent.emplace_back(whole);
		}
		make_fast();
	}
	EXPECT_TRUE(payloads_of(finish().datagrams(port)) == sent);
}

TEST_F(Datagrams, KeepTheKernelsErrorsTimeoutsAndControlData)
{
	alignas(cmsghdr) char control[128];
	char byte;
	iovec part = { &byte, 1 };
	msghdr message = { nullptr, 0, &part, 1, control, sizeof(control), 0 };

	open();
	start();
	net_set_timeout(receiver, SO_RCVTIMEO, 1000);
	EXPECT_EQ(outcome(recv(receiver, &byte, 1, 0)), -EAGAIN);
	EXPECT_EQ(outcome(recv(receiver, &byte, 1, MSG_DONTWAIT)), -EAGAIN);
	net_set_timeout(receiver, SO_RCVTIMEO, 0);
	send_unseen("x");
	EXPECT_EQ(recvmsg(receiver, &message, 0), 1);
	EXPECT_EQ(std::pair(message.msg_controllen, message.msg_flags), std::pair(0UL, 0));
	EXPECT_EQ(net_option(receiver, SOL_IP, IP_PKTINFO), 0);
	net_set_option(sender, SOL_IP, IP_RECVERR, 1);
	close(receiver);
	send("y");
	EXPECT_EQ(outcome(recv(sender, &byte, 1, 0)), -ECONNREFUSED);
	EXPECT_EQ(payloads_of(finish().datagrams(port)), sent);
}

class ShmGroups : public Datagrams
{
protected:
	void SetUp() override
	{
		net_enter_namespace();
		net_add_interface();
		Datagrams::SetUp();
		sender = net_socket(NET_IPV4, SOCK_DGRAM);
		port = 7000;
		to = net_address_for(NET_IPV4, port);
	}

	void aim(const char *address)
	{
		inet_pton(AF_INET, address, &((sockaddr_in *)&to.storage)->sin_addr);
	}

	int join(std::initializer_list<const char *> groups) const
	{
		const int fd = bind_wildcard(NET_IPV4, port);

		for (const char *group : groups) {
			const ip_mreq request = { { inet_addr(group) }, {} };

			MUST(setsockopt(fd, SOL_IP, IP_ADD_MEMBERSHIP, &request, sizeof(request)));
		}
		return fd;
	}
};

TEST_F(ShmGroups, AppearOnceForASenderAndItsMembers)
{
	const int members[] = { join({ "239.1.1.1" }), join({ "239.1.1.1" }),
				join({ "239.1.1.1" }) };
	const auto round = [&] {
		send(fresh(100));
		for (const int member : members)
			CHECK(receive(member) == sent.back());
		return std::all_of(members, members + 3,
				   [](int fd) { return status_of(fd).fast_bytes_received > 1000; });
	};

	aim("239.1.1.1");
	start();
	AWAIT(round());

	const std::vector<Packet> packets = finish().datagrams(port);

	EXPECT_TRUE(payloads_of(packets) == sent);
	EXPECT_EQ(packets.back().path, "shm");
	for (const Packet &packet : packets)
		EXPECT_EQ(packet.source + " " + packet.destination,
			  NET_INTERFACE_IPV4 " 239.1.1.1");
	EXPECT_EQ(output("tcpdump -r - multicast <out 2>/dev/null | wc -l"),
		  std::to_string(sent.size()) + "\n");
}

/* As from an exchange, to a feed handler that does not ask where a datagram was sent. */
TEST_F(ShmGroups, OfAPlainSenderHaveTheirTrueDestinations)
{
	const char *const destinations[] = { "239.1.1.1", "239.1.2.1", NET_INTERFACE_IPV4 };
	const int member = join({ destinations[0], destinations[1] });

	start();
	for (size_t i = 0; i < 60; i++) {
		aim(destinations[i % 3]);
		send_unseen(fresh(40));
		CHECK(receive(member) == sent.back());
	}

	const std::vector<Packet> packets = finish().datagrams(port);

	ASSERT_TRUE(payloads_of(packets) == sent);
	for (size_t i = 0; i < packets.size(); i++)
		EXPECT_EQ(packets[i].destination + packets[i].comment, destinations[i % 3]);
}

TEST_F(ShmGroups, GoOnFromAnotherMemberWhenTheFirstLeaves)
{
	const int first = join({ "239.1.1.1" }), second = join({ "239.1.1.1" });

	aim("239.1.1.1");
	start();
	for (int i = 0; i < 30; i++) {
		send_unseen(fresh(40));
		if (i < 20)
			receive(first);
	}
	close(first);
	for (int i = 0; i < 30; i++)
		receive(second);
	EXPECT_TRUE(payloads_of(finish().datagrams(port)) == sent);
}

TEST_F(ShmGroups, SayThatAnAddressIsUnknownForAReadThatWasWaitingAlready)
{
	const int member = join({ "239.1.1.1" });
	Thread reader([&] { receive(member); });

	reader.await_blocked();
	aim("239.1.1.1");
	start();
	send_unseen("tick");
	reader.join();

	const Packet packet = finish().datagrams(port).at(0);

	EXPECT_EQ(packet.destination + " " + packet.payload, "0.0.0.0 tick");
	EXPECT_TRUE(has(packet.comment, "not known"));
}

TEST_F(ShmGroups, AreRecordedByTheirRuleEvenWhereTheKernelDoesNotTellTheGroup)
{
	restart_recording("rules = ({ address = \"239.1.1.1\"; record = true; });");

	const int member = join({ "239.1.1.1", "239.1.2.1" });

	for (const bool can_peek : { true, false }) {
		net_set_option(member, SOL_SOCKET, SO_PEEK_OFF, can_peek ? -1 : 0);
		for (const char *group : { "239.1.1.1", "239.1.2.1" }) {
			aim(group);
			send_unseen(group);
			receive(member);
		}
	}
	ASSERT_EQ(convert(), 0);
	EXPECT_EQ(payloads_of(Pcapng("out").datagrams(port)),
		  (Payloads{ "239.1.1.1", "239.1.1.1", "239.1.2.1" }));
}

TEST_F(Datagrams, AreRecordedBothWaysByARuleForTheServersPort)
{
	restart_recording("rules = ({ protocol = \"udp\"; port = \"1024-65535\"; role = "
			  "\"client\"; record = true; });");
	open();
	make_fast();

	const net_address back = net_address_for(NET_IPV4, net_port(sender));

	CHECK_EQ(KERNEL_CALL(SYS_sendto, receiver, "reply", 5, 0, &back.any, back.size), 5);
	EXPECT_EQ(receive(sender), "reply");
	ASSERT_EQ(convert(), 0);
	EXPECT_TRUE(payloads_of(Pcapng("out").datagrams(port)) == sent);
	EXPECT_EQ(payloads_of(Pcapng("out").datagrams(net_port(sender))), Payloads{ "reply" });
}

TEST_F(ShmGroups, OfTheSamePayloadAreNotTakenForCopiesByLaterSockets)
{
	start();
	for (const char *destination : { NET_INTERFACE_IPV4, "239.1.1.1" }) {
		aim(destination);
		for (int i = 0; i < 10; i++) {
			const int member = join({ "239.1.1.1" });

			send_unseen("heartbeat");
			receive(member);
			close(member);
		}
	}
	EXPECT_EQ(finish().datagrams(port).size(), 20U);
}

TEST_F(ShmGroups, OfTwoSourcesWithOnePortStayApart)
{
	const int members[] = { join({ "239.1.1.1" }), join({ "239.1.1.1" }) };
	const char *const sources[] = { "127.0.0.2", "127.0.0.3" };

	aim("127.0.0.1");
	start();
	for (int i = 0; i < 2; i++) {
		const sockaddr_in source = { AF_INET, htons(7001), { inet_addr(sources[i]) }, {} };

		sender = net_socket(NET_IPV4, SOCK_DGRAM);
		MUST(bind(sender, (const sockaddr *)&source, sizeof(source)));
		MUST(connect(members[i], (const sockaddr *)&source, sizeof(source)));
		send_unseen("tick");
		receive(members[i]);
	}
	EXPECT_EQ(finish().datagrams(port).size(), 2U);
}

TEST_F(Datagrams, ReadInPartAreNotTakenForOthersThatWereSent)
{
	open();
	send("OLD1xx");
	start();
	send("NEW1xx");
	receive(receiver, 4);
	EXPECT_EQ(payloads_of(finish().datagrams(port)), (Payloads{ "NEW1xx", "OLD1" }));
}

TEST_F(Datagrams, ThatTheKernelThrewAwayHalfMadeAreLeftOut)
{
	const std::string half(40000, 'a');

	open();
	MUST(connect(sender, &to.any, to.size));
	start();
	MUST(::send(sender, half.data(), half.size(), MSG_MORE));
	EXPECT_EQ(::send(sender, half.data(), half.size(), MSG_MORE), -1);
	send("c");
	EXPECT_EQ(receive(receiver), "c");
	EXPECT_EQ(payloads_of(finish().datagrams(port)), sent);
}

TEST_F(Datagrams, HaveNoDelayWhereAReadGotNone)
{
	open();
	for (int i = 0; i < 40; i++) {
		send_unseen("x");
		receive(receiver);
	}
	EXPECT_EQ(shell("shunt stat --delays on $self"), 0);

	const std::string count = "shunt stat --json $self | jq '[.. | .reads? // 0] | add'";

	while (output(count) == "0\n") {
		send_unseen("x");
		receive(receiver);
	}

	const std::string before = output(count);

	shutdown(receiver, SHUT_RD);
	EXPECT_EQ(receive(receiver), "");
	EXPECT_EQ(output(count), before);
}

TEST_F(Datagrams, ThatWereSplicedOrReadInPartAreMarked)
{
	int ends[2];

	open();
	MUST(connect(sender, &to.any, to.size));
	MUST(pipe(ends));
	start();
	send_unseen(fresh(1000));
	receive(receiver, 10);
	CHECK_EQ(write(ends[1], "spliced", 7), 7);
	CHECK_EQ(splice(ends[0], nullptr, sender, nullptr, 7, 0), 7);
	EXPECT_EQ(stop(), 1);
	EXPECT_TRUE(has(contents("log"), "missed 7 bytes that it spliced"));
	EXPECT_TRUE(has(Pcapng("out").datagrams(port).at(0).comment, "read only a part"));
}

TEST_F(Datagrams, InABatchLeaveSignalsAndErrorsToTheKernel)
{
	struct sigaction action {
	};
	char room[3][16];
	iovec parts[3];
	mmsghdr messages[3] = {};

	for (size_t i = 0; i < 3; i++) {
		parts[i] = { room[i], sizeof(room[i]) };
		messages[i].msg_hdr.msg_iov = &parts[i];
		messages[i].msg_hdr.msg_iovlen = 1;
	}
	action.sa_handler = [](int) {};
	action.sa_flags = SA_RESTART;
	MUST(sigaction(SIGUSR1, &action, nullptr));
	open();
	start();
	send_unseen("one");
	{
		Thread reader([&] { EXPECT_EQ(recvmmsg(receiver, messages, 3, 0, nullptr), 1); });

		reader.await_blocked();
		pthread_kill(reader.handle, SIGUSR1);
	}
	/* Some kernels keep what ended the batch. */
	net_option(receiver, SOL_SOCKET, SO_ERROR);
	send_unseen("two");
	send_unseen("three");
	EXPECT_EQ(recvmmsg(receiver, messages, 3, MSG_WAITFORONE, nullptr), 2);

	const std::vector<Packet> packets = finish().datagrams(port);

	EXPECT_EQ(payloads_of(packets), sent);
	EXPECT_EQ(packets.at(2).comment, "");
}
} // namespace

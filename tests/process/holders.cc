/* A socket is fast only on evidence that nobody else holds it, however long that takes to come. */
#include <sys/prctl.h>

#include <utility>

#include "process/holders.h"

namespace
{
TEST_F(Holders, ChildThatIsStoppedAtBirthCountsUntilItIsGone)
{
	const pid_t child = fork_stopped([] { pause(); });

	expect_kernel_for(LONG_MS);
	end_child(child);
	ends_make_fast(&client, &server);
}

TEST_F(Holders, PlainSenderThatKeepsTheSocketCounts)
{
	const int listener = net_listen(NET_IPV4);
	const pid_t sender = in_plain_child([&] {
		pass_unseen(SYS_sendmsg, channel[0],
			    static_cast<int>(KERNEL_CALL(SYS_accept, listener)));
	});

	ends_init(&client, &server);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	server.fd = net_receive_descriptor(channel[1]);
	expect_kernel_for(SHORT_MS);
	end_child(sender);
}

TEST_F(Holders, PlainProcessThatPassesTheSocketOnAndKeepsItCounts)
{
	int back[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, back));

	const pid_t middle = in_plain_child([&] {
		KERNEL_CALL(SYS_close, server.fd);
		pass_unseen(SYS_sendmsg, back[0],
			    static_cast<int>(pass_unseen(SYS_recvmsg, channel[1], -1)));
	});

	net_send_descriptor(channel[0], server.fd);
	end_close(&server);
	server.fd = net_receive_descriptor(back[1]);
	expect_kernel_for(SHORT_MS);
	end_child(middle);
}

TEST_F(Holders, MessageCountsAfterItsSenderHasClosedTheChannel)
{
	net_send_descriptor(channel[0], server.fd);
	close(channel[0]);
	expect_kernel_for(SHORT_MS);
	close(channel[1]);
	ends_make_fast(&client, &server);
}

TEST_F(Holders, ProgramThatCannotBeLookedIntoCounts)
{
	process_require_root();
	MUST(fcntl(channel[1], F_SETFD, 0));

	const pid_t helper = peer_start(PEER_PLAIN, "await %d", channel[1]);

	/* The links stay as they are, and root's descriptors are hidden from now on. */
	MUST(setresuid(1, 1, 0));
	expect_kernel_for(SHORT_MS);
	close(channel[0]);
	EXPECT_EQ(child_wait(helper), 0);
	MUST(setresuid(0, 0, 0));
	ends_make_fast(&client, &server);
}

/* The search for another socket sees neither this one in the child nor the program to come. */
TEST_F(Holders, ProgramThatAHiddenChildStartsAfterASearchCounts)
{
	process_require_root();
	MUST(fcntl(channel[1], F_SETFD, 0));

	stage *const steps = stage_new();
	const pid_t child = in_child([&] {
		MUST(close(client.fd));
		MUST(close(channel[0]));
		stage_reach(steps, 1);
		stage_await(steps, 2);

		const pid_t program = peer_start(PEER_PLAIN, "await %d", channel[1]);

		MUST(close(server.fd));
		stage_reach(steps, 3);
		EXPECT_EQ(child_wait(program), 0);
	});
	end other[2];

	stage_await(steps, 1);
	ends_connect(&other[0], &other[1]);
	ends_make_fast(&other[0], &other[1]);
	/* Start times count in steps of 10 ms. */
	usleep(20000);
	ASSERT_EQ(system("true"), 0);
	MUST(setresuid(1, 1, 0));
	/* They may stay on the kernel, since other cases' processes are hidden too. */
	for (int round = 0; round < 30; round++, usleep(1000))
		ends_exchange(&other[0], &other[1]);
	stage_reach(steps, 2);
	stage_await(steps, 3);
	expect_kernel_for(SHORT_MS);
	MUST(setresuid(0, 0, 0));
	close(channel[0]);
	EXPECT_EQ(child_wait(child), 0);
	ends_make_fast(&client, &server);
}

/* Above enough others that a search could take a short cut before it comes to this one. */
int move_up(int fd)
{
	for (int count = 0; count < 20; count++)
		MUST(open("/dev/null", O_RDONLY));

	const int copy = MUST(dup(fd));

	MUST(close(fd));
	return copy;
}

TEST_F(Holders, PeerThatHasInheritedTheSocketCounts)
{
	const int listener = net_listen(NET_IPV4);

	server.fd = move_up(server.fd);

	const pid_t peer = peer_start(PEER_SHUNT, "connect %d echo", net_port(listener));
	const int other = MUST(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));

	for (char byte = 0; status_of(other).send_path != test_path(); usleep(1000)) {
		ASSERT_EQ(write(other, &byte, 1), 1);
		ASSERT_EQ(read(other, &byte, 1), 1);
	}
	expect_kernel_for(SHORT_MS);
	end_child(peer);
	ends_make_fast(&client, &server);
}

TEST_F(Holders, OlderProcessThatAProgramHasSentTheSocketCounts)
{
	server.fd = move_up(server.fd);

	const pid_t older = in_plain_child([&] {
		KERNEL_CALL(SYS_close, server.fd);
		KERNEL_CALL(SYS_write, channel[1], "", 1);
		pass_unseen(SYS_recvmsg, channel[1], -1);
		KERNEL_CALL(SYS_write, channel[1], "", 1);
	});
	char byte;

	ASSERT_EQ(read(channel[0], &byte, 1), 1);
	/* This stands for the program's message. Start times count in steps of 10 ms. */
	pass_unseen(SYS_sendmsg, channel[0], server.fd);
	ASSERT_EQ(read(channel[0], &byte, 1), 1);
	usleep(20000);
	ASSERT_EQ(system("true"), 0);
	expect_kernel_for(SHORT_MS);
	end_child(older);
	ends_make_fast(&client, &server);
}

TEST_F(Holders, OlderPeerThatTakesTheSocketUnseenCounts)
{
	const int listener = net_listen(NET_IPV4);
	const uint16_t port = net_port(listener);
	char byte = 0;
	const pid_t peer = in_child([&] {
		const int fd = net_connect(NET_IPV4, port);

		close(server.fd);
		close(client.fd);
		for (int count = 0; count < 30; count++)
			MUST(open("/dev/null", O_RDONLY));
		while (read(fd, &byte, 1) == 1 && !byte)
			ASSERT_EQ(write(fd, &byte, 1), 1);
		pass_unseen(SYS_recvmsg, channel[1], -1);
		ASSERT_EQ(write(fd, &byte, 1), 1);
		pause();
	});
	const int other = MUST(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
	const auto ask = [&] {
		CHECK_EQ(write(other, &byte, 1), 1);
		CHECK_EQ(read(other, &byte, 1), 1);
	};

	AWAIT((ask(), status_of(other).send_path == test_path()));
	ends_make_fast(&client, &server);
	/* This stands for the program's message. */
	pass_unseen(SYS_sendmsg, channel[0], server.fd);
	byte = 1;
	ask();
	usleep(20000);
	ASSERT_EQ(system("true"), 0);
	expect_kernel_for(SHORT_MS);
	end_child(peer);
	ends_make_fast(&client, &server);
}

using ShmHolders = Holders;

TEST_F(ShmHolders, ReceiverUnderShuntNeedsNoSearch)
{
	process_require_root();
	net_send_descriptor(channel[0], server.fd);
	end_close(&server);
	MUST(chroot("/dev"));
	server.fd = net_receive_descriptor(channel[1]);
	ends_make_fast(&client, &server);
}

using ShmLastHolder = Remote;

TEST_F(ShmLastHolder, KilledWithBytesUnreadInTheKernelAndTheRingResets)
{
	char bytes[2];
	int pipe_ends[2];

	start_peer([&](end &other) {
		end_send_fast(&other, 1);
		stage_await(steps, 1);
		end_receive(&other, 1);
		stage_reach(steps, 2);
		pause();
	});
	/* Only the kernel serves this. */
	MUST(pipe(pipe_ends));
	end_prepare(&own, bytes, 2);
	ASSERT_EQ(write(pipe_ends[1], bytes, 2), 2);
	ASSERT_EQ(splice(pipe_ends[0], nullptr, own.fd, nullptr, 2, 0), 2);
	end_sent(&own, 2);
	stage_reach(steps, 1);
	stage_await(steps, 2);
	usleep(2 * SHORT_MS * 1000);
	end_send_fast(&own, 100);
	MUST(kill(peer, SIGKILL));
	EXPECT_EQ(child_wait(std::exchange(peer, -1)), -SIGKILL);
	/* So that this read is followed by a look at the link. */
	usleep(SHORT_MS * 1000);
	end_receive(&own, 1);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
}
} // namespace

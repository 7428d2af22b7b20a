/* The ways that a connection ends. */
#include "harness/cases.h"

namespace
{
constexpr int READ_CLOSED = POLLIN | POLLRDHUP;

void set_linger(int fd, int seconds)
{
	const linger option = { 1, seconds };

	MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &option, sizeof(option)));
}

void reset(end *victim)
{
	set_linger(victim->fd, 0);
	end_close(victim);
}

using Close = Fast;

TEST_F(Close, PeerReadsEverythingAndThenTheEnd)
{
	end_send_fast(&client, 1000);
	end_close(&client);
	net_await(server.fd, POLLRDHUP);
	EXPECT_EQ(net_readiness(server.fd), READ_CLOSED | POLLOUT);
	end_receive_to_eof(&server);
	EXPECT_EQ(end_try_receive(&server, 1, 0), 0);
}

TEST_F(Close, ReturnsAtOnceWithAFullBufferThatIsReadLater)
{
	end_send_fast(&client, 100);
	end_fill(&client);
	end_close(&client);
	end_receive_to_eof(&server);
}

TEST_F(Close, ReturnsAtOnceAfterTheFirstEagain)
{
	while (end_try_send(&client, 10000, MSG_DONTWAIT) > 0)
		continue;
	EXPECT_EQ(errno, EAGAIN);
	end_close(&client);
	end_receive_to_eof(&server);
}

TEST_F(Close, WakesABlockedReader)
{
	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), 0); });

	reader.await_blocked();
	end_close(&client);
}

TEST_F(Close, WithUnreadBytesResetsThePeer)
{
	end_deliver(&client, &server, 100);
	end_close(&server);
	EXPECT_EQ(net_await(client.fd, 0), POLLERR | POLLHUP);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -ECONNRESET);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
	EXPECT_EQ(outcome(end_try_send(&client, 1, MSG_NOSIGNAL)), -EPIPE);
}

TEST_F(Close, WithUnreadBytesFailsABlockedWriter)
{
	const Thread writer([&] {
		while (end_try_send(&client, 64 * KiB, MSG_NOSIGNAL) > 0)
			continue;
		EXPECT_EQ(errno, ECONNRESET);
	});

	AWAIT(end_unread(&server));
	writer.await_blocked();
	end_close(&server);
}

TEST_F(Close, FirstWriteAfterwardsSucceedsAndTheNextBreaks)
{
	end_close(&server);
	net_await(client.fd, POLLRDHUP);
	EXPECT_EQ(outcome(end_try_send(&client, 10, MSG_NOSIGNAL)), 10);
	EXPECT_EQ(net_await(client.fd, 0), POLLERR | POLLHUP);
	EXPECT_EQ(outcome(end_try_send(&client, 10, MSG_NOSIGNAL)), -EPIPE);
}

TEST_F(Close, WriterThatNeverLooksDiesOfSigpipe)
{
	end_close(&server);
	EXPECT_EQ(child_wait(in_child([&] { AWAIT(write(client.fd, "x", 1) < 0); })), -SIGPIPE);
}

TEST_F(Close, LingeringDeliversEverything)
{
	set_linger(client.fd, 30);
	end_send_fast(&client, 1000);
	end_close(&client);
	end_receive_to_eof(&server);
}

TEST_F(Close, LingeringHoldsUpOnlyTheClosingThread)
{
	end a, b;

	set_linger(client.fd, 120);
	end_fill(&client);

	const Thread closer([&] { end_close(&client); });

	closer.await_blocked();
	ends_connect(&a, &b);
	ends_make_fast(&a, &b);
	end_close(&a);
	end_receive_to_eof(&server);
}

using Reset = Fast;

TEST_F(Reset, BytesThatArrivedBeforeItCanBeRead)
{
	end_deliver(&client, &server, 100);
	reset(&client);
	net_await(server.fd, 0);
	EXPECT_EQ(net_readiness(server.fd), READ_CLOSED | POLLOUT | POLLERR | POLLHUP);
	EXPECT_EQ(outcome(end_try_receive(&server, 1000, MSG_PEEK)), 100);
	EXPECT_EQ(outcome(end_try_receive(&server, 1000, MSG_WAITALL)), 100);
	EXPECT_EQ(outcome(end_try_receive(&server, 1000, 0)), -ECONNRESET);
	EXPECT_EQ(outcome(end_try_receive(&server, 1000, 0)), 0);
}

TEST_F(Reset, IsReportedOnceBySoError)
{
	reset(&client);
	net_await(server.fd, 0);
	EXPECT_EQ(net_option(server.fd, SOL_SOCKET, SO_ERROR), ECONNRESET);
	EXPECT_EQ(net_option(server.fd, SOL_SOCKET, SO_ERROR), 0);
	EXPECT_EQ(net_readiness(server.fd), READ_CLOSED | POLLOUT | POLLHUP);
	EXPECT_EQ(outcome(shutdown(server.fd, SHUT_WR)), -ENOTCONN);
}

TEST_F(Reset, IsReportedOnceBySend)
{
	reset(&client);
	net_await(server.fd, 0);
	EXPECT_EQ(outcome(end_try_send(&server, 1, 0)), -ECONNRESET);
	EXPECT_EQ(outcome(end_try_send(&server, 1, MSG_NOSIGNAL)), -EPIPE);
}

using HalfClosed = Fast;

TEST_F(HalfClosed, SocketIsResetOnceEvenIfAnEmptySendSaysSo)
{
	end_send_fast(&client, 100);
	MUST(shutdown(client.fd, SHUT_RDWR));
	end_send(&server, 1);
	AWAIT(net_readiness(client.fd) & POLLERR);
	EXPECT_EQ(outcome(send(client.fd, "", 0, MSG_NOSIGNAL)), -ECONNRESET);
	EXPECT_EQ(end_try_receive(&client, 1, 0), 0);
}

TEST_F(Reset, WakesABlockedReader)
{
	const Thread reader(
		[&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -ECONNRESET); });

	reader.await_blocked();
	reset(&client);
}

TEST_F(Reset, ByDisconnectingLetsTheSocketConnectAgain)
{
	const int listener = net_listen(NET_IPV4);
	const net_address address = net_address_for(NET_IPV4, net_port(listener));
	const sockaddr nowhere = { AF_UNSPEC, {} };
	end again, accepted;

	end_deliver(&server, &client, 100);
	MUST(connect(client.fd, &nowhere, sizeof(nowhere)));
	EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -ECONNRESET);
	ends_init(&again, &accepted);
	again.fd = client.fd;
	MUST(connect(again.fd, &address.any, address.size));
	accepted.fd = net_accept(listener);
	end_send(&accepted, 50);
	EXPECT_EQ(end_try_receive(&again, 1000, 0), 50);
	ends_make_fast(&again, &accepted);
}

using Shutdown = Fast;

TEST_F(Shutdown, OfWritingLeavesTheOtherDirectionOpen)
{
	end_send_fast(&client, 100);
	MUST(shutdown(client.fd, SHUT_WR));
	EXPECT_EQ(outcome(end_try_send(&client, 1, MSG_NOSIGNAL)), -EPIPE);
	EXPECT_EQ(net_readiness(client.fd), POLLOUT);
	end_receive_to_eof(&server);
	for (int round = 0; round < 50; round++) {
		end_send(&server, 1000);
		end_receive(&client, 1000);
	}
	end_send(&server, 100);
	MUST(shutdown(server.fd, SHUT_WR));
	net_await(client.fd, 0);
	EXPECT_EQ(net_readiness(client.fd), READ_CLOSED | POLLOUT | POLLHUP);
	end_receive_to_eof(&client);
}

TEST_F(Shutdown, OfWritingLeavesTheOtherDirectionFast)
{
	MUST(shutdown(client.fd, SHUT_WR));
	end_receive_to_eof(&server);
	for (int round = 0; round < 20; round++) {
		usleep(1000);
		end_send_fast(&server, 1000);
		end_receive(&client, 1000);
	}
}

TEST_F(Shutdown, OfWritingRaisesSigpipeUnlessAskedNotTo)
{
	static volatile sig_atomic_t raised;

	signal(SIGPIPE, [](int) { raised = raised + 1; });
	MUST(shutdown(client.fd, SHUT_WR));
	EXPECT_EQ(outcome(send(client.fd, "x", 1, MSG_NOSIGNAL)), -EPIPE);
	EXPECT_EQ(raised, 0);
	EXPECT_EQ(outcome(write(client.fd, "x", 1)), -EPIPE);
	EXPECT_EQ(raised, 1);
	EXPECT_EQ(outcome(send(client.fd, "", 0, 0)), -EPIPE);
	EXPECT_EQ(raised, 2);
}

TEST_F(Shutdown, OfReadingKeepsWhatArrivesAndNeverBlocks)
{
	end_deliver(&client, &server, 100);
	MUST(shutdown(server.fd, SHUT_RD));
	EXPECT_EQ(net_readiness(server.fd), READ_CLOSED | POLLOUT);
	EXPECT_EQ(end_try_receive(&server, 1000, 0), 100);
	EXPECT_EQ(end_try_receive(&server, 1000, 0), 0);
	end_send(&client, 50);
	AWAIT(net_count(server.fd, FIONREAD) == 50);
	EXPECT_EQ(end_try_receive(&server, 1000, 0), 50);
	end_send(&server, 10);
	end_receive(&client, 10);
}

TEST_F(Shutdown, OfBothWakesAThreadInPoll)
{
	Thread waiter([&] { EXPECT_EQ(net_await(server.fd, POLLIN), POLLIN | POLLHUP); });

	waiter.await_blocked();
	MUST(shutdown(server.fd, SHUT_RDWR));
	waiter.join();
	EXPECT_EQ(end_try_receive(&server, 1, 0), 0);
}

TEST_F(Shutdown, OfReadingWakesAThreadInRecv)
{
	const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), 0); });

	reader.await_blocked();
	MUST(shutdown(server.fd, SHUT_RD));
}

TEST_F(Shutdown, OfWritingWakesAThreadInSend)
{
	Thread writer([&] {
		while (end_try_send(&client, 64 * KiB, MSG_NOSIGNAL) > 0)
			continue;
		EXPECT_EQ(errno, EPIPE);
	});

	AWAIT(end_unread(&server));
	writer.await_blocked();
	MUST(shutdown(client.fd, SHUT_WR));
	writer.join();
	end_receive_to_eof(&server);
}

TEST_F(Shutdown, WithABadArgumentChangesNothing)
{
	EXPECT_EQ(outcome(shutdown(client.fd, 7)), -EINVAL);
	ends_make_fast(&client, &server);
}

TEST_F(Shutdown, ThroughADuplicateOrSyscallComesAfterTheData)
{
	end_send_fast(&client, 100);
	end_send_fast(&server, 100);
	MUST(shutdown(dup(client.fd), SHUT_WR));
	MUST(syscall(SYS_shutdown, server.fd, SHUT_WR));
	EXPECT_EQ(outcome(end_try_send(&client, 1, MSG_NOSIGNAL)), -EPIPE);
	EXPECT_EQ(outcome(end_try_send(&server, 1, MSG_NOSIGNAL)), -EPIPE);
	end_receive_to_eof(&server);
	end_receive_to_eof(&client);
}

struct Exit {
	const char *name;
	void (*leave)();
};

class PeerExit : public Remote, public testing::WithParamInterface<Exit>
{
};

TEST_P(PeerExit, DeliversWhatWasSentJustBefore)
{
	start_peer([](end &other) {
		MUST(fcntl(other.fd, F_SETFD, FD_CLOEXEC));
		end_send_fast(&other, 10000);
		GetParam().leave();
	});
	end_receive_to_eof(&own);
	EXPECT_EQ(own.in->read, 10000U);
}

TEST_P(PeerExit, WithUnreadBytesResets)
{
	start_peer([](end &other) {
		MUST(fcntl(other.fd, F_SETFD, FD_CLOEXEC));
		net_await(other.fd, POLLIN);
		GetParam().leave();
	});
	end_send(&own, 100);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
}

INSTANTIATE_TEST_SUITE_P(
	Close, PeerExit,
	testing::Values(Exit{ "exit", [] { exit(0); } }, Exit{ "_exit", [] { _exit(0); } },
			Exit{ "_Exit", [] { _Exit(0); } },
			Exit{ "quick_exit", [] { quick_exit(0); } },
			Exit{ "exit_group", [] { syscall(SYS_exit_group, 0); } },
			Exit{ "exec", [] { execl("/bin/true", "true", nullptr); } }),
	ByName());

class PeerKilled : public Remote
{
protected:
	void SetUp() override
	{
		start_peer([](end &) { pause(); });
	}

	void kill_peer()
	{
		MUST(kill(peer, SIGKILL));
		EXPECT_EQ(child_wait(peer), -SIGKILL);
		peer = -1;
	}
};

TEST_F(PeerKilled, EndsABlockedRead)
{
	const Thread reader([&] {
		const long result = outcome(end_try_receive(&own, 1, 0));

		/* Over RC the reader cannot know that the dead peer had nothing in flight. */
		EXPECT_TRUE(!result || (result == -ECONNRESET && test_path() == SHUNT_PATH_RDMA))
			<< result;
	});

	reader.await_blocked();
	kill_peer();
}

TEST_F(PeerKilled, WithUnreadBytesResets)
{
	end_send_fast(&own, 100);
	kill_peer();
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
}

using ShmPeerKilled = PeerKilled;

TEST_F(ShmPeerKilled, WithUnreadBytesResetsAWriterBeforeItBreaksThePipe)
{
	end_send_fast(&own, 100);
	kill_peer();
	AWAIT(end_try_send(&own, 1, 0) < 0);
	EXPECT_EQ(errno, ECONNRESET);
	EXPECT_EQ(outcome(end_try_send(&own, 1, MSG_NOSIGNAL)), -EPIPE);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
}

TEST_F(ShmPeerKilled, WithUnreadBytesResetsAChildThatCameFirst)
{
	end_send_fast(&own, 100);

	const pid_t child = in_child([&] {
		const pid_t grandchild = in_child([&] {
			for (int i = 0; i < 20; i++, usleep(2000))
				EXPECT_EQ(outcome(end_try_receive(&own, 1, MSG_DONTWAIT)), -EAGAIN);
			stage_reach(steps, 2);
			EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
			EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
		});

		EXPECT_EQ(child_wait(grandchild), 0);
	});

	end_close(&own);
	stage_await(steps, 2);
	kill_peer();
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(ShmPeerKilled, WithUnreadBytesResetsOnlyTheFirstHolderThatLooks)
{
	end_send_fast(&own, 100);
	MUST(shutdown(own.fd, SHUT_WR));
	kill_peer();
	EXPECT_EQ(child_wait(in_child(
			  [&] { EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET); })),
		  0);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
}

/* A peer that has not written since its ring was sealed, as in an upload. */
class QuietPeerKilled : public PeerKilled
{
protected:
	void SetUp() override
	{
		start_peer([&](end &other) {
			char byte = 0;
			int pipe_ends[2];

			/* Only the kernel serves this, and it seals just the one direction. */
			MUST(pipe(pipe_ends));
			end_prepare(&other, &byte, 1);
			CHECK_EQ(write(pipe_ends[1], &byte, 1), 1);
			CHECK_EQ(splice(pipe_ends[0], nullptr, other.fd, nullptr, 1, 0), 1);
			end_sent(&other, 1);
			end_receive(&other, 100);
			stage_reach(steps, 2);
			pause();
		});
		end_receive(&own, 1);
	}

	/* For long enough that the upkeep which is due gets done. */
	void keep_looking() const
	{
		for (int i = 0; i < 20; i++, usleep(5000))
			net_await(own.fd, POLLIN);
	}

	void kill_peer_long_ago()
	{
		end_send_fast(&own, 150);
		stage_await(steps, 2);
		kill_peer();
		keep_looking();
	}
};

TEST_F(QuietPeerKilled, WithUnreadBytesResetsAfterAHalfClose)
{
	end_send_fast(&own, 150);
	MUST(shutdown(own.fd, SHUT_WR));
	stage_await(steps, 2);
	kill_peer();
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
}

TEST_F(QuietPeerKilled, WithUnreadBytesResetsAChildThatComesLate)
{
	kill_peer_long_ago();
	EXPECT_EQ(child_wait(in_child(
			  [&] { EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET); })),
		  0);
}

TEST_F(QuietPeerKilled, WithUnreadBytesResetsAParentThatComesLate)
{
	kill_peer_long_ago();

	const pid_t child = in_child([] { pause(); });

	keep_looking();
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
	MUST(kill(child, SIGKILL));
	EXPECT_EQ(child_wait(child), -SIGKILL);
}

TEST_F(QuietPeerKilled, WithUnreadBytesResetsNoParentAfterAChildThatCameLate)
{
	kill_peer_long_ago();
	EXPECT_EQ(child_wait(in_child(
			  [&] { EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET); })),
		  0);
	keep_looking();
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
}

TEST_F(QuietPeerKilled, WithUnreadBytesResetsNoChildAfterItsParent)
{
	kill_peer_long_ago();

	const pid_t child = in_child([&] {
		stage_await(steps, 3);
		EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
	});

	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
	stage_reach(steps, 3);
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(QuietPeerKilled, WithUnreadBytesLeavesAnError)
{
	end_send_fast(&own, 150);
	stage_await(steps, 2);
	kill_peer();
	net_await(own.fd, POLLIN);
	EXPECT_EQ(net_option(own.fd, SOL_SOCKET, SO_ERROR), ECONNRESET);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
}

TEST_F(QuietPeerKilled, WithEverythingReadEndsCleanly)
{
	end_send_fast(&own, 100);
	MUST(shutdown(own.fd, SHUT_WR));
	stage_await(steps, 2);
	/* Over RC the news of a read takes two ticks. */
	if (test_path() == SHUNT_PATH_RDMA)
		sleep(2);
	kill_peer();
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
}

using ShmForkedPeer = Remote;

TEST_F(ShmForkedPeer, KilledWithItsParentsBytesUnreadResets)
{
	auto *heir = static_cast<pid_t *>(shared_alloc(sizeof(pid_t)));

	start_peer([&](end &) {
		stage_await(steps, 1);
		*heir = in_child([] { pause(); });
	});
	end_send_fast(&own, 100);
	stage_reach(steps, 1);
	EXPECT_EQ(child_wait(peer), 0);
	peer = -1;
	for (int i = 0; i < 20; i++, usleep(1000))
		EXPECT_EQ(outcome(end_try_receive(&own, 1, MSG_DONTWAIT)), -EAGAIN);
	MUST(kill(*heir, SIGKILL));
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ECONNRESET);
}

TEST_F(ShmForkedPeer, KilledAfterItCaughtUpEndsAChildsStreamCleanly)
{
	start_peer([&](end &other) {
		stage_await(steps, 1);
		end_receive(&other, 100);
		raise(SIGKILL);
	});
	end_send_fast(&own, 100);
	EXPECT_EQ(child_wait(in_child([&] {
			  stage_reach(steps, 1);
			  EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), 0);
		  })),
		  0);
	EXPECT_EQ(child_wait(peer), -SIGKILL);
	peer = -1;
}

TEST_F(PeerKilled, FailsAWriterThatNeverReads)
{
	kill_peer();
	AWAIT(end_try_send(&own, 1, MSG_NOSIGNAL) < 0);
	EXPECT_TRUE(errno == EPIPE || errno == ECONNRESET) << strerror(errno);
}
} // namespace

/* Full buffers and large transfers. */
#include <sys/time.h>
#include <sys/uio.h>

#include "harness/cases.h"

namespace
{
using Flow = Fast;
using FlowRemote = Remote;

TEST_F(FlowRemote, EndsThatBothWriteBeforeReadingDoNotDeadlock)
{
	const size_t size = std::min(MiB, kernel_capacity() * 3 / 4);

	start_peer([&](end &other) {
		EXPECT_EQ(end_try_send(&other, size, 0), (long)size);
		end_receive(&other, size);
	});
	EXPECT_EQ(end_try_send(&own, size, 0), (long)size);
	end_receive(&own, size);
}

TEST_F(Flow, OneThreadWritesAsMuchAsTheKernelHoldsBeforeReading)
{
	const size_t size = std::min(2 * MiB, kernel_capacity() * 3 / 4);

	EXPECT_EQ(end_try_send(&client, size, 0), (long)size);
	end_receive(&server, size);
	ends_make_fast(&client, &server);
}

/* Takes what one call after another is given, up to the first short count. */
size_t send_until_refused(const end &to, size_t piece, size_t most)
{
	size_t total = 0;

	for (long sent = long(piece); sent == long(piece) && total < most;
	     total += size_t(std::max(sent, 0L)))
		sent = end_try_send(&to, piece, MSG_DONTWAIT);
	return total;
}

using ShmFlowRemote = Remote;

TEST_F(ShmFlowRemote, LargeSendBufferTakesItsFillHoweverFastTheReader)
{
	const int buffer = 32 * MiB;

	process_require_root();
	case_restart_with("SHUNT_STREAM_STALL=10s", nullptr);
	start_peer([&](end &other) {
		for (size_t left = 16 * MiB; left; left -= 64 * KiB, usleep(10))
			end_receive(&other, 64 * KiB);
	});
	net_set_option(own.fd, SOL_SOCKET, SO_SNDBUFFORCE, buffer);
	end_send_fast(&own, 64 * KiB);
	EXPECT_EQ(send_until_refused(own, 64 * KiB, 16 * MiB - 64 * KiB), 16 * MiB - 64 * KiB);
}

TEST_F(ShmFlowRemote, BurstsThatTheReaderDrainsOneByOneAreNeverRefused)
{
	const size_t burst = std::min(3 * MiB / 2, kernel_capacity() * 3 / 4) & -(64 * KiB);
	constexpr int ROUNDS = 40;

	case_restart_with("SHUNT_STREAM_STALL=1s", nullptr);
	start_peer([&](end &other) {
		for (int round = 0; round < ROUNDS; round++) {
			for (size_t left = burst; left; left -= 64 * KiB, usleep(10))
				end_receive(&other, 64 * KiB);
			end_send(&other, 1);
		}
	});
	for (int round = 0; round < ROUNDS; round++) {
		CHECK_EQ(send_until_refused(own, 64 * KiB, burst), burst);
		end_receive(&own, 1);
	}
}

TEST(ShmFlow, NewRingOwesNothingToTheRunOnAnEarlierOne)
{
	const size_t size = std::min(3 * MiB / 2, kernel_capacity() * 3 / 4);
	end client, server;

	case_restart_with("SHUNT_STREAM_STALL=200ms", nullptr);
	ends_connect(&client, &server);
	for (int link = 0; link < 3; link++) {
		ends_make_fast(&client, &server);
		if (!link) {
			end_send_fast(&client, 100 * KiB);
			end_receive(&server, 100 * KiB);
		}
		EXPECT_GE(send_until_refused(client, 64 * KiB, size), size);
		end_receive(&server, end_unread(&server));
		/* The child gets a link of its own. */
		if (const pid_t child = MUST(fork())) {
			end_close(&client);
			end_close(&server);
			ASSERT_EQ(child_wait(child), 0);
			return;
		}
		CHECK(!testing::Test::HasFailure());
	}
	_exit(0);
}

/* The kernel's own call keeps a record whole among processes, however many parts it has. */
TEST_F(Flow, RecordsOfManyPartsFromTwoProcessesStayWhole)
{
	constexpr size_t PARTS = 200, COUNT = 300;
	const auto write_records = [&](char letter) {
		const std::vector<iovec> parts(PARTS, { &letter, 1 });

		for (size_t i = 0; i < COUNT; i++)
			CHECK_EQ(writev(client.fd, parts.data(), PARTS), PARTS);
	};
	const pid_t child = in_child([&] { write_records('c'); });
	char record[PARTS];

	write_records('p');
	EXPECT_EQ(child_wait(child), 0);
	for (size_t i = 0; i < 2 * COUNT; i++) {
		CHECK_EQ(recv(server.fd, record, PARTS, MSG_WAITALL), PARTS);
		CHECK(!memcmp(record, record + 1, PARTS - 1));
	}
}

class Burst : public testing::TestWithParam<const char *>
{
protected:
	void SetUp() override
	{
		case_restart_with(GetParam(), nullptr);
		size = std::min(3 * MiB, kernel_capacity() * 3 / 4);
		ends_connect(&client, &server);
		ends_make_fast(&client, &server);
	}

	end client{}, server{};
	size_t size = 0;
};

TEST_P(Burst, ThatTheKernelWouldHoldIsNeverRefused)
{
	end_send_fast(&client, 100);
	EXPECT_GE(send_until_refused(client, 8 * KiB, size), size);
	end_receive(&server, end_unread(&server));
	ends_make_fast(&client, &server);
}

TEST_P(Burst, IsNeverRefusedHoweverOftenItComes)
{
	const size_t burst = std::min(size, 3 * MiB / 2);

	for (int round = 0; round < 20; round++) {
		ASSERT_GE(send_until_refused(client, 64 * KiB, burst), burst) << round;
		end_receive(&server, end_unread(&server));
	}
	ends_make_fast(&client, &server);
}

TEST_P(Burst, LeavesTheSocketWritableWhileTheKernelWouldBe)
{
	while (end_unread(&server) < size / 2) {
		ASSERT_EQ(net_readiness(client.fd), POLLOUT);
		end_send(&client, 8 * KiB);
	}
}

TEST_P(Burst, IsNotRefusedForASlowReader)
{
	const Thread reader([&] {
		for (; __atomic_load_n(&server.in->read, __ATOMIC_ACQUIRE) < 20 * KiB; usleep(100))
			end_receive(&server, 100);
	});

	EXPECT_GE(send_until_refused(client, 8 * KiB, size), size);
}

TEST_P(Burst, ThatFillsTheSocketLeavesItFull)
{
	pollfd entry = { client.fd, POLLOUT, 0 };

	/* The pauses let the kernel's acknowledgements come. */
	while (end_try_send(&client, 64 * KiB, MSG_DONTWAIT) > 0)
		usleep(1000);
	EXPECT_GE(end_unread(&server), size);
	EXPECT_EQ(poll(&entry, 1, 150), 0);
}

INSTANTIATE_TEST_SUITE_P(Settings, Burst,
			 testing::Values("SHUNT_PROFILE=default", "SHUNT_PROFILE=latency",
					 "SHUNT_PROFILE=throughput", "SHUNT_PROFILE=efficient",
					 "SHUNT_RING_SIZE=64K"),
			 [](const auto &setting) {
				 return std::string(strchr(setting.param, '=') + 1);
			 });

TEST_F(Flow, SignalsDoNotShortenAWriteThatTheKernelWouldHold)
{
	const size_t size = std::min(2 * MiB, kernel_capacity() * 3 / 4);
	const itimerval often = { { 0, 500 }, { 0, 500 } }, never = {};
	struct sigaction action = {};

	action.sa_handler = [](int) {};
	MUST(sigaction(SIGALRM, &action, nullptr));
	net_set_timeout(client.fd, SO_SNDTIMEO, 1);
	MUST(setitimer(ITIMER_REAL, &often, nullptr));
	EXPECT_EQ(outcome(end_try_send(&client, size, 0)), long(size));
	MUST(setitimer(ITIMER_REAL, &never, nullptr));
}

using ShmFlowRemote = Remote;

TEST_F(ShmFlowRemote, WriterThatNeverRunsDryIsRefusedInTheEnd)
{
	case_restart_with("SHUNT_STREAM_STALL=10s", "SHUNT_RING_SIZE=256K", nullptr);
	start_peer([&](end &other) {
		while (end_try_receive(&other, 128 * KiB, 0) > 0)
			usleep(2000);
	});
	EXPECT_LT(send_until_refused(own, 64 * KiB, 64 * MiB), 64 * MiB);
	EXPECT_EQ(status_of(own.fd).send_path, test_path());
	end_close(&own);
}

TEST(ShmFlow, ReaderThatIsBehindAFullKernelGetsNoSecondHelping)
{
	end client, server;
	size_t backlog;

	case_restart_with("SHUNT_STREAM_STALL=200ms", nullptr);
	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
	end_fill(&client);
	/* Once the ring is read it opens again, behind all that the kernel holds. */
	do {
		end_receive(&server, 64 * KiB);
		backlog = end_unread(&server);
		end_try_send(&client, 1, MSG_DONTWAIT);
	} while (status_of(client.fd).send_path != test_path());
	end_receive(&server, backlog / 2);
	EXPECT_LT(send_until_refused(client, 64 * KiB, 64 * MiB), 64 * MiB);
	EXPECT_EQ(status_of(client.fd).send_path, test_path());
}

TEST_F(Flow, FullSocketIsUnwritableUntilThePeerReads)
{
	const size_t size = end_fill(&client);

	EXPECT_EQ(net_readiness(client.fd), 0);
	end_send(&server, 10);
	end_receive(&client, 10);

	const Thread waiter([&] { EXPECT_EQ(net_await(client.fd, POLLOUT), POLLOUT); });

	waiter.await_blocked();
	end_receive(&server, size);
}

TEST_F(Flow, WritableMeansThatASendSucceeds)
{
	uint64_t random = 1;

	for (size_t round = 0; round < test_scaled(3000); round++) {
		if (net_readiness(client.fd) & POLLOUT)
			ASSERT_GT(end_try_send(&client, random_size(&random, 128 * KiB),
					       MSG_DONTWAIT),
				  0);
		else if (end_unread(&server))
			end_receive(&server, random_size(&random, end_unread(&server)));
	}
}

TEST_F(Flow, PollersForEachDirectionWakeSeparately)
{
	const size_t size = end_fill(&client);
	Thread reader([&] { EXPECT_EQ(net_await(client.fd, POLLIN), POLLIN); });
	const Thread writer([&] { EXPECT_EQ(net_await(client.fd, POLLOUT), POLLOUT); });

	reader.await_blocked();
	writer.await_blocked();
	end_send(&server, 1);
	reader.join();
	writer.await_blocked();
	end_receive(&server, size);
}

TEST_F(Flow, EverySizeSurvivesTheRingsWrap)
{
	const traffic before = traffic_of(client.fd);

	/* One byte always stays unread, so that the ring never starts afresh. */
	end_send(&client, 1);
	for (size_t size = 1; size < 4200; size += 1 + 4200 / test_scaled(8400)) {
		end_send(&client, size);
		end_receive(&server, size);
	}
	traffic_check_path(client.fd, &before);
}

TEST_F(FlowRemote, BulkTransferGoesFast)
{
	const size_t size = test_scaled(128 * MiB);

	/* On a loaded machine the reader could be away for long enough to seal the ring. */
	case_restart_with("SHUNT_STREAM_STALL=10s", nullptr);
	start_peer([&](end &other) { end_send_fast(&other, size); });
	end_receive_to_eof(&own);
	EXPECT_EQ(own.in->read, size);
}

TEST_F(FlowRemote, StoppedPeerBlocksNothing)
{
	start_peer([&](end &other) {
		stage_reach(steps, 1);
		end_receive_to_eof(&other);
	});
	stage_await(steps, 1);
	child_stop(peer);
	end_send_fast(&own, 1000);
	end_fill(&own);
	MUST(shutdown(own.fd, SHUT_WR));
	end_close(&own);
	MUST(kill(peer, SIGCONT));
}

TEST_F(FlowRemote, StoppedAndContinuedReaderGoesOnWaiting)
{
	start_peer([&](end &other) {
		stage_reach(steps, 1);
		EXPECT_EQ(outcome(end_try_receive(&other, 10, 0)), 10);
	});
	stage_await(steps, 1);
	AWAIT(task_is_asleep(peer));
	child_stop(peer);
	MUST(kill(peer, SIGCONT));
	AWAIT(task_is_asleep(peer));
	end_send_fast(&own, 10);
}
} // namespace

/* sendfile and splice: offsets, short transfers and errors. */
#include <sys/mman.h>
#include <sys/sendfile.h>

#include <atomic>

#include "harness/cases.h"

namespace
{
class Sendfile : public Fast
{
protected:
	/* A file with the client's next bytes, after `lead` others. */
	int file_of(size_t size, off_t lead = 0)
	{
		const int file = MUST(memfd_create("payload", 0));
		std::vector<char> data(size);

		end_prepare(&client, data.data(), size);
		CHECK_EQ(pwrite(file, data.data(), size, lead), size);
		return file;
	}
};

TEST_F(Sendfile, MovesTheGivenOffsetAndNotTheFilePosition)
{
	const int file = file_of(3000, 500);
	const traffic before = traffic_of(client.fd);
	off_t offset = 500;

	EXPECT_EQ(sendfile(client.fd, file, &offset, 1000), 1000);
	EXPECT_EQ(offset, 1500);
	EXPECT_EQ(lseek(file, 0, SEEK_CUR), 0);
	MUST(lseek(file, 1500, SEEK_SET));
	EXPECT_EQ(sendfile(client.fd, file, nullptr, MiB), 2000);
	EXPECT_EQ(lseek(file, 0, SEEK_CUR), 3500);
	EXPECT_EQ(sendfile(client.fd, file, nullptr, MiB), 0);
	EXPECT_EQ(sendfile(client.fd, file, &offset, 0), 0);
	traffic_check_sent(client.fd, &before, 3000);
	end_receive(&server, 3000);
}

TEST_F(Sendfile, RefusesWhatTheKernelRefuses)
{
	const int file = file_of(100);
	int ends[2];
	off_t offset = -1;

	MUST(pipe(ends));
	ASSERT_EQ(write(ends[1], "x", 1), 1);
	EXPECT_EQ(outcome(sendfile(client.fd, file, &offset, 1)), -EINVAL);
	EXPECT_EQ(outcome(sendfile(client.fd, 999, nullptr, 1)), -EBADF);
	EXPECT_EQ(outcome(sendfile(client.fd, ends[1], nullptr, 1)), -EBADF);
	EXPECT_EQ(outcome(sendfile(client.fd, ends[0], nullptr, 1)), -EINVAL);
	EXPECT_EQ(outcome(sendfile(client.fd, open("/", O_RDONLY), nullptr, 1)), -EINVAL);
	offset = 0;
	EXPECT_EQ(outcome(sendfile(client.fd, ends[0], &offset, 1)), -ESPIPE);
	ends_make_fast(&client, &server);
}

TEST_F(Sendfile, BlocksUntilALargeFileIsSent)
{
	const size_t size = test_scaled(32 * MiB);
	const int file = file_of(size);
	const Thread reader([&] { end_receive(&server, size); });

	EXPECT_EQ(sendfile(client.fd, file, nullptr, size), (long)size);
}

TEST_F(Sendfile, ResumesAfterShortNonBlockingTransfers)
{
	const size_t size = test_scaled(32 * MiB);
	const int file = file_of(size);

	net_set_blocking(client.fd, false);
	for (size_t sent = 0; sent < size;) {
		const long result = outcome(sendfile(client.fd, file, nullptr, size));

		if (result == -EAGAIN) {
			end_receive(&server, sent - server.in->read);
			net_await(client.fd, POLLOUT);
		} else {
			ASSERT_GT(result, 0);
			sent += (size_t)result;
		}
		ASSERT_EQ(lseek(file, 0, SEEK_CUR), (long)sent);
	}
	end_receive(&server, size - server.in->read);
}

class Splice : public Fast
{
protected:
	void SetUp() override
	{
		Fast::SetUp();
		MUST(pipe(ends));
	}

	long to_pipe(size_t size, unsigned int flags = 0)
	{
		return outcome(splice(server.fd, nullptr, ends[1], nullptr, size, flags));
	}

	void fill_pipe() const
	{
		static const char block[4096] = {};

		net_set_blocking(ends[1], false);
		while (write(ends[1], block, sizeof(block)) > 0)
			continue;
		net_set_blocking(ends[1], true);
	}

	int ends[2]{};
};

TEST_F(Splice, BlocksUntilBytesArriveAndThenSeesTheEnd)
{
	char data[100];
	Thread reader([&] { EXPECT_EQ(to_pipe(4096), 100); });

	reader.await_blocked();
	end_send(&client, 100);
	reader.join();
	ASSERT_EQ(read(ends[0], data, sizeof(data)), 100);
	end_received(&server, data, 100);
	end_close(&client);
	EXPECT_EQ(to_pipe(4096), 0);
}

TEST_F(Splice, IntoAFullPipeEndsAtASignalUnlessThatRestartsIt)
{
	static std::atomic<int> signals;
	struct sigaction action = {};

	fill_pipe();
	end_deliver(&client, &server, 100);
	action.sa_handler = [](int) { signals++; };
	MUST(sigaction(SIGUSR1, &action, nullptr));
	action.sa_flags = SA_RESTART;
	MUST(sigaction(SIGUSR2, &action, nullptr));
	Thread reader([&] { EXPECT_EQ(to_pipe(100), -EINTR); });

	for (const int number : { SIGUSR2, SIGUSR1 }) {
		const int before = signals;

		reader.await_blocked();
		CHECK_EQ(pthread_kill(reader.handle, number), 0);
		AWAIT(signals > before);
	}
	reader.join();
	end_receive(&server, 100);
}

TEST_F(Splice, LosesNothingWhenThePipeIsFullOrBroken)
{
	signal(SIGPIPE, SIG_IGN);
	fill_pipe();
	end_deliver(&client, &server, 100);
	EXPECT_EQ(to_pipe(100, SPLICE_F_NONBLOCK), -EAGAIN);
	close(ends[0]);
	EXPECT_EQ(to_pipe(100), -EPIPE);
	end_receive(&server, 100);
}

TEST_F(Splice, RefusesATargetThatIsNoPipe)
{
	const int file = MUST(memfd_create("target", 0));
	off64_t offset = 0;

	end_deliver(&client, &server, 100);
	EXPECT_EQ(outcome(splice(server.fd, nullptr, file, nullptr, 100, 0)), -EINVAL);
	EXPECT_EQ(outcome(splice(server.fd, nullptr, ends[1], &offset, 100, 0)), -ESPIPE);
	EXPECT_EQ(to_pipe(0), 0);
	end_receive(&server, 100);
}

TEST_F(Splice, ProxiesAStreamBetweenTwoConnections)
{
	const size_t size = test_scaled(4 * MiB);
	end near, far;

	ends_connect(&near, &far);
	ends_make_fast(&near, &far);
	far.in = server.in;

	const Thread writer([&] {
		end_send(&client, size);
		end_close(&client);
	});
	const Thread reader([&] { end_receive_to_eof(&far); });

	for (long held; (held = MUST(to_pipe(64 * KiB)));)
		while (held)
			held -= MUST(splice(ends[0], nullptr, near.fd, nullptr, (size_t)held, 0));
	end_close(&near);
}

TEST_F(Sendfile, FollowsTheRingsBytesWhileSendingIsOnTheKernel)
{
	end_deliver(&client, &server, 100);
	/* Urgent data keeps this direction there, while the other stays on its ring. */
	ASSERT_EQ(send(client.fd, "!", 1, MSG_OOB), 1);
	end_receive(&server, 100);
	for (const bool blocking : { true, false }) {
		const int file = file_of(3000);

		net_set_blocking(client.fd, blocking);
		EXPECT_EQ(sendfile(client.fd, file, nullptr, MiB), 3000);
		EXPECT_EQ(lseek(file, 0, SEEK_CUR), 3000);
		end_sent(&client, 3000);
		end_receive(&server, 3000);
	}
}
} // namespace

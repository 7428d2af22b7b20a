/* A direction goes fast only once Shunt has seen how the program uses it. */
#include "harness/cases.h"

namespace
{
constexpr int ROUNDS = 300;

/* Both ends are busy in the other direction, so that they have a link. */
class Evidence : public testing::Test
{
protected:
	void SetUp() override
	{
		ends_connect(&client, &server);
	}

	void answer()
	{
		end_send(&server, 1);
		end_receive(&client, 1);
	}

	void play(const std::function<void()> &round)
	{
		for (int i = 0; i < ROUNDS || status_of(server.fd).send_path != test_path(); i++) {
			round();
			ASSERT_FALSE(HasFailure());
			answer();
		}
		round();
	}

	void write_unseen()
	{
		char byte;

		end_prepare(&client, &byte, 1);
		CHECK_EQ(KERNEL_CALL(SYS_write, client.fd, &byte, 1), 1);
		end_sent(&client, 1);
	}

	void await_unseen() const
	{
		pollfd entry = { server.fd, POLLIN, 0 };
		timespec limit = { 5, 0 };

		ASSERT_EQ(KERNEL_CALL(SYS_ppoll, &entry, 1, &limit, nullptr, 8), 1);
	}

	end client{}, server{};
};

TEST_F(Evidence, WritesKeepTheirPlaceAmongOthers)
{
	play([&] {
		for (int i = 0; i < 3; i++) {
			write_unseen();
			end_send(&client, 1);
		}
		end_receive(&server, 6);
	});
	EXPECT_EQ(traffic_of(client.fd).fast_sent, 0U);
}

TEST_F(Evidence, ReadsFindTheirBytes)
{
	play([&] {
		char byte;

		end_send(&client, 2);
		await_unseen();
		ASSERT_EQ(KERNEL_CALL(SYS_recvfrom, server.fd, &byte, 1, MSG_DONTWAIT), 1);
		end_received(&server, &byte, 1);
		end_receive(&server, 1);
	});
}

TEST_F(Evidence, WaitsHearOfEveryByte)
{
	net_set_blocking(server.fd, false);
	play([&] {
		EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
		end_send(&client, 1);
		await_unseen();
		EXPECT_EQ(end_try_receive(&server, 1, 0), 1);
	});
}

TEST_F(Evidence, AReaderThatNeverWaitsSaysSo)
{
	AWAIT(([&] {
		end_send(&client, 1);
		await_unseen();
		EXPECT_EQ(end_try_receive(&server, 1, MSG_DONTWAIT), 1);
		return !test_has_shunt() || !strcmp(status_of(server.fd).reason, "unknown_wait");
	}()));
	EXPECT_EQ(traffic_of(server.fd).fast_received, 0U);
}

TEST_F(Evidence, AReaderThatPollsWithItsReadsGoesFast)
{
	AWAIT(([&] {
		for (int i = 0; i < 10; i++)
			EXPECT_EQ(outcome(end_try_receive(&server, 1, MSG_DONTWAIT)), -EAGAIN);
		end_send(&client, 1);
		while (end_try_receive(&server, 1, MSG_DONTWAIT) != 1)
			continue;
		return status_of(server.fd).receive_path == test_path();
	}()));
}
} // namespace

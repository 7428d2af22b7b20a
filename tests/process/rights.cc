/* Sockets that travel in SCM_RIGHTS messages. */
#include <sys/file.h>
#include <sys/mman.h>

#include "harness/cases.h"

namespace
{
class Rights : public Fast
{
protected:
	void SetUp() override
	{
		MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
		Fast::SetUp();
	}

	/* With bytes unread, this is a stand-in. */
	end borrow()
	{
		net_send_descriptor(channel[0], server.fd);
		return { net_receive_descriptor(channel[1]), server.in, server.out };
	}

	int channel[2]{};
};

TEST_F(Rights, EachReceiverFindsAllThatHadArrived)
{
	end_deliver(&client, &server, 100000);
	for (int left = 100000; left > 99997; left--) {
		const end copy = borrow();

		EXPECT_EQ(net_count(copy.fd, FIONREAD), left);
		end_receive(&copy, 1);
	}
	end_receive(&server, 99997);
}

TEST_F(Rights, ReceiverThatDoesNotReadSeesLaterBytes)
{
	end_deliver(&client, &server, 5);

	const end copy = borrow();

	AWAIT(net_count(copy.fd, FIONREAD) == 5);
	end_send(&client, 2);
	AWAIT(net_count(copy.fd, FIONREAD) == 7);
	end_receive(&copy, 3);
	end_receive(&server, 4);
}

TEST_F(Rights, SenderIsNotReadableOnceTheReceiverHasReadAll)
{
	end_deliver(&client, &server, 4);

	const end copy = borrow();

	end_receive(&copy, 4);
	EXPECT_FALSE(net_readiness(server.fd) & POLLIN);
}

TEST_F(Rights, ShutdownByTheReceiverEndsTheSendersInput)
{
	end_deliver(&client, &server, 10);

	const end copy = borrow();

	end_receive(&copy, 4);
	MUST(shutdown(copy.fd, SHUT_RDWR));
	close(copy.fd);
	end_receive_to_eof(&client);
	end_receive_to_eof(&server);
}

TEST_F(Rights, LockOnAMappedFileEndsWithTheMapping)
{
	const int file = MUST(open(testing::TempDir().c_str(), O_TMPFILE | O_RDWR, 0600));
	const int again = MUST(open(("/proc/self/fd/" + std::to_string(file)).c_str(), O_RDONLY));

	MUST(flock(file, LOCK_EX));

	void *memory = mmap(nullptr, 1, PROT_READ, MAP_SHARED, file, 0);

	ASSERT_NE(memory, MAP_FAILED);
	close(file);
	end_deliver(&client, &server, 10);
	borrow();
	munmap(memory, 1);
	EXPECT_EQ(flock(again, LOCK_EX | LOCK_NB), 0);
}

TEST_F(Rights, SocketSentToThisProcessIsOneWithTheOriginal)
{
	end_deliver(&client, &server, 1000);
	net_send_descriptor(channel[0], server.fd);

	const end copy = { net_receive_descriptor(channel[1]), server.in, server.out };

	for (int round = 0; round < 50; round++) {
		end_receive(&copy, 100);
		end_receive(&server, 100);
		end_send(&copy, 10);
		end_send(&server, 10);
		end_receive(&client, 20);
		end_send(&client, 200);
	}
}

TEST_F(Rights, SocketSurvivesInFlightWithUnreadBytes)
{
	end_deliver(&client, &server, 1000);
	net_send_descriptor(channel[0], server.fd);
	end_close(&server);
	end_send(&client, 100);
	MUST(shutdown(client.fd, SHUT_WR));
	server.fd = net_receive_descriptor(channel[1]);
	end_receive_to_eof(&server);
	end_send(&server, 100);
	end_close(&server);
	end_receive_to_eof(&client);
}

/* As a cluster's primary hands connections to its workers. */
TEST_F(Rights, ReceiverTurnsFastOnceTheSenderHasClosed)
{
	MUST(fcntl(client.fd, F_SETFD, FD_CLOEXEC));
	MUST(fcntl(server.fd, F_SETFD, FD_CLOEXEC));

	const pid_t worker = peer_start(PEER_SHUNT, "take %d follow", channel[1]);

	net_send_descriptor(channel[0], server.fd);
	end_close(&server);
	end_make_fast(&client, true);
	EXPECT_EQ(child_wait(worker), 0);
}
} // namespace

/* Flags and arguments of the send and recv families. */
#include <sys/mman.h>
#include <sys/uio.h>

#include <climits>

#include "harness/cases.h"

namespace
{
using Calls = Fast;

msghdr message_of(iovec *parts, size_t count)
{
	msghdr message{};

	message.msg_iov = parts;
	message.msg_iovlen = count;
	return message;
}

TEST_F(Calls, ReadJoinsWritesAndStopsAtWhatIsThere)
{
	for (int i = 0; i < 3; i++)
		end_deliver(&client, &server, 100);
	EXPECT_EQ(end_try_receive(&server, 250, 0), 250);
	EXPECT_EQ(end_try_receive(&server, 250, 0), 50);
	EXPECT_EQ(outcome(end_try_receive(&server, 250, MSG_DONTWAIT)), -EAGAIN);
}

TEST_F(Calls, EmptyTransfersChangeNothing)
{
	char byte = 0;

	EXPECT_EQ(outcome(write(client.fd, &byte, 0)), 0);
	EXPECT_EQ(outcome(send(client.fd, nullptr, 0, 0)), 0);
	EXPECT_EQ(outcome(writev(client.fd, nullptr, 0)), 0);
	EXPECT_EQ(net_readiness(server.fd), POLLOUT);
	EXPECT_EQ(outcome(read(server.fd, &byte, 0)), 0);
	EXPECT_EQ(outcome(readv(server.fd, nullptr, 0)), 0);
	EXPECT_EQ(outcome(recv(server.fd, &byte, 0, MSG_DONTWAIT)), -EAGAIN);
	end_deliver(&client, &server, 10);
	EXPECT_EQ(outcome(recv(server.fd, &byte, 0, 0)), 0);
	end_receive(&server, 10);
	ends_check_fast(&client, &server);
}

TEST_F(Calls, EmptyRecvWaitsForData)
{
	char byte;
	const Thread reader([&] { EXPECT_EQ(outcome(recv(server.fd, &byte, 0, 0)), 0); });

	reader.await_blocked();
	end_send_fast(&client, 1);
}

TEST_F(Calls, PeekLeavesTheBytes)
{
	EXPECT_EQ(outcome(end_try_receive(&server, 10, MSG_PEEK | MSG_DONTWAIT)), -EAGAIN);
	end_deliver(&client, &server, 100);
	EXPECT_EQ(end_try_receive(&server, 60, MSG_PEEK), 60);
	EXPECT_EQ(end_try_receive(&server, 200, MSG_PEEK), 100);
	EXPECT_EQ(net_count(server.fd, FIONREAD), 100);
	end_receive(&server, 30);
	EXPECT_EQ(end_try_receive(&server, 200, MSG_PEEK), 70);
	end_receive(&server, 70);
	ends_check_fast(&client, &server);
}

TEST_F(Calls, PeekAndReadSeeAcrossASeal)
{
	end_deliver(&client, &server, 100);
	MUST(shunt_seal(client.fd));
	end_send(&client, 50);
	AWAIT(net_count(server.fd, FIONREAD) == 150);
	EXPECT_EQ(end_try_receive(&server, 200, MSG_PEEK), 150);
	EXPECT_EQ(end_try_receive(&server, 200, 0), 150);
}

TEST_F(Calls, PeekWithWaitallWaitsForTheWholeSize)
{
	end_deliver(&client, &server, 40);

	Thread reader(
		[&] { EXPECT_EQ(end_try_receive(&server, 100, MSG_PEEK | MSG_WAITALL), 100); });

	reader.await_blocked();
	end_send_fast(&client, 70);
	reader.join();
	end_receive(&server, 110);
}

TEST_F(Calls, WaitallGathersPiecesAcrossASeal)
{
	const Thread reader([&] { EXPECT_EQ(end_try_receive(&server, 300, MSG_WAITALL), 300); });

	end_send_fast(&client, 100);
	reader.await_blocked();
	MUST(shunt_seal(client.fd));
	end_send(&client, 100);
	reader.await_blocked();
	end_send(&client, 200);
}

TEST_F(Calls, WaitallTakesMoreThanAnyBufferHolds)
{
	const size_t size = test_scaled(32 * MiB);
	const Thread writer([&] { EXPECT_EQ(end_try_send(&client, size, 0), (long)size); });

	EXPECT_EQ(end_try_receive(&server, size, MSG_WAITALL), (long)size);
}

TEST_F(Calls, WaitallReturnsLessAtTheEndOrWithoutBlocking)
{
	end_deliver(&client, &server, 100);
	EXPECT_EQ(end_try_receive(&server, 300, MSG_WAITALL | MSG_DONTWAIT), 100);
	end_send_fast(&client, 100);
	end_close(&client);
	EXPECT_EQ(end_try_receive(&server, 300, MSG_WAITALL | MSG_PEEK), 100);
	EXPECT_EQ(end_try_receive(&server, 300, MSG_WAITALL), 100);
	EXPECT_EQ(end_try_receive(&server, 300, MSG_WAITALL), 0);
}

TEST_F(Calls, TruncDiscardsWithoutTouchingTheBuffer)
{
	char data[8] = "intact";

	end_deliver(&client, &server, 100);
	EXPECT_EQ(recv(server.fd, data, 6, MSG_TRUNC), 6);
	EXPECT_STREQ(data, "intact");
	EXPECT_EQ(recv(server.fd, nullptr, 1000, MSG_TRUNC | MSG_PEEK), 94);
	EXPECT_EQ(recv(server.fd, nullptr, 44, MSG_TRUNC), 44);
	server.in->read += 50;
	EXPECT_EQ(end_try_receive(&server, 100, 0), 50);
}

TEST_F(Calls, MoreAndEorLoseNothingAndStayFast)
{
	const traffic before = traffic_of(client.fd);

	EXPECT_EQ(end_try_send(&client, 10, MSG_MORE), 10);
	EXPECT_EQ(end_try_send(&client, 10, MSG_NOSIGNAL | MSG_DONTWAIT), 10);
	EXPECT_EQ(end_try_send(&client, 10, MSG_MORE), 10);
	traffic_check_sent(client.fd, &before, 30);
	EXPECT_EQ(end_try_send(&client, 10, MSG_EOR), 10);
	end_receive(&server, 40);
}

TEST_F(Calls, ReceiversReportNoAddressControlOrFlags)
{
	char data[10], control[64];
	iovec part = { data, sizeof(data) };
	msghdr message = message_of(&part, 1);
	net_address from = { {}, sizeof(from.storage) };

	end_deliver(&client, &server, 100);
	EXPECT_EQ(recvfrom(server.fd, data, sizeof(data), 0, &from.any, &from.size), 10);
	EXPECT_EQ(from.size, 0U);
	message.msg_name = &from.storage;
	message.msg_namelen = sizeof(from.storage);
	message.msg_control = control;
	message.msg_controllen = sizeof(control);
	message.msg_flags = -1;
	EXPECT_EQ(recvmsg(server.fd, &message, 0), 10);
	EXPECT_EQ(message.msg_namelen, 0U);
	EXPECT_EQ(message.msg_controllen, 0U);
	EXPECT_EQ(message.msg_flags, 0);
}

TEST_F(Calls, ErrorQueueHoldsNoStreamBytes)
{
	end_deliver(&client, &server, 100);
	EXPECT_EQ(outcome(end_try_receive(&server, 10, MSG_ERRQUEUE)), -EAGAIN);
	end_receive(&server, 100);
}

TEST_F(Calls, VectorsMayBeAsLongAsTheLimitAndNoLonger)
{
	static char data[IOV_MAX + 1];
	static iovec parts[IOV_MAX + 1];
	msghdr message = message_of(parts, IOV_MAX + 1);
	const volatile int negative = -1;

	for (size_t i = 0; i <= IOV_MAX; i++)
		parts[i] = { &data[i], 1 };
	end_prepare(&client, data, IOV_MAX);
	EXPECT_EQ(outcome(writev(client.fd, parts, IOV_MAX)), IOV_MAX);
	EXPECT_EQ(outcome(writev(client.fd, parts, IOV_MAX + 1)), -EINVAL);
	EXPECT_EQ(outcome(writev(client.fd, parts, negative)), -EINVAL);
	EXPECT_EQ(outcome(sendmsg(client.fd, &message, 0)), -EMSGSIZE);
	AWAIT(net_count(server.fd, FIONREAD) == IOV_MAX);
	memset(data, 0, sizeof(data));
	EXPECT_EQ(outcome(readv(server.fd, parts, IOV_MAX + 1)), -EINVAL);
	EXPECT_EQ(outcome(recvmsg(server.fd, &message, 0)), -EMSGSIZE);
	EXPECT_EQ(outcome(readv(server.fd, parts, IOV_MAX)), IOV_MAX);
	end_received(&server, data, IOV_MAX);
}

TEST_F(Calls, VectorsWithANegativeLengthAreRefused)
{
	char data[10] = {};
	iovec parts[2] = { { data, sizeof(data) }, { data, SIZE_MAX } };

	end_deliver(&client, &server, 100);
	EXPECT_EQ(outcome(writev(server.fd, parts, 2)), -EINVAL);
	EXPECT_EQ(outcome(readv(server.fd, parts, 2)), -EINVAL);
	end_receive(&server, 100);
	EXPECT_EQ(net_count(client.fd, FIONREAD), 0);
}

TEST_F(Calls, NullPointersGiveEfault)
{
	void *volatile null = nullptr;

	end_deliver(&client, &server, 100);
	EXPECT_EQ(outcome(recv(server.fd, null, 10, 0)), -EFAULT);
	EXPECT_EQ(outcome(readv(server.fd, (iovec *)null, 1)), -EFAULT);
	EXPECT_EQ(outcome(recvmsg(server.fd, (msghdr *)null, 0)), -EFAULT);
	EXPECT_EQ(outcome(recvmmsg(server.fd, (mmsghdr *)null, 1, 0, nullptr)), -EFAULT);
	EXPECT_EQ(outcome(ioctl(server.fd, FIONREAD, null)), -EFAULT);
	EXPECT_EQ(outcome(send(server.fd, null, 10, 0)), -EFAULT);
	EXPECT_EQ(outcome(writev(server.fd, (iovec *)null, 1)), -EFAULT);
	EXPECT_EQ(outcome(sendmsg(server.fd, (msghdr *)null, 0)), -EFAULT);
	EXPECT_EQ(outcome(sendmmsg(server.fd, (mmsghdr *)null, 1, 0)), -EFAULT);
	end_receive(&server, 100);
}

TEST_F(Calls, RecvmmsgStopsWhenNothingIsLeft)
{
	char data[3][40];
	iovec parts[3];
	mmsghdr batch[3] = {};

	for (size_t i = 0; i < 3; i++) {
		parts[i] = { data[i], sizeof(data[i]) };
		batch[i].msg_hdr = message_of(&parts[i], 1);
	}
	EXPECT_EQ(outcome(recvmmsg(server.fd, batch, 3, MSG_DONTWAIT, nullptr)), -EAGAIN);
	end_deliver(&client, &server, 50);
	EXPECT_EQ(outcome(recvmmsg(server.fd, batch, 3, MSG_WAITFORONE, nullptr)), 2);
	EXPECT_EQ(batch[0].msg_len, 40U);
	EXPECT_EQ(batch[1].msg_len, 10U);
	end_received(&server, data, 50);
	end_close(&client);
	EXPECT_EQ(outcome(recvmmsg(server.fd, batch, 3, 0, nullptr)), 3);
	EXPECT_EQ(batch[0].msg_len + batch[1].msg_len + batch[2].msg_len, 0U);
}

TEST_F(Calls, NonBlockingModeFollowsEveryWayToSetIt)
{
	const int copy = MUST(dup(server.fd));
	int on = 1, off = 0;
	const std::function<void()> setters[] = {
		[&] { MUST(fcntl(server.fd, F_SETFL, O_NONBLOCK)); },
		[&] { MUST(fcntl64(copy, F_SETFL, O_NONBLOCK)); },
		[&] { MUST(ioctl(copy, FIONBIO, &on)); },
		[&] { MUST(syscall(SYS_fcntl, server.fd, F_SETFL, O_NONBLOCK)); },
		[&] { MUST(syscall(SYS_ioctl, server.fd, FIONBIO, &on)); },
	};

	for (const auto &set : setters) {
		set();
		EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -EAGAIN);
		MUST(ioctl(server.fd, FIONBIO, &off));

		const Thread reader([&] { EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), 1); });

		reader.await_blocked();
		end_send_fast(&client, 1);
	}
}

class Urgent : public Fast
{
protected:
	/* Sends 100 bytes, an urgent '!', and 50 more. */
	void send_around_a_mark()
	{
		end_send_fast(&client, 100);
		ASSERT_EQ(send(client.fd, "!", 1, MSG_OOB), 1);
		end_send(&client, 50);
		EXPECT_EQ(net_await(server.fd, POLLPRI), POLLPRI);
	}

	char byte = 0;
};

TEST_F(Urgent, NoneIsPendingAtFirst)
{
	end_deliver(&client, &server, 100);
	EXPECT_EQ(outcome(recv(server.fd, &byte, 1, MSG_OOB)), -EINVAL);
	EXPECT_EQ(sockatmark(server.fd), 0);
	end_receive(&server, 100);
}

TEST_F(Urgent, ByteComesOutOfBandAndReadsStopAtTheMark)
{
	send_around_a_mark();
	EXPECT_EQ(sockatmark(server.fd), 0);
	EXPECT_EQ(net_count(server.fd, SIOCATMARK), 0);
	EXPECT_EQ(net_count(server.fd, FIONREAD), 100);
	EXPECT_EQ(outcome(recv(server.fd, &byte, 1, MSG_OOB)), 1);
	EXPECT_EQ(byte, '!');
	EXPECT_EQ(end_try_receive(&server, 1000, MSG_PEEK), 100);
	EXPECT_EQ(end_try_receive(&server, 1000, 0), 100);
	EXPECT_EQ(sockatmark(server.fd), 1);
	end_receive(&server, 50);
}

TEST_F(Urgent, ByteComesInlineOnRequest)
{
	net_set_option(server.fd, SOL_SOCKET, SO_OOBINLINE, 1);
	ends_make_fast(&client, &server);
	send_around_a_mark();
	EXPECT_EQ(end_try_receive(&server, 1000, 0), 100);
	EXPECT_EQ(recv(server.fd, &byte, 1, 0), 1);
	EXPECT_EQ(byte, '!');
	end_receive(&server, 50);
}

TEST_F(Urgent, SecondByteReplacesOneThatTheReaderHasReached)
{
	end_deliver(&client, &server, 100);
	end_receive(&server, 100);
	ASSERT_EQ(send(client.fd, "1", 1, MSG_OOB), 1);
	EXPECT_EQ(net_await(server.fd, POLLPRI), POLLPRI);
	ASSERT_EQ(send(client.fd, "2", 1, MSG_OOB), 1);
	AWAIT(recv(server.fd, &byte, 1, MSG_OOB | MSG_PEEK) == 1 && byte == '2');
	end_send(&client, 50);
	end_receive(&server, 50);
}

TEST_F(Urgent, LaterTrafficIsIntact)
{
	send_around_a_mark();
	end_receive(&server, 150);
	for (int round = 0; round < 100; round++) {
		end_send(&client, 100);
		end_send(&server, 100);
		end_receive(&server, 100);
		end_receive(&client, 100);
	}
}

TEST(UrgentEarly, ByteBeforeTheUpgradeDoesNotSkewTheStream)
{
	end client, server;

	ends_connect(&client, &server);
	ASSERT_EQ(send(client.fd, "!", 1, MSG_OOB), 1);
	for (int round = 0; round < 300; round++) {
		end_send(&client, 100);
		end_send(&client, 100);
		end_receive(&server, 200);
		end_send(&server, 10);
		end_receive(&client, 10);
	}
}

TEST_F(Calls, RecvfromReportsNoAddressWhenItPeeks)
{
	sockaddr_storage address{};
	socklen_t size = sizeof(address);
	char bytes[10];

	end_deliver(&client, &server, sizeof(bytes));
	EXPECT_EQ(recvfrom(server.fd, bytes, sizeof(bytes), MSG_PEEK,
			   reinterpret_cast<sockaddr *>(&address), &size),
		  10);
	EXPECT_EQ(size, 0U);
	end_receive(&server, sizeof(bytes));
}

TEST_F(Calls, RecvmmsgLooksAtItsTimeoutAfterEachMessage)
{
	char bytes[2][10];
	iovec parts[] = { { bytes[0], 10 }, { bytes[1], 10 } };
	mmsghdr messages[2] = {};
	timespec passed = {}, ample = { 1000, 0 };

	for (int i = 0; i < 2; i++) {
		messages[i].msg_hdr.msg_iov = &parts[i];
		messages[i].msg_hdr.msg_iovlen = 1;
	}
	end_deliver(&client, &server, 30);
	ASSERT_EQ(recvmmsg(server.fd, messages, 2, 0, &passed), 1);
	end_received(&server, bytes[0], 10);
	ASSERT_EQ(recvmmsg(server.fd, messages, 2, 0, &ample), 2);
	end_received(&server, bytes, 20);
	EXPECT_LE(ample.tv_sec, 1000);
	EXPECT_GT(ample.tv_sec, 0);
}

TEST_F(Calls, SendmmsgStopsAtTheFirstMessageThatFails)
{
	char bytes[10];
	iovec good = { bytes, sizeof(bytes) };
	mmsghdr messages[2] = {};

	messages[0].msg_hdr.msg_iov = messages[1].msg_hdr.msg_iov = &good;
	messages[0].msg_hdr.msg_iovlen = 1;
	messages[1].msg_hdr.msg_iovlen = IOV_MAX + 1;
	end_prepare(&client, bytes, sizeof(bytes));
	EXPECT_EQ(sendmmsg(client.fd, messages, 2, 0), 1);
	end_sent(&client, sizeof(bytes));
	EXPECT_EQ(outcome(sendmmsg(client.fd, messages + 1, 1, 0)), -EMSGSIZE);
	end_receive(&server, sizeof(bytes));
	ends_check_fast(&client, &server);
}

TEST_F(Calls, SendtoRefusesAnOverlongAddressAndSendsNothing)
{
	const sockaddr_storage addresses[2] = {};

	EXPECT_EQ(outcome(sendto(client.fd, "x", 1, 0,
				 reinterpret_cast<const sockaddr *>(addresses), sizeof(addresses))),
		  -EINVAL);
	ends_check_fast(&client, &server);
}
} // namespace

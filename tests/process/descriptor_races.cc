/* Descriptors that change while other threads use them. */
#include <sched.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <atomic>

#include "harness/cases.h"

namespace
{
using DescriptorsTakenFromShunt = Fast;

/* The sleeper has to wait for this CPU, and so wakes only when all the numbers have changed. */
TEST_F(DescriptorsTakenFromShunt, LeaveNoThreadAsleepOnThem)
{
	cpu_set_t one;
	int quiet[2];

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	MUST(sched_setaffinity(0, sizeof(one), &one));
	MUST(pipe(quiet));

	Thread reader([&] {
		const sched_param none = {};

		MUST(sched_setscheduler(0, SCHED_IDLE, &none));
		end_receive(&server, 1);
	});
	std::vector<int> hidden;
	rlimit limit{};

	reader.await_blocked();
	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	for (int fd = 0; fd < (int)std::min<rlim_t>(limit.rlim_cur, 8192); fd++)
		if (KERNEL_CALL(SYS_fcntl, fd, F_GETFD) >= 0 && fcntl(fd, F_GETFD) < 0)
			hidden.push_back(fd);
	if (hidden.empty() && test_has_shunt())
		case_skip("Shunt's descriptors lie above the limit");
	for (const int fd : hidden)
		MUST(dup2(quiet[0], fd));
	reader.await_blocked();
	end_send(&client, 1);
}

/* One thread changes descriptors without pause, while another uses them. */
class DescriptorsRace : public Fast
{
protected:
	void race(const std::function<void()> &change, const std::function<void()> &use,
		  uint64_t ms = 150)
	{
		std::atomic<bool> stop{ false };
		const Thread changer([&] {
			while (!stop)
				change();
		});

		for (const uint64_t until = time_now_ms() + ms;
		     time_now_ms() < until && !HasFailure();)
			use();
		stop = true;
	}

	void reconnect()
	{
		end_close(&client);
		end_close(&server);
		SetUp();
	}
};

TEST_F(DescriptorsRace, Dup2OfTheSameSocketChangesNothing)
{
	const int copy = MUST(dup(server.fd));

	race([&] { MUST(dup2(copy, server.fd)); },
	     [&] {
		     for (int i = 0; i < 50; i++)
			     end_send_fast(&server, 10);
		     end_receive(&client, 500);
	     });
}

TEST_F(DescriptorsRace, Dup3OfAnotherSocketSendsEachRecordToOneInOrder)
{
	end other_client, other_server;
	uint32_t next = 0, last[2] = {}, received = 0;

	ends_connect(&other_client, &other_server);
	ends_make_fast(&other_client, &other_server);

	const int number = MUST(dup(server.fd));

	race(
		[&] {
			MUST(dup3(other_server.fd, number, 0));
			MUST(dup3(server.fd, number, 0));
		},
		[&] {
			for (int i = 0; i < 50; i++)
				ASSERT_EQ(write(number, &++next, sizeof(next)), 4);
			for (uint32_t record; received < next;)
				for (const int which : { 0, 1 }) {
					if (recv(which ? client.fd : other_client.fd, &record, 4,
						 MSG_DONTWAIT) != 4)
						continue;
					ASSERT_GT(record, last[which]);
					last[which] = record;
					received++;
				}
		});
}

/* Only a connection's first copy meets an open ring, so there are many connections. */
TEST_F(DescriptorsRace, CopyThatComesAndGoesTakesBytesInOrderOrNone)
{
	for (size_t round = 0; round < test_scaled(100) && !HasFailure(); round++) {
		const end copy = { 100, server.in, server.out };

		race(
			[&] {
				CHECK_EQ(fcntl(server.fd, F_DUPFD, copy.fd), copy.fd);
				MUST(close(copy.fd));
			},
			[&] {
				for (int i = 0; i < 20; i++) {
					const long sent = outcome(end_try_send(&copy, 10, 0));

					ASSERT_TRUE(sent == 10 || sent == -EBADF) << sent;
					end_send(&server, 10);
				}
				end_receive(&client, end_unread(&client));
			},
			round ? 2 : 150);
		EXPECT_EQ(outcome(end_try_send(&copy, 10, 0)), -EBADF);
		reconnect();
	}
}

TEST_F(DescriptorsRace, Dup2ReplacesASocketThatIsBeingUsedForTheFirstTime)
{
	for (size_t round = 0; round < test_scaled(120); round++) {
		const int unseen = MUST(KERNEL_CALL(SYS_socket, AF_INET, SOCK_STREAM, 0));
		const end copy = { unseen, server.in, server.out };
		std::atomic<bool> started{ false };
		Thread user([&] {
			char byte;

			started = true;
			recv(copy.fd, &byte, 1, MSG_DONTWAIT);
		});

		while (!started)
			sched_yield();
		for (size_t delay = round % 40; delay; delay--)
			KERNEL_CALL(SYS_getppid);
		MUST(dup2(server.fd, copy.fd));
		user.join();
		end_send(&client, 10);
		ASSERT_EQ(net_await(copy.fd, POLLIN), POLLIN);
		ASSERT_EQ(end_try_receive(&copy, 10, MSG_DONTWAIT), 10);
		MUST(close(copy.fd));
		reconnect();
	}
}

/* A call that set out for the number's earlier file reaches the kernel after the dup2. */
using DescriptorsLateCall = Fast;

TEST_F(DescriptorsLateCall, WriteKeepsItsPlaceHoweverLate)
{
	const int number = MUST(open("/dev/null", O_WRONLY));
	char text[3] = "";
	Thread writer([&] {
		call_stop_at(SYS_writev);
		for (char letter : { 'a', 'b' }) {
			const iovec part = { &letter, 1 };

			EXPECT_EQ(writev(number, &part, 1), 1);
		}
	});

	call_await_stopped();
	MUST(dup2(MUST(open("/dev/null", O_WRONLY)), number));
	MUST(dup2(server.fd, number));
	for (int round = 0; round < 30; round++) {
		usleep(10000);
		ends_exchange(&client, &server);
	}
	call_resume();
	writer.join();
	ASSERT_EQ(recv(client.fd, text, 2, MSG_WAITALL), 2);
	EXPECT_STREQ(text, "ab");
}

TEST_F(DescriptorsLateCall, ReadGetsWhatWasUnread)
{
	const int number = MUST(open("/dev/null", O_RDONLY));
	Thread reader([&] {
		char bytes[10];
		const iovec part = { bytes, sizeof(bytes) };

		call_stop_at(SYS_readv);
		ASSERT_EQ(readv(number, &part, 1), 10);
		end_received(&server, bytes, 10);
	});

	call_await_stopped();
	end_deliver(&client, &server, 10);
	MUST(dup2(server.fd, number));
	end_send(&client, 10);
	call_resume();
	reader.join();
	end_receive(&server, 10);
	ends_exchange(&client, &server);
}

/* Such a dup2 with bytes unread leaves the program a stand-in for good. */
class DescriptorsStandIn : public Fast
{
protected:
	void replace()
	{
		const int number = MUST(open("/dev/null", O_WRONLY));
		stage *const steps = stage_new();
		const Thread other([&] { stage_await(steps, 1); });

		ASSERT_EQ(write(number, "", 1), 1);
		end_deliver(&client, &server, 100);
		MUST(dup2(server.fd, number));
		MUST(close(server.fd));
		server.fd = number;
		stage_reach(steps, 1);
		end_receive(&server, 100);
	}

	void set_linger(int on) const
	{
		const linger value = { on, 0 };

		MUST(setsockopt(server.fd, SOL_SOCKET, SO_LINGER, &value, sizeof(value)));
	}
};

TEST_F(DescriptorsStandIn, LaterConnectionDoesNotGetTheRelaysRing)
{
	end kept[2], later[2];

	/* That keeps the session, and has the next one's ring come from its pool. */
	ends_connect(&kept[0], &kept[1]);
	ends_make_fast(&kept[0], &kept[1]);
	replace();
	for (int round = 0; round < 10; round++, usleep(5000))
		ends_exchange(&client, &server);
	ends_connect(&later[0], &later[1]);
	ends_make_fast(&later[0], &later[1]);
	for (end *const pair : { &later[0], &later[1] })
		end_deliver(pair, pair == later ? &later[1] : &later[0], 100);
	ends_exchange(&client, &server);
	end_receive(&later[0], 100);
	end_receive(&later[1], 100);
	ends_check_fast(&later[0], &later[1]);
}

TEST_F(DescriptorsStandIn, ZeroLingerStillResets)
{
	set_linger(1);
	replace();
	end_close(&server);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -ECONNRESET);
}

TEST_F(DescriptorsStandIn, ZeroLingerCanBeTakenBack)
{
	set_linger(1);
	replace();
	set_linger(0);
	MUST(shutdown(client.fd, SHUT_WR));
	net_await(server.fd, POLLRDHUP);
	end_send(&server, 300 * KiB);
	end_close(&server);
	usleep(100000);
	end_receive(&client, 300 * KiB);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), 0);
}

TEST_F(DescriptorsStandIn, EarlierShutdownAndOptionsHold)
{
	net_set_option(server.fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	MUST(shutdown(server.fd, SHUT_WR));
	replace();
	EXPECT_EQ(outcome(send(server.fd, "", 1, MSG_NOSIGNAL)), -EPIPE);
	EXPECT_EQ(net_option(server.fd, SOL_SOCKET, SO_KEEPALIVE), 1);
}
} // namespace

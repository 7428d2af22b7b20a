/* The system refuses something at an awkward moment, and no byte may be lost for it. */
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "harness/cases.h"

namespace
{
void refuse(long call, int error)
{
	call_filter filter;

	call_filter_init(&filter, &call, 1, SECCOMP_RET_ERRNO | (uint32_t)error, SECCOMP_RET_ALLOW);
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
}

long send_descriptor(int channel, int fd)
{
	alignas(cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = {};
	const cmsghdr header = { CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
	iovec part = { &fd, 1 };
	const msghdr message = { nullptr, 0, &part, 1, control, sizeof(control), 0 };

	memcpy(control, &header, sizeof(header));
	memcpy(control + CMSG_LEN(0), &fd, sizeof(fd));
	return outcome(sendmsg(channel, &message, 0));
}

/* The server has bytes in its ring, so handing it on takes a relay. */
class ShmRelay : public Fast
{
protected:
	void SetUp() override
	{
		MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
		Fast::SetUp();
		port = net_port(server.fd);
		end_deliver(&client, &server, 1000);
	}

	void TearDown() override
	{
		EXPECT_EQ(net_port(server.fd), port);
		end_send(&client, 100);
		end_receive(&server, 1100);
		ends_exchange(&client, &server);
	}

	static long unless_plain(long with_shunt, long plain)
	{
		return test_has_shunt() ? with_shunt : plain;
	}

	int channel[2]{};
	uint16_t port = 0;
};

TEST_F(ShmRelay, WithoutDescriptorsFailsTheMessage)
{
	rlimit limit{};

	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	/* Room for none, one and two of the three that it takes. */
	for (int room = 0; room < 3; room++) {
		const int lowest = MUST(dup(channel[0]));
		const rlimit tight = { (rlim_t)(lowest + room), limit.rlim_max };

		close(lowest);
		MUST(setrlimit(RLIMIT_NOFILE, &tight));
		EXPECT_EQ(send_descriptor(channel[0], server.fd), unless_plain(-EMFILE, 1));
		MUST(setrlimit(RLIMIT_NOFILE, &limit));
		EXPECT_EQ(dup(channel[0]), lowest);
	}
}

TEST_F(ShmRelay, WithoutAProcessFailsTheMessage)
{
	refuse(SYS_clone, EAGAIN);
	EXPECT_EQ(send_descriptor(channel[0], server.fd), unless_plain(-EAGAIN, 1));
}

TEST_F(ShmRelay, WithoutAPortFailsEveryWayToStartAProgram)
{
	char *const arguments[] = { const_cast<char *>("true"), nullptr };
	pid_t child = -1;

	refuse(SYS_listen, EADDRINUSE);
	EXPECT_EQ(outcome(system("exit 0")), unless_plain(-EAGAIN, 0));
	EXPECT_EQ(posix_spawnp(&child, "true", nullptr, nullptr, arguments, environ),
		  unless_plain(EAGAIN, 0));
	EXPECT_EQ(popen("exit 0", "r") ? 0 : errno, unless_plain(EAGAIN, 0));
	EXPECT_EQ(outcome(execv("/nonexistent", arguments)), unless_plain(-EAGAIN, -ENOENT));
}

/* The server's socket has been through a message. On descriptor 0 it keeps its stand-in. */
class HandedOn : public Fast
{
protected:
	void SetUp() override
	{
		int channel[2];

		MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
		Fast::SetUp();
		end_deliver(&client, &server, 1000);
		net_send_descriptor(channel[0], server.fd);
		end_close(&server);
		close(STDIN_FILENO);
		server.fd = net_receive_descriptor(channel[1]);
		end_receive(&server, 1000);
	}

	static void reset(end *side)
	{
		const linger at_once = { 1, 0 };

		MUST(setsockopt(side->fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once)));
		end_close(side);
	}
};

TEST_F(HandedOn, GetsThePeersReset)
{
	reset(&client);
	EXPECT_EQ(outcome(end_try_receive(&server, 1, 0)), -ECONNRESET);
}

TEST_F(HandedOn, CanResetThePeer)
{
	reset(&server);
	EXPECT_EQ(outcome(end_try_receive(&client, 1, 0)), -ECONNRESET);
}

TEST_F(HandedOn, LosesNothingWhenEveryBufferIsFull)
{
	end_fill(&client);
	end_fill(&server);
	MUST(shutdown(client.fd, SHUT_WR));
	MUST(shutdown(server.fd, SHUT_WR));
	end_receive_to_eof(&server);
	end_receive_to_eof(&client);
}

using Refused = Fast;

TEST_F(Refused, FilterLeavesNewConnectionsFast)
{
	/* It would kill for every call, but for its last step, which is no instruction. */
	sock_filter code[] = { BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
			       BPF_STMT(0xffff, 0) };
	const sock_fprog program = { 2, code };

	end_deliver(&client, &server, 1000);
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	EXPECT_EQ(outcome(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)), -EINVAL);
	end_receive(&server, 1000);
	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
}

/* As before Linux 5.9. */
TEST_F(Refused, CloseRangeStillLetsClosefromEndASocket)
{
	const int high = MUST(dup2(server.fd, 100));

	end_close(&server);
	server.fd = high;
	refuse(SYS_close_range, ENOSYS);
	end_send_fast(&server, 100);
	EXPECT_EQ(outcome(close_range(100, ~0U, 0)), -ENOSYS);
	end_send_fast(&server, 100);
	closefrom(high);
	EXPECT_EQ(outcome(fcntl(high, F_GETFD)), -EBADF);
	end_receive_to_eof(&client);
	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
}
} // namespace

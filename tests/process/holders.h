/* A fast connection whose server end other processes get hold of. */
#pragma once

#include <sched.h>
#include <sys/wait.h>

#include "harness/cases.h"

/* Longer than any of the library's own periods. */
constexpr uint64_t LONG_MS = 1300, SHORT_MS = 60;

class Holders : public Fast
{
protected:
	void SetUp() override
	{
		MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel));
		Fast::SetUp();
		MUST(fcntl(client.fd, F_SETFD, FD_CLOEXEC));
	}

	void expect_kernel_for(uint64_t duration)
	{
		for (const uint64_t stop = time_now_ms() + duration; time_now_ms() < stop;) {
			ends_exchange(&client, &server);
			ASSERT_EQ(status_of(server.fd).send_path, SHUNT_PATH_KERNEL);
			usleep(1000);
		}
	}

	/* What a process without Shunt does. */
	static long pass_unseen(long call, int carrier, int fd)
	{
		alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
		char byte = 0;
		iovec part = { &byte, 1 };
		msghdr message = { nullptr, 0, &part, 1, control, sizeof(control), 0 };
		cmsghdr *const header = CMSG_FIRSTHDR(&message);

		header->cmsg_len = CMSG_LEN(sizeof(int));
		header->cmsg_level = SOL_SOCKET;
		header->cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(header), &fd, sizeof(fd));
		CHECK_EQ(KERNEL_CALL(call, carrier, &message, 0), 1);
		memcpy(&fd, CMSG_DATA(header), sizeof(fd));
		return fd;
	}

	/* Runs the body in a child that Shunt does not know of. */
	template <class Body> pid_t in_plain_child(Body body)
	{
		const auto child = static_cast<pid_t>(KERNEL_CALL(SYS_clone, SIGCHLD));

		if (child)
			return child;
		body();
		for (;;)
			KERNEL_CALL(SYS_ppoll, nullptr, 0, nullptr, nullptr, 8);
	}

	static void end_child(pid_t child)
	{
		MUST(kill(child, SIGKILL));
		EXPECT_EQ(child_wait(child), -SIGKILL);
	}

	/* On one processor the parent goes on first, so Shunt has had no time to act in the child.
	 */
	static pid_t fork_stopped(const std::function<void()> &body)
	{
		cpu_set_t one;

		CPU_ZERO(&one);
		CPU_SET(static_cast<size_t>(sched_getcpu()), &one);
		MUST(sched_setaffinity(0, sizeof(one), &one));

		const pid_t child = in_child(body);

		child_stop(child);
		return child;
	}

	int channel[2]{};
};

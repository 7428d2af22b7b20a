/* Programs that give up privileges keep running, and stay fast where they can. */
#include <grp.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "harness/cases.h"

namespace
{
constexpr uid_t USER = 12345;

void become_user()
{
	MUST(setgroups(0, nullptr));
	MUST(setgid(USER));
	MUST(setuid(USER));
}

void enter_empty_root()
{
	char folder[] = "/tmp/shunt-root-XXXXXX";

	CHECK(mkdtemp(folder));
	MUST(chdir(folder));
	MUST(rmdir(folder));
	MUST(chroot("."));
}

struct Change {
	const char *name;
	void (*make)();
};

class Privileges : public testing::TestWithParam<Change>
{
protected:
	void SetUp() override
	{
		process_require_root();
	}

	/* An empty root holds neither rdma-core nor the devices. */
	void check_path_after_change()
	{
		if (test_path() != SHUNT_PATH_RDMA || !access("/dev", F_OK)) {
			ends_make_fast(&client, &server);
			return;
		}
		while (strcmp(status_of(client.fd).reason, "no_rdma_library") != 0) {
			end_send(&client, 100);
			end_receive(&server, 100);
		}
	}

	end client{}, server{};
};

TEST_P(Privileges, ChangeLosesNothingAndTheConnectionTurnsFastAgain)
{
	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
	end_deliver(&client, &server, 1000);
	GetParam().make();
	end_send(&client, 1000);
	end_receive(&server, 2000);
	check_path_after_change();
}

TEST_P(Privileges, ConnectionMadeAfterTheChangeTurnsFast)
{
	GetParam().make();
	ends_connect(&client, &server);
	check_path_after_change();
}

const Change changes[] = {
	{ "setuid", become_user },
	{ "setuid_same", [] { MUST(setuid(0)); } },
	{ "seteuid_and_back", [] { MUST(seteuid(USER) | seteuid(0)); } },
	{ "setresuid", [] { MUST(setresgid(USER, USER, USER) | setresuid(USER, USER, USER)); } },
	{ "setreuid", [] { MUST(setregid(USER, USER) | setreuid(USER, USER)); } },
	{ "setgroups", [] { MUST(setgroups(0, nullptr)); } },
	/* Without /proc, this uid cannot be told from one that the namespace does not map. */
	{ "chroot_as_nobody",
	  [] {
		  enter_empty_root();
		  MUST(setuid(65534));
	  } },
	{ "syscall_setfsuid",
	  [] { MUST(syscall(SYS_setfsuid, USER) | syscall(SYS_setfsuid, 0)); } },
	{ "keepcaps", [] { MUST(prctl(PR_SET_KEEPCAPS, 1)); } },
};

INSTANTIATE_TEST_SUITE_P(Sandbox, Privileges, testing::ValuesIn(changes), ByName());

class Sandbox : public Remote
{
protected:
	/* The peer confines itself with bytes unread, and the conversation goes on. */
	void confine_peer(const std::function<void()> &confine)
	{
		start_peer([&](end &other) {
			AWAIT(net_count(other.fd, FIONREAD) == 1000);
			confine();
			end_receive(&other, 1000);
			for (int round = 0; round < ROUNDS; round++) {
				end_send(&other, 100);
				if (polls)
					net_await(other.fd, POLLIN);
				end_receive(&other, 100);
			}
			if (turns_fast)
				end_make_fast(&other, false);
			end_close(&other);
		});
		end_send_fast(&own, 1000);
		for (int round = 0; round < ROUNDS; round++) {
			end_receive(&own, 100);
			/* Long enough for the peer to go to sleep. */
			if (round % 8 == 0)
				usleep(3000);
			end_send(&own, 100);
		}
		if (turns_fast)
			end_make_fast(&own, true);
		end_receive_to_eof(&own);
	}

	static constexpr int ROUNDS = 50;
	bool polls = true;
	/* RDMA needs device files, and perhaps a thread, that a sandbox may put out of reach. */
	bool turns_fast = test_path() != SHUNT_PATH_RDMA;
};

TEST_F(Sandbox, EmptyRootWithNoNewProcesses)
{
	process_require_root();
	confine_peer([] {
		enter_empty_root();
		become_user();
		process_limit(RLIMIT_NPROC, 0);
	});
}

TEST_F(Sandbox, NoNewDescriptorsOrFiles)
{
	polls = turns_fast = false;
	confine_peer([] {
		process_limit(RLIMIT_NOFILE, 0);
		process_limit(RLIMIT_FSIZE, 0);
	});
}

void install_filter(bool by_prctl, std::vector<long> calls, uint32_t listed, uint32_t others)
{
	call_filter filter;

	call_filter_init(&filter, calls.data(), calls.size(), listed, others);
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	if (by_prctl)
		MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
	else
		MUST(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
			     &filter.program));
}

/* The calls that the peer's own code makes, as sshd allows only its own. */
void allow_only_own_calls(bool by_prctl)
{
	std::vector<long> calls = { SYS_sendto, SYS_recvfrom,	   SYS_ppoll,	  SYS_write,
				    SYS_close,	SYS_clock_gettime, SYS_exit_group };

#ifdef SYS_poll
	calls.push_back(SYS_poll);
#endif
	install_filter(by_prctl, calls, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
}

TEST_F(Sandbox, FilterThatKillsForAnyOtherCallByPrctl)
{
	turns_fast = false;
	confine_peer([] { allow_only_own_calls(true); });
}

TEST_F(Sandbox, FilterThatKillsForAnyOtherCallBySyscall)
{
	turns_fast = false;
	confine_peer([] { allow_only_own_calls(false); });
}

TEST_F(Sandbox, FilterThatKillsOnlyForWhatALinkDoesNotNeedLeavesItFast)
{
	confine_peer([] {
		install_filter(
			false,
			{ SYS_socket, SYS_clone, SYS_memfd_create, SYS_eventfd2, SYS_execve },
			SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
	});
}

/* As a container's or a service manager's filter does, before the program starts. */
TEST(SandboxInherited, FilterThatRefusesWhatAnUpgradeNeeds)
{
	for (const long refused : { SYS_memfd_create, SYS_bind, SYS_sendmsg, SYS_epoll_create1,
				    SYS_eventfd2, SYS_getrandom, SYS_ftruncate }) {
		const int listener = net_listen(NET_IPV4);
		const pid_t peer = in_child([&] {
			peer_command command;

			MUST(setenv("SHUNT_SANDBOX_TRUST_INHERITED", "true", 1));
			peer_command_init(&command, PEER_SHUNT, "connect %d echo",
					  net_port(listener));
			install_filter(true, { refused }, SECCOMP_RET_ERRNO | EPERM,
				       SECCOMP_RET_ALLOW);
			execve(command.argv[0], command.argv, command.envp);
			FAIL();
		});
		sequence echoed = { 1, 0, 0 };
		end own = { net_accept(listener), &echoed, &echoed };

		for (int round = 0; round < 40; round++) {
			usleep(500);
			ends_exchange(&own, nullptr);
		}
		end_close(&own);
		EXPECT_EQ(child_wait(peer), 0) << "without system call " << refused;
	}
}

/* As systemd's SystemCallFilter does by default. */
TEST(SandboxInherited, FilterThatKillsForNewSockets)
{
	end client, server;

	ends_connect(&client, &server);

	const pid_t peer = in_child([&] {
		peer_command command;

		end_close(&client);
		peer_command_init(&command, PEER_SHUNT, "use %d echo", server.fd);
		install_filter(true, { SYS_socket, SYS_socketpair, SYS_clone, SYS_clone3 },
			       SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
		execve(command.argv[0], command.argv, command.envp);
		FAIL();
	});

	end_close(&server);
	client.in = client.out;
	for (int round = 0; round < 100; round++)
		ends_exchange(&client, nullptr);
	end_close(&client);
	EXPECT_EQ(child_wait(peer), 0);
}
} // namespace

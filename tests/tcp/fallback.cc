/* Connections that stay on the kernel or return to it, and the reasons that they give. */
/* With older headers, this must come before the kernel's. */
#include <sys/mount.h>

#include <linux/io_uring.h>
#include <sys/resource.h>

#include "harness/cases.h"

namespace
{
class Fallback : public testing::Test
{
protected:
	void expect_reason(const char *reason)
	{
		if (client.fd <= 0)
			ends_connect(&client, &server);
		ends_settle_on_kernel(&client, &server, reason);
	}

	void connect_fast()
	{
		ends_connect(&client, &server);
		ends_make_fast(&client, &server);
	}

	/* The peer sees exactly the pattern, and sends it back. */
	void expect_plain_echo(int fd, pid_t peer)
	{
		sequence echoed = { 1, 0, 0 };
		end own = { fd, &echoed, &echoed };

		ends_settle_on_kernel(&own, nullptr, "no_answer");
		EXPECT_EQ(traffic_of(fd).kernel_sent, echoed.written);
		MUST(shutdown(fd, SHUT_WR));
		end_receive_to_eof(&own);
		EXPECT_EQ(child_wait(peer), 0);
	}

	end client{}, server{};
};

TEST_F(Fallback, ShortConnectionIsNeverOffered)
{
	ends_connect(&client, &server);
	ends_exchange(&client, &server);
	status_check_reason(client.fd, "young");
	status_check_reason(server.fd, "young");
}

TEST_F(Fallback, PlainClientSeesOnlyTheProgramsBytes)
{
	const int listener = net_listen(NET_IPV4);
	const pid_t peer = peer_start(PEER_PLAIN, "connect %d echo", net_port(listener));

	expect_plain_echo(net_accept(listener), peer);
}

TEST_F(Fallback, PlainServerThatEchoesSeesOnlyTheProgramsBytes)
{
	case_restart_with("SHUNT_PROFILE=latency", nullptr);

	const int listener = net_listen(NET_IPV4);
	const pid_t peer = peer_start(PEER_PLAIN, "accept %d echo", listener);

	expect_plain_echo(net_connect(NET_IPV4, net_port(listener)), peer);
}

TEST_F(Fallback, PeerThatBypassesLibcIsLeftAlone)
{
	char data[100];

	ends_connect(&client, &server);
	for (int round = 0; round < 100; round++) {
		end_send(&client, sizeof(data));
		ASSERT_EQ(KERNEL_CALL(SYS_recvfrom, server.fd, data, sizeof(data), MSG_WAITALL),
			  100);
		end_received(&server, data, sizeof(data));
	}
}

TEST_F(Fallback, SettingsChooseTheKernel)
{
	case_restart_with("SHUNT_PATH=kernel", nullptr);
	expect_reason("rule");
}

TEST_F(Fallback, SettingsHaveAMistake)
{
	case_restart_with("SHUNT_SPIN=sometimes", nullptr);
	expect_reason("bad_config");
}

TEST_F(Fallback, ProgramAsksForIt)
{
	connect_fast();
	MUST(shunt_seal(client.fd));
	status_check_reason(client.fd, "requested");
	ends_make_fast(&client, &server);
}

TEST_F(Fallback, ConnectionIsShutDown)
{
	connect_fast();
	MUST(shutdown(client.fd, SHUT_RDWR));
	status_check_reason(client.fd, "shutdown");
}

TEST_F(Fallback, ConnectionCarriesUrgentData)
{
	connect_fast();
	ASSERT_EQ(send(server.fd, "!", 1, MSG_OOB), 1);
	ASSERT_EQ(send(client.fd, "!", 1, MSG_OOB), 1);
	expect_reason("urgent_data");
}

TEST_F(Fallback, PeerIsTheFirstToGiveUpAConnectionWithUrgentData)
{
	char byte;

	connect_fast();
	ASSERT_EQ(send(server.fd, "!", 1, MSG_OOB), 1);
	ASSERT_EQ(send(client.fd, "!", 1, MSG_OOB), 1);
	AWAIT(recv(server.fd, &byte, 1, MSG_OOB) == 1);
	/* The client goes on without reading until it has lost the link. */
	for (const uint64_t end = time_now_ms() + 100; time_now_ms() < end; usleep(1000)) {
		end_send(&client, 10);
		end_receive(&server, 10);
	}
	expect_reason("urgent_data");
}

TEST_F(Fallback, HalfClosedEndIsSentUrgentData)
{
	connect_fast();
	MUST(shutdown(server.fd, SHUT_WR));
	ASSERT_EQ(send(client.fd, "!", 1, MSG_OOB), 1);
	net_await(server.fd, POLLPRI);
	AWAIT((end_send(&client, 10), end_receive(&server, 10),
	       !test_has_shunt() || !strcmp(status_of(server.fd).reason, "urgent_data")));
}

TEST_F(Fallback, OptionNeedsTheKernel)
{
	connect_fast();
	net_set_option(client.fd, SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);
	expect_reason("socket_option");
}

TEST_F(Fallback, DescriptorsHaveRunOut)
{
	const int spare[] = { dup(STDERR_FILENO), dup(STDERR_FILENO), dup(STDERR_FILENO) };
	const auto use_every_number = [] {
		while (dup(STDERR_FILENO) >= 0)
			continue;
	};

	/* Beforehand, since a control thread upgrades at once. A listener needs the third. */
	process_limit(RLIMIT_NOFILE, 64);
	use_every_number();
	for (const int fd : spare)
		MUST(close(fd));
	ends_connect(&client, &server);
	use_every_number();
	expect_reason("no_descriptors");
}

TEST_F(Fallback, OnlyRdmaWaitsForTheRandomSourceAfterABoot)
{
	shortage_of_entropy_start();
	ends_connect(&client, &server);
	if (test_path() == SHUNT_PATH_RDMA) {
		/* The end that dials is the first to need a nonce. */
		while (strcmp(status_of(client.fd).reason, "no_entropy") != 0 &&
		       strcmp(status_of(server.fd).reason, "no_entropy") != 0) {
			usleep(1000);
			ends_exchange(&client, &server);
		}
		shortage_of_entropy_end();
	}
	ends_make_fast(&client, &server);
}

TEST_F(Fallback, ProcessHoldsAnIoUring)
{
	io_uring_params parameters{};

	connect_fast();
	end_deliver(&client, &server, 100);

	/* Either the program is told that there is none, or its sockets leave the fast path. */
	const long ring = outcome(syscall(SYS_io_uring_setup, 4, &parameters));

	end_receive(&server, 100);
	if (ring >= 0)
		expect_reason("io_uring");
	else
		ends_check_fast(&client, &server);
}

/* Shared memory alone needs no locked memory, and no file system. */
using ShmFallback = Fallback;

TEST_F(ShmFallback, NoneForWantOfLockedMemoryOrDevShm)
{
	process_limit(RLIMIT_MEMLOCK, 0);
	if (unshare(CLONE_NEWNS))
		case_skip("no permission to make a mount namespace");
	MUST(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr));
	MUST(mount("none", "/dev/shm", "tmpfs", MS_RDONLY, nullptr));
	connect_fast();
}

TEST_F(ShmFallback, FileSizeLimitForbidsSharedMemory)
{
	ends_connect(&client, &server);
	process_limit(RLIMIT_FSIZE, 4096);
	expect_reason("no_memory");
}

TEST_F(ShmFallback, AddressSpaceHasRunOut)
{
	ends_connect(&client, &server);
	process_limit(RLIMIT_AS, (uint64_t)process_status("VmSize") * KiB);
	expect_reason("no_memory");
}

/* The address is on loopback, which no RDMA device serves. On a host with none, that is why. */
TEST_F(Fallback, RouteAvoidsEveryRdmaDevice)
{
	case_restart_with("SHUNT_PATH=rdma", "SHUNT_RDMA_PEERS=198.51.100.0/24", nullptr);
	net_enter_namespace();
	ASSERT_EQ(system("ip address add 198.51.100.1/24 dev lo"), 0);
	setenv("SHUNT_TEST_ADDRESS", "198.51.100.1", 1);
	expect_reason("no_device");
}

TEST_F(Fallback, PeerIsInAnotherNetworkNamespace)
{
	stage *const steps = stage_new();

	net_enter_namespace();
	setenv("SHUNT_TEST_ADDRESS", "198.51.100.1", 1);

	const pid_t peer = in_child([&] {
		char command[200];

		net_enter_namespace();
		setenv("SHUNT_TEST_ADDRESS", "198.51.100.1", 1);
		snprintf(command, sizeof(command),
			 "ip link add far up type veth peer name near netns %d && "
			 "ip address add 198.51.100.2/24 dev far",
			 getppid());
		ASSERT_EQ(system(command), 0);
		stage_reach(steps, 1);
		stage_await(steps, 2);
		_exit(child_wait(peer_start(PEER_SHUNT, "connect 7000 echo")));
	});
	const int listener = net_socket(NET_IPV4, SOCK_STREAM);
	sequence echoed = { 1, 0, 0 };

	stage_await(steps, 1);
	ASSERT_EQ(system("ip address add 198.51.100.1/24 dev near && ip link set near up"), 0);
	net_bind(listener, NET_IPV4, 7000);
	MUST(listen(listener, 1));
	stage_reach(steps, 2);

	end own = { net_accept(listener), &echoed, &echoed };

	ends_settle_on_kernel(&own, nullptr, "other_namespace");
	end_close(&own);
	EXPECT_EQ(child_wait(peer), 0);
}

TEST_F(Fallback, OtherKindsOfSocketAreNotServed)
{
	int pair[2];
	shunt_status status{};
	char byte = 0;

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	for (int round = 0; round < 50; round++) {
		ASSERT_EQ(write(pair[0], &byte, 1), 1);
		ASSERT_EQ(KERNEL_CALL(SYS_read, pair[1], &byte, 1), 1);
	}
	for (const int fd : { pair[0], STDERR_FILENO, -1, 999 })
		EXPECT_EQ(outcome(shunt_query(fd, &status)), test_has_shunt() ? -ENOTSOCK : 0);
}

TEST_F(Fallback, OptionOfTheListenerNeedsTheKernel)
{
	const int listener = net_listen(NET_IPV4);

	net_set_option(listener, SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);
	ends_init(&client, &server);
	server.fd = net_connect(NET_IPV4, net_port(listener));
	client.fd = net_accept(listener);
	expect_reason("socket_option");
}
} // namespace

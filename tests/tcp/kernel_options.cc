/* Options that only the kernel can honour, and its reports on a connection that it does not carry.
 */
#include <linux/filter.h>
#include <linux/net_tstamp.h>
#include <linux/tls.h>
#include <sys/mman.h>

#include <utility>

#include "harness/cases.h"

namespace
{
using KernelOptions = Fast;
using KernelOptionsRemote = Remote;

void set_int(int fd, int level, int name, int value)
{
	if (setsockopt(fd, level, name, &value, sizeof(value)) && errno == EPERM)
		case_skip("the option needs a privilege");
	CHECK_EQ(net_option(fd, level, name), value);
}

void attach_filter(int fd)
{
	sock_filter accept_all = BPF_STMT(BPF_RET | BPF_K, UINT32_MAX);
	const sock_fprog program = { 1, &accept_all };

	MUST(setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program)));
}

constexpr int STATISTICS = SOF_TIMESTAMPING_OPT_STATS | SOF_TIMESTAMPING_OPT_TSONLY;

struct Blocker {
	const char *name, *option;
	void (*set)(int fd);
};

const Blocker blockers[] = {
	{ "pacing", "SO_MAX_PACING_RATE",
	  [](int fd) { set_int(fd, SOL_SOCKET, SO_MAX_PACING_RATE, 1000000); } },
	{ "delay", "TCP_TX_DELAY", [](int fd) { set_int(fd, IPPROTO_TCP, TCP_TX_DELAY, 10); } },
	{ "mark", "SO_MARK", [](int fd) { set_int(fd, SOL_SOCKET, SO_MARK, 7); } },
	{ "inq", "TCP_INQ", [](int fd) { set_int(fd, IPPROTO_TCP, TCP_INQ, 1); } },
	{ "zerocopy", "SO_ZEROCOPY", [](int fd) { set_int(fd, SOL_SOCKET, SO_ZEROCOPY, 1); } },
	{ "statistics", "SO_TIMESTAMPING",
	  [](int fd) { set_int(fd, SOL_SOCKET, SO_TIMESTAMPING, STATISTICS); } },
	{ "filter", "SO_ATTACH_FILTER", attach_filter },
};

void expect_blamed(const end &own, const char *option)
{
	/* In the polled run Shunt is loaded, and may have a reason of its own. */
	if (test_has_shunt() == !!shunt_is_loaded()) {
		EXPECT_STREQ(status_of(own.fd).option, test_has_shunt() ? option : "");
	}
}

class KernelOption : public Fast, public testing::WithParamInterface<Blocker>
{
};

TEST_P(KernelOption, KeepsTheSocketOnTheKernel)
{
	GetParam().set(client.fd);
	ends_settle_on_kernel(&client, &server, "socket_option");
	expect_blamed(client, GetParam().option);
}

TEST_P(KernelOption, ThatAnotherHolderSetDoesToo)
{
	const int status = child_wait(in_child([&] { GetParam().set(client.fd); }));

	if (status == CASE_SKIPPED)
		case_skip("the option needs a privilege");
	ASSERT_EQ(status, 0);
	ends_settle_on_kernel(&client, &server, "socket_option");
	expect_blamed(client, GetParam().option);
}

INSTANTIATE_TEST_SUITE_P(Each, KernelOption, testing::ValuesIn(blockers), ByName());

TEST_F(KernelOptions, ThatIsNotKnownKeepsTheSocketOnTheKernel)
{
	set_int(client.fd, SOL_SOCKET, SO_WIFI_STATUS, 1);
	ends_settle_on_kernel(&client, &server, "socket_option");
}

TEST_F(KernelOptions, ThatIsNotKnownDoesSoFromAnotherHolderToo)
{
	ASSERT_EQ(child_wait(in_child([&] { set_int(client.fd, SOL_SOCKET, SO_WIFI_STATUS, 1); })),
		  0);
	ends_settle_on_kernel(&client, &server, "socket_option");
	expect_blamed(client, "set_by_another_process");
}

void set_unseen_in_child(int fd, int name, int value)
{
	const auto set = [&] {
		CHECK_EQ(KERNEL_CALL(SYS_setsockopt, fd, SOL_SOCKET, name, &value, sizeof(value)),
			 0);
	};

	ASSERT_EQ(child_wait(in_child(set)), 0);
}

TEST_F(KernelOptions, ThatAnotherHolderSetUnseenIsFoundByAskingTheKernel)
{
	set_unseen_in_child(client.fd, SO_MAX_PACING_RATE, 100000000);
	ends_settle_on_kernel(&client, &server, "socket_option");
}

TEST_F(KernelOptions, VitalOneThatAnotherHolderSetUnseenHoldsFromTheFirstCall)
{
	const uint64_t fast_sent = traffic_of(client.fd).fast_sent;

	set_unseen_in_child(client.fd, SO_TIMESTAMPING, STATISTICS);
	ends_settle_on_kernel(&client, &server, "socket_option");
	EXPECT_EQ(traffic_of(client.fd).fast_sent, fast_sent);
}

TEST_F(KernelOptions, ZerocopyThatAnotherHolderSetUnseenHoldsFromItsFirstUse)
{
	set_unseen_in_child(client.fd, SO_ZEROCOPY, 1);
	ends_exchange(&client, &server);
	ASSERT_EQ(send(client.fd, "", 1, MSG_ZEROCOPY), 1);
	EXPECT_EQ(net_await(client.fd, 0), POLLERR);
}

TEST_F(KernelOptions, ThatIsRefusedOrOffChangesNothing)
{
	const int wrong = 7;

	EXPECT_EQ(outcome(setsockopt(client.fd, IPPROTO_TCP, TCP_ULP, "none", 4)), -ENOENT);
	EXPECT_EQ(outcome(setsockopt(client.fd, IPPROTO_TCP, TCP_INQ, &wrong, sizeof(wrong))),
		  -EINVAL);
	set_int(client.fd, SOL_SOCKET, SO_MAX_PACING_RATE, -1);
	set_int(client.fd, IPPROTO_TCP, TCP_INQ, 0);
	ends_check_fast(&client, &server);
}

void start_tls(int fd)
{
	MUST(setsockopt(fd, IPPROTO_TCP, TCP_ULP, "tls", 3));
}

long set_key(int fd, int direction)
{
	tls12_crypto_info_aes_gcm_128 key = {};

	key.info = { TLS_1_2_VERSION, TLS_CIPHER_AES_GCM_128 };
	return outcome(setsockopt(fd, SOL_TLS, direction, &key, sizeof(key)));
}

bool kernel_has_tls()
{
	end a, b;

	ends_connect(&a, &b);
	return !KERNEL_CALL(SYS_setsockopt, a.fd, IPPROTO_TCP, TCP_ULP, "tls", 3);
}

/* Only the lab's kernel is sure to have it. */
class KernelTls : public Fast
{
	void SetUp() override
	{
		if (!kernel_has_tls())
			case_skip("this kernel has no TLS");
		Fast::SetUp();
	}
};

TEST_F(KernelTls, FromAnotherHolderLeaksNoPlaintext)
{
	const char secret[] = "plaintext";
	char record[5 + 8 + sizeof(secret) + 16];

	ASSERT_EQ(child_wait(in_child([&] {
			  start_tls(client.fd);
			  EXPECT_EQ(set_key(client.fd, TLS_TX), 0);
		  })),
		  0);
	for (int round = 0; round < 200; round++) {
		ASSERT_EQ(write(client.fd, secret, sizeof(secret)), long(sizeof(secret)));
		net_await(server.fd, POLLIN);
		ASSERT_EQ(recv(server.fd, record, sizeof(record), MSG_DONTWAIT),
			  long(sizeof(record)));
		ASSERT_EQ(memmem(record, sizeof(record), secret, sizeof(secret)), nullptr);
		usleep(1000);
	}
	status_check_reason(client.fd, "socket_option");
}

TEST_F(KernelTls, IsRefusedForRecordsThatItCouldNotDecrypt)
{
	end_deliver(&client, &server, 3);
	start_tls(server.fd);
	EXPECT_EQ(set_key(server.fd, TLS_RX), test_has_shunt() ? -EBUSY : 0);
}

using PeekOffset = Fast;

TEST_F(PeekOffset, IsHonouredOrRefusedForBytesThatAreWaiting)
{
	const int zero = 0;
	char first[2], second[2], whole[4];

	end_deliver(&client, &server, 4);
	if (setsockopt(server.fd, SOL_SOCKET, SO_PEEK_OFF, &zero, sizeof(zero))) {
		/* As every kernel before 6.9 says. */
		EXPECT_EQ(errno, EOPNOTSUPP);
		return;
	}
	CHECK_EQ(recv(server.fd, first, 2, MSG_PEEK), 2);
	CHECK_EQ(recv(server.fd, second, 2, MSG_PEEK), 2);
	CHECK_EQ(recv(server.fd, whole, 4, 0), 4);
	EXPECT_EQ(std::string(first, 2) + std::string(second, 2), std::string(whole, 4));
}

TEST_F(KernelOptionsRemote, UserTimeoutEndsAConnectionToAStoppedReader)
{
	start_peer([&](end &) {
		stage_reach(steps, 1);
		pause();
	});
	stage_await(steps, 1);
	child_stop(peer);
	net_set_option(own.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 100);
	end_send_fast(&own, 100);
	EXPECT_GT(end_try_send(&own, 250 * KiB, MSG_DONTWAIT), 0);
	EXPECT_GT(net_count(own.fd, TIOCOUTQ), 0);
	net_await(own.fd, POLLIN);
	EXPECT_EQ(outcome(end_try_receive(&own, 1, 0)), -ETIMEDOUT);
	MUST(kill(peer, SIGKILL));
	child_wait(std::exchange(peer, -1));
}

/* libc's tcp_info stops short of the byte counts. */
struct Info {
	explicit Info(int fd)
	{
		socklen_t size = sizeof(*this);

		MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, this, &size));
	}

	union {
		tcp_info basic;
		uint64_t words[26];
	};

	uint64_t acked() const
	{
		return words[15];
	}
	uint64_t received() const
	{
		return words[16];
	}
	uint64_t sent() const
	{
		return words[25];
	}
};

TEST_F(KernelOptions, InfoCountsEveryByteOnEitherPath)
{
	const Info sender(client.fd), receiver(server.fd);

	end_deliver(&client, &server, 1000);
	EXPECT_EQ(Info(server.fd).received() - receiver.received(), 1000U);
	end_receive(&server, 1000);
	MUST(shunt_seal(client.fd));
	end_send(&client, 30);
	end_receive(&server, 30);
	set_int(server.fd, IPPROTO_TCP, TCP_INQ, 1);
	EXPECT_EQ(Info(server.fd).received() - receiver.received(), 1030U);
	AWAIT(Info(client.fd).acked() - sender.acked() >= 1030);
	EXPECT_GE(Info(client.fd).sent() - sender.sent(), 1030U);
}

TEST_F(KernelOptions, InfoTellsWhenDataLastMoved)
{
	/* Both clocks count in ticks of up to 10 ms. */
	const uint32_t slack = 25;
	uint64_t before;

	usleep(150000);
	before = time_now_ms();
	end_send_fast(&client, 10);
	end_receive(&server, 10);
	usleep(100000);

	const tcp_info sender = Info(client.fd).basic, receiver = Info(server.fd).basic;
	const uint64_t elapsed = time_now_ms() - before;

	for (const uint32_t age : { sender.tcpi_last_data_sent, receiver.tcpi_last_data_recv }) {
		EXPECT_LE(age, elapsed + slack);
		EXPECT_GE(age, 100 - slack);
	}
	EXPECT_GE(sender.tcpi_last_data_recv, 250 - slack);
}

TEST_F(KernelOptions, ZerocopyReceiveTellsOfBytesThatItCannotMap)
{
	struct {
		uint64_t address;
		uint32_t length, skip_hint;
	} request = { uint64_t(mmap(nullptr, 64 * KiB, PROT_READ, MAP_SHARED, server.fd, 0)),
		      64 * KiB, 0 };
	socklen_t size = sizeof(request);

	end_deliver(&client, &server, 100);
	MUST(getsockopt(server.fd, IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, &request, &size));
	EXPECT_EQ(request.length, 0U);
	EXPECT_EQ(request.skip_hint, 100U);
	end_receive(&server, 100);
}
} // namespace

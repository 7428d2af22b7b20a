/* Spawning beside many connections. */
#include <sys/resource.h>

#include <set>

#include "harness/cases.h"

namespace
{
class ShmMany : public testing::Test
{
protected:
	void SetUp() override
	{
		for (size_t i = 0; i < COUNT; i++) {
			ends_connect(&clients[i], &servers[i]);
			MUST(fcntl(clients[i].fd, F_SETFD, FD_CLOEXEC));
			ends_make_fast(&clients[i], &servers[i]);
		}
	}

	/* More than one relay takes. */
	static constexpr size_t COUNT = 140;
	end clients[COUNT]{}, servers[COUNT]{};
};

/* A relay locks bytes of its sockets. */
size_t count_lockers(const end *ends, size_t count)
{
	std::set<pid_t> pids;

	for (size_t i = 0; i < count; i++) {
		struct flock lock = { F_WRLCK, SEEK_SET, off_t{ 1 } << 32, off_t{ 1 } << 32, 0 };

		MUST(fcntl(ends[i].fd, F_GETLK, &lock));
		if (lock.l_type != F_UNLCK)
			pids.insert(lock.l_pid);
	}
	return pids.size();
}

TEST_F(ShmMany, SocketsWithUnreadBytesShareRelays)
{
	int go[2];

	for (size_t i = 0; i < COUNT; i++)
		end_deliver(&clients[i], &servers[i], 100);
	MUST(pipe(go));
	MUST(fcntl(go[1], F_SETFD, FD_CLOEXEC));

	/* It reads the first socket's bytes and the last one's, and leaves the others alone. */
	const std::string script = "read -u " + std::to_string(go[0]) + "; (head -c 100 <&" +
				   std::to_string(servers[0].fd) + "; head -c 100 <&" +
				   std::to_string(servers[COUNT - 1].fd) + ")";
	FILE *const output = popen(("LD_PRELOAD= exec bash -c '" + script + "'").c_str(), "r");
	char bytes[200];

	ASSERT_TRUE(output);
	EXPECT_EQ(count_lockers(servers, COUNT), test_has_shunt() ? 2U : 0U);
	for (size_t i = 1; i < COUNT / 2; i++)
		end_receive(&servers[i], 100);
	close(go[1]);
	ASSERT_EQ(fread(bytes, 1, sizeof(bytes), output), sizeof(bytes));
	EXPECT_EQ(pclose(output), 0);
	end_received(&servers[0], bytes, 100);
	end_received(&servers[COUNT - 1], bytes + 100, 100);
	for (size_t i = 0; i < COUNT; i++) {
		end_receive(&servers[i], end_unread(&servers[i]));
		ends_make_fast(&clients[i], &servers[i]);
	}
}

TEST_F(ShmMany, ExecFindsNumbersForAllThatHaveUnreadBytes)
{
	for (size_t i = 0; i < COUNT; i++)
		end_deliver(&clients[i], &servers[i], 100);
	EXPECT_EQ(child_wait(in_child([] {
			  process_limit(RLIMIT_NOFILE, 1024);
			  MUST(execl("/bin/true", "true", nullptr));
		  })),
		  0);
}

TEST_F(ShmMany, ChildsWriteKeepsItsPlaceAndTheRingsOpenAgain)
{
	char bytes[4] = "";

	ASSERT_EQ(write(servers[0].fd, "a", 1), 1);
	ASSERT_EQ(read(clients[0].fd, bytes, 1), 1);
	ASSERT_EQ(system(("LD_PRELOAD= bash -c 'printf b >&" + std::to_string(servers[0].fd) + "'")
				 .c_str()),
		  0);
	AWAIT((ends_exchange(&clients[1], &servers[1]), status_is_fast(servers[1].fd)));
	ASSERT_EQ(write(servers[0].fd, "c", 1), 1);
	ASSERT_EQ(recv(clients[0].fd, bytes + 1, 2, MSG_WAITALL), 2);
	EXPECT_STREQ(bytes, "abc");
	for (size_t i = 2; i < COUNT; i++) {
		end_send_fast(&servers[i], 100);
		end_receive(&clients[i], 100);
	}
}
} // namespace

/* A connection's memory follows its use, and Shunt takes nothing that the program then lacks. */
#include <sys/mman.h>
#include <sys/resource.h>

#include <array>
#include <atomic>
#include <thread>
#include <vector>

#include "harness/cases.h"

namespace
{
constexpr size_t IDLE_SIZE = 32 * KiB, BURST = 900 * KiB;

class ShmIdle : public Remote
{
protected:
	void send_burst()
	{
		end_send_fast(&own, BURST);
		EXPECT_EQ(rings_resident() >= BURST, test_has_shunt());
		stage_reach(steps, 1);
	}

	void read_burst(const end &other)
	{
		stage_await(steps, 1);
		end_receive(&other, BURST);
		stage_reach(steps, 2);
	}

	void check_connection()
	{
		end_send_fast(&own, BURST);
		stage_reach(steps, 3);
		end_close(&own);
	}
};

TEST_F(ShmIdle, ReaderGivesABurstsPagesBack)
{
	start_peer([&](end &other) {
		read_burst(other);
		end_receive_to_eof(&other);
	});
	send_burst();
	AWAIT(rings_resident() <= IDLE_SIZE);
	/* The reader welcomes the ring again before it goes back to sleep. */
	AWAIT(task_is_asleep(peer));
	check_connection();
}

TEST_F(ShmIdle, WriterGivesThemBackWhileTheReaderIsAway)
{
	start_peer([&](end &other) {
		read_burst(other);
		stage_await(steps, 3);
		end_receive_to_eof(&other);
	});
	send_burst();
	stage_await(steps, 2);
	AWAIT(!poll(std::array{ pollfd{ own.fd, POLLIN, 0 } }.data(), 1, 100) &&
	      rings_resident() <= IDLE_SIZE);
	check_connection();
}

TEST_F(ShmIdle, UnreadBytesStay)
{
	start_peer([&](end &other) {
		stage_await(steps, 1);
		EXPECT_EQ(poll(std::array{ pollfd{ other.fd, POLLPRI, 0 } }.data(), 1, 1800), 0);
		end_receive(&other, BURST);
		end_send(&other, 1);
	});
	send_burst();
	end_receive(&own, 1);
}

TEST_F(ShmIdle, ReservedRoomKeepsWhatWasWrittenThere)
{
	std::vector<char> spare(64 * KiB), bytes(spare.size(), 'r');

	start_peer([&](end &other) {
		read_burst(other);
		ASSERT_EQ(recv(other.fd, spare.data(), spare.size(), MSG_WAITALL), spare.size());
		EXPECT_TRUE(spare == bytes);
	});
	send_burst();

	void *const room = shunt_reserve(own.fd, spare.data(), spare.size());

	EXPECT_EQ(room != spare.data(), test_has_shunt());
	memcpy(room, bytes.data(), bytes.size());
	usleep(1800 * 1000);
	ASSERT_EQ(shunt_commit(own.fd, room, spare.data(), bytes.size(), 0), bytes.size());
}

TEST_F(ShmIdle, PrefaultKeepsThePages)
{
	case_restart_with("SHUNT_MEMORY_PREFAULT=true", nullptr);
	start_peer([&](end &other) {
		read_burst(other);
		end_receive_to_eof(&other);
	});
	send_burst();
	EXPECT_EQ(poll(std::array{ pollfd{ own.fd, POLLIN, 0 } }.data(), 1, 1800), 0);
	EXPECT_EQ(rings_resident() >= 2 * MiB, test_has_shunt());
	check_connection();
}

struct Connection {
	end client, server;
};

std::vector<Connection> connect_many(size_t count)
{
	std::vector<Connection> all(count);

	for (Connection &each : all) {
		ends_connect(&each.client, &each.server);
		ends_make_fast(&each.client, &each.server);
	}
	return all;
}

TEST(ShmMemory, MlockallFillsTheProgramsMappingsAndNoRing)
{
	constexpr size_t COUNT = 5, SIZE = 16 * 4096;
	const auto is_filled = [](void *memory) {
		unsigned char pages[SIZE / 4096] = {};

		MUST(mincore(memory, SIZE, pages));
		return pages[SIZE / static_cast<size_t>(getpagesize()) - 1] & 1;
	};
	const auto map = [] {
		return mmap(nullptr, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
			    0);
	};

	process_require_root();
	if (test_is_sanitized())
		case_skip("a sanitizer ignores mlockall");
	connect_many(COUNT);

	void *const earlier = map();

	if (mlockall(MCL_CURRENT | MCL_FUTURE))
		case_skip("this process may not lock its memory");
	EXPECT_TRUE(is_filled(earlier));
	EXPECT_TRUE(is_filled(map()));
	connect_many(COUNT);
	EXPECT_LE(rings_resident(), 2 * COUNT * IDLE_SIZE);
}

TEST(ShmMemory, RingsTakeLittleOfALimitedAddressSpace)
{
	constexpr size_t COUNT = 100;
	const auto before = static_cast<size_t>(process_status("VmSize")) * KiB;

	process_limit(RLIMIT_AS, before + 256 * MiB);
	connect_many(COUNT);
	EXPECT_NE(mmap(nullptr, 240 * MiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
		  MAP_FAILED);
}

bool is_listed()
{
	bool found = false;

	for (int fd = 0; fd < 64; fd++) {
		char target[64] = "";

		if (readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), target,
			     sizeof(target) - 1) > 0)
			found |= strstr(target, "memfd:shunt-stat") != nullptr;
	}
	return found;
}

TEST(ShmDescriptors, AllGoToTheProgramAndComeBack)
{
	constexpr int LIMIT = 64;
	std::vector<int> files;

	process_limit(RLIMIT_NOFILE, LIMIT);

	Connection first = connect_many(1)[0];

	end_deliver(&first.client, &first.server, 1000);
	for (int fd; (fd = open("/dev/null", O_RDONLY)) >= 0;)
		files.push_back(fd);
	for (int fd = 0; fd < LIMIT; fd++)
		EXPECT_GE(fcntl(fd, F_GETFD), 0) << fd;
	end_receive(&first.server, 1000);
	ends_exchange(&first.client, &first.server);
	for (const int fd : files)
		close(fd);
	ends_make_fast(&first.client, &first.server);
	connect_many(1);
	EXPECT_EQ(is_listed(), test_has_shunt());
}

TEST(ShmDescriptors, ReadOutlivesACloseRightAfterAShortage)
{
	std::vector<int> files;
	std::atomic<pid_t> task = 0;

	process_limit(RLIMIT_NOFILE, 64);

	Connection first = connect_many(1)[0];
	const end server = first.server;
	std::thread reader([&] {
		task = gettid();
		end_receive(&server, 1);
	});

	AWAIT(task && task_is_asleep(task));
	for (int fd; (fd = open("/dev/null", O_RDONLY)) >= 0;)
		files.push_back(fd);
	for (const int fd : files)
		close(fd);
	AWAIT(task_is_asleep(task));
	MUST(close(server.fd));
	end_send(&first.client, 1);
	reader.join();
}

TEST(ShmDescriptors, LastNumberIsNotTakenEvenForAMoment)
{
	end client, server, busy_client, busy_server;
	const int last = 63;

	process_limit(RLIMIT_NOFILE, last + 1);
	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
	ends_connect(&busy_client, &busy_server);

	Thread reader([&] { end_receive(&server, 1); });
	std::atomic<bool> stops{ false };

	reader.await_blocked();
	/* The reader has to run to let go of the descriptor that wakes it. */
	for (int number = 0; number <= last; number++)
		AWAIT((open("/dev/null", O_RDONLY), fcntl(number, F_GETFD) >= 0));

	Thread talker([&] {
		while (!stops)
			ends_exchange(&busy_client, &busy_server);
	});
	int refusals = 0;

	for (const uint64_t stop = time_now_ms() + 400; time_now_ms() < stop;) {
		close(last);
		usleep(10);
		refusals += open("/dev/null", O_RDONLY) != last;
	}
	stops = true;
	end_send(&client, 1);
	EXPECT_EQ(refusals, 0);
}
} // namespace

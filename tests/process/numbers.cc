/* Low descriptor numbers are the program's alone, even while a thread of Shunt's opens a device. */
#include <dirent.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <vector>

#include "harness/cases.h"
#include "harness/numbers.h"

namespace
{
/* The second connection finds the device open. */
void upgrade_while(void (*check)(int lowest))
{
	for (int connection = 0; connection < 2; connection++) {
		end client, server;

		ends_connect(&client, &server);

		const int lowest = number_lowest_free();

		do {
			ends_exchange(&client, &server);
			check(lowest);
		} while (test_has_shunt() &&
			 !(status_is_fast(client.fd) && status_is_fast(server.fd)));
		ends_check_fast(&client, &server);
	}
}

TEST(Numbers, OpenGetsTheLowestDuringAnUpgrade)
{
	upgrade_while(number_check_reopening);
}

TEST(Numbers, Dup2OntoTheLowestHoldsDuringAnUpgrade)
{
	upgrade_while(number_check_replacing);
}

void make_fast_connection()
{
	end client, server;

	ends_connect(&client, &server);
	ends_make_fast(&client, &server);
	ends_check_fast(&client, &server);
}

TEST(Numbers, UpgradeKeepsNoFileOpenAndDropsNoLock)
{
	const int file = MUST(memfd_create("locked", MFD_CLOEXEC));
	struct flock lock = {};
	int ends[2];

	lock.l_type = F_WRLCK;
	MUST(fcntl(file, F_SETLK, &lock));
	MUST(pipe(ends));
	make_fast_connection();
	MUST(close(ends[1]));
	EXPECT_TRUE(net_readiness(ends[0]) & POLLHUP);
	MUST(fcntl(file, F_OFD_GETLK, &lock));
	EXPECT_EQ(lock.l_type, F_WRLCK);
}

/* Shunt's own are listed, but look closed. */
std::vector<int> hidden_numbers()
{
	DIR *const folder = opendir("/proc/self/fd");
	std::vector<int> numbers;

	CHECK(folder);
	while (const dirent *entry = readdir(folder))
		if (const int fd = (int)strtol(entry->d_name, nullptr, 10); fcntl(fd, F_GETFD) < 0)
			numbers.push_back(fd);
	closedir(folder);
	return numbers;
}

TEST(Numbers, UpgradesGoOnAfterShuntsOwnHaveMoved)
{
	process_limit(RLIMIT_NOFILE, 256);
	make_fast_connection();
	for (const int fd : hidden_numbers())
		ASSERT_EQ(dup2(STDERR_FILENO, fd), fd);
	make_fast_connection();
}

/* As before Linux 5.9. */
TEST(Numbers, UpgradeWorksWithoutCloseRange)
{
	const long calls[] = { SYS_close_range };
	call_filter filter;

	call_filter_init(&filter, calls, 1, SECCOMP_RET_ERRNO | ENOSYS, SECCOMP_RET_ALLOW);
	MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter.program));
	make_fast_connection();
}
} // namespace

/* Things that programs do to themselves while a checked stream is in full flow. */
#include <sys/resource.h>

#include <atomic>

#include "wait/waiters.h"

namespace
{
struct Disturbance {
	const char *name;
	void (*cause)(int fd);
};

/* Its provider gives no way to ring the doorbell for requests that another thread has queued. */
void skip_setuid_among_threads_on_soft_iwarp()
{
	if (test_path() == SHUNT_PATH_RDMA && test_has_soft_iwarp())
		case_skip("after a setuid, Soft-iWARP serves only one of the older threads");
}

class UnderLoad : public Remote, public testing::WithParamInterface<Disturbance>
{
protected:
	void SetUp() override
	{
		start_peer([](end &other) {
			uint64_t random = 1;

			while (const int size = MUST(
				       end_try_receive(&other, random_size(&random, 64 * KiB), 0)))
				end_send(&other, (size_t)size);
		});
	}

	static constexpr size_t TIMES = 48, BURST = 20 * KiB;
};

TEST_P(UnderLoad, StreamOfOneThreadIsIntact)
{
	for (size_t time = 0; time < test_scaled(TIMES); time++) {
		const uint64_t fast = traffic_of(own.fd).fast_received;

		/* Each disturbance meets a ring with bytes in it. */
		do {
			end_send(&own, BURST);
			end_receive(&own, 1);
			end_receive(&own, own.out->written - own.in->read - 1);
			if (traffic_of(own.fd).fast_received == fast)
				end_receive(&own, 1);
		} while (test_has_shunt() && own.out->written == own.in->read);
		GetParam().cause(own.fd);
	}
	MUST(shutdown(own.fd, SHUT_WR));
	end_receive_to_eof(&own);
}

TEST_P(UnderLoad, StreamOfOtherThreadsIsIntact)
{
	if (!strcmp(GetParam().name, "setuid"))
		skip_setuid_among_threads_on_soft_iwarp();

	std::atomic<bool> stop{ false };
	const Thread writer([&] {
		uint64_t random = 2;

		while (!stop) {
			end_send(&own, random_size(&random, BURST));
			while (__atomic_load_n(&own.in->read, __ATOMIC_ACQUIRE) + BURST <
			       own.out->written)
				usleep(50);
		}
		MUST(shutdown(own.fd, SHUT_WR));
	});
	const Thread reader([&] {
		const Epoll set;
		epoll_event event;
		long result = -EAGAIN;

		set.add(own.fd, EPOLLIN | EPOLLET);
		while (result == -EAGAIN) {
			epoll_wait(set.fd, &event, 1, -1);
			while ((result = outcome(end_try_receive(&own, 2000, MSG_DONTWAIT))) > 0)
				continue;
		}
		EXPECT_EQ(result, 0);
		EXPECT_EQ(own.in->read, own.out->written);
	});

	for (size_t time = 0; time < test_scaled(TIMES); time++) {
		const uint64_t fast = traffic_of(own.fd).fast_received;

		AWAIT(!test_has_shunt() || traffic_of(own.fd).fast_received > fast);
		GetParam().cause(own.fd);
	}
	stop = true;
}

using ThreadsAfterSetuid = Fast;

TEST_F(ThreadsAfterSetuid, SendFastWhicheverOfThemMadeTheOffer)
{
	skip_setuid_among_threads_on_soft_iwarp();

	stage *const steps = stage_new();
	const Thread older([&] {
		stage_await(steps, 1);
		end_send_fast(&client, 1000);
		stage_reach(steps, 2);
	});

	MUST(setuid(getuid()));
	ends_make_fast(&client, &server);
	stage_reach(steps, 1);
	stage_await(steps, 2);
	end_receive(&server, 1000);
	ends_check_fast(&client, &server);
}

void take_every_high_number(int fd)
{
	rlimit limit{};

	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	/* Shunt's descriptors start at 4096 at most, or just above the soft limit. */
	for (const rlim_t base : { std::min<rlim_t>(4096, limit.rlim_cur - 64), limit.rlim_cur })
		for (int number = (int)base; number < (int)base + 12; number++)
			if (number > fd && dup2(STDERR_FILENO, number) == number)
				close(number);
}

const Disturbance disturbances[] = {
	{ "fork", [](int) { EXPECT_EQ(child_wait(in_child([] {})), 0); } },
	{ "system", [](int) { EXPECT_EQ(system("exit 0"), 0); } },
	{ "failed_exec", [](int) { execl("/nonexistent", "x", nullptr); } },
	{ "dup_and_close", [](int fd) { MUST(close(MUST(dup(fd)))); } },
	{ "stdio", [](int fd) { fclose(fdopen(MUST(dup(fd)), "r+")); } },
	{ "setuid", [](int) { MUST(setuid(getuid())); } },
	{ "dup2_over_shunt", take_every_high_number },
	{ "close_high_numbers", [](int) { closefrom(100); } },
};

INSTANTIATE_TEST_SUITE_P(Threads, UnderLoad, testing::ValuesIn(disturbances), ByName());
} // namespace

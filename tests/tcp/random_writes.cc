/* Writes of random sizes in both directions, with seals and upgrades at random points. */
#include <sys/uio.h>

#include "harness/cases.h"

namespace
{
constexpr size_t LARGEST = 300 * KiB;

/* Every so many calls, on average, a direction's reader or writer seals. */
constexpr size_t CALLS_PER_SEAL = 12;

/* One thread's part: it makes one random call at a time on one end. */
class Actor
{
public:
	Actor(const end &own, uint64_t role)
		: target(own), random(test_number("SHUNT_TEST_SEED", 1) * 16 + role),
		  largest(test_scaled(LARGEST))
	{
	}

	void send_some(int flags)
	{
		msghdr message = prepare();
		const size_t size = parts[0].iov_len + parts[1].iov_len;

		end_prepare(&target, buffer.data(), size);

		const long sent = outcome(sendmsg(target.fd, &message, flags));

		if (flags != MSG_DONTWAIT)
			ASSERT_EQ(sent, (long)size);
		else if (sent == -EAGAIN)
			return;
		ASSERT_GT(sent, 0);
		end_sent(&target, (size_t)sent);
	}

	/* False at the end of the stream. */
	bool receive_some(int flags)
	{
		msghdr message = prepare();

		if (chance(8))
			end_try_receive(&target, parts[0].iov_len + 1, MSG_PEEK | flags);
		if (!flags && chance(4))
			net_await(target.fd, POLLIN);

		const long received = outcome(recvmsg(target.fd, &message, flags));

		if (received != -EAGAIN || !flags)
			end_received(&target, buffer.data(), (size_t)MUST(received));
		return received != 0;
	}

	bool chance(size_t one_in)
	{
		return random_below(&random, one_in) == 0;
	}

private:
	msghdr prepare()
	{
		const size_t size = random_size(&random, largest);
		const size_t split = random_below(&random, size);

		if (chance(CALLS_PER_SEAL))
			MUST(shunt_seal(target.fd));
		parts[0] = { buffer.data(), split };
		parts[1] = { buffer.data() + split, size - split };
		return { nullptr, 0, parts, 2, nullptr, 0, 0 };
	}

	const end &target;
	uint64_t random;
	const size_t largest;
	std::vector<char> buffer = std::vector<char>(LARGEST);
	iovec parts[2]{};
};

/*
 * Counts, for one writer, the changes between writes that the kernel carried and writes that it
 * did not. A writer goes on until it has seen enough of them, so the watchdog fails a run in which
 * the path never changes.
 */
class Switches
{
public:
	explicit Switches(int socket) : fd(socket), first(traffic_of(socket)), last(first)
	{
	}

	void note_write()
	{
		const traffic now = traffic_of(fd);
		const bool kernel = now.kernel_sent != last.kernel_sent;
		const bool fast = now.fast_sent != last.fast_sent;

		if (kernel != fast) {
			upgrades += fast && !was_fast;
			was_fast = fast;
		}
		writes++;
		last = now;
	}

	bool enough() const
	{
		return writes >= test_scaled(4000) &&
		       (!test_has_shunt() || upgrades >= test_scaled(200));
	}

	/* Both witnesses together account for every byte, and Shunt counted those upgrades too. */
	void check(const end &writer) const
	{
		EXPECT_EQ(last.kernel_sent + last.fast_sent - first.kernel_sent - first.fast_sent,
			  writer.out->written);
		EXPECT_GE(status_of(fd).upgrades, upgrades);
	}

private:
	int fd;
	traffic first, last;
	size_t writes = 0, upgrades = 0;
	bool was_fast = false;
};

/* `own_done` and `peer_done` keep a shutdown, which ends all upgrades, from coming too early. */
void write_until_enough(const end &own, uint64_t role, stage *own_done, const stage *peer_done)
{
	Actor actor(own, role);
	Switches switches(own.fd);

	while (!switches.enough()) {
		actor.send_some(0);
		switches.note_write();
		/* A ring reopens only when empty, so a writer must not always be ahead. */
		if (actor.chance(4))
			while (__atomic_load_n(&own.out->read, __ATOMIC_ACQUIRE) < own.out->written)
				usleep(20);
	}
	switches.check(own);
	stage_reach(own_done, 1);
	stage_await(peer_done, 1);
	MUST(shutdown(own.fd, SHUT_WR));
}

void run_end(const end &own, uint64_t side, stage *const done[2])
{
	const Thread writer([&] { write_until_enough(own, side, done[side], done[!side]); });
	Actor reader(own, side + 2);

	while (reader.receive_some(0))
		continue;
	EXPECT_EQ(end_unread(&own), 0U);
}

TEST(RandomWrites, InOneThread)
{
	end ends[2];

	ends_connect(&ends[0], &ends[1]);

	Actor actors[] = { { ends[0], 0 }, { ends[1], 1 } };
	Switches switches[] = { Switches(ends[0].fd), Switches(ends[1].fd) };

	while (!switches[0].enough() || !switches[1].enough()) {
		const int side = actors[0].chance(2);

		if (actors[side].chance(3)) {
			actors[side].send_some(MSG_DONTWAIT);
			switches[side].note_write();
		} else if (actors[side].chance(8)) {
			end_receive(&ends[side], end_unread(&ends[side]));
		} else {
			actors[side].receive_some(MSG_DONTWAIT);
		}
	}
	for (int side = 0; side < 2; side++) {
		switches[side].check(ends[side]);
		MUST(shutdown(ends[side].fd, SHUT_WR));
		end_receive_to_eof(&ends[!side]);
	}
}

void run_both_ends()
{
	stage *const done[] = { stage_new(), stage_new() };
	end client, server;

	ends_connect(&client, &server);

	const Thread other([&] { run_end(server, 1, done); });

	run_end(client, 0, done);
}

TEST(RandomWrites, InFourThreads)
{
	run_both_ends();
}

TEST(RandomWrites, InFourThreadsWithSmallRingsThatKeepStalling)
{
	case_restart_with("SHUNT_RING_SIZE=16K", "SHUNT_STREAM_STALL=50us", nullptr);
	run_both_ends();
}

using RandomWritesRemote = Remote;

TEST_F(RandomWritesRemote, InTwoProcessesOfTwoThreads)
{
	stage *const done[] = { stage_new(), stage_new() };

	start_peer([&](end &other) { run_end(other, 1, done); });
	run_end(own, 0, done);
}
} // namespace

#include "differential/engine.h"

#include <gnu/lib-names.h>
#include <link.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cstdarg>

namespace
{
constexpr size_t STEPS = 60;
constexpr size_t QUICK_ROUNDS = 200;
constexpr uint64_t ARRIVAL_LIMIT_MS = 3000;
} // namespace

/* What one run of a sequence reported. It is shared with the processes that run it. */
struct Transcript {
	char lines[STEPS][160];
	/* What FIONREAD gave for each side after each step of the reference run. */
	int waiting[STEPS][SIDES];
	uint32_t memos[STEPS][MEMO_WORDS];
	size_t sends, fast_sends;
	alignas(uint64_t) char state[SCENARIO_STATE_SIZE];
	const Scenario *scenario;
	Transcript *reference;
};

void World::report(const char *format, ...) const
{
	char *const line = transcript->lines[index];
	const size_t used = strlen(line);
	const int saved_errno = errno;
	va_list values;

	va_start(values, format);
	vsnprintf(line + used, sizeof(transcript->lines[0]) - used, format, values);
	va_end(values);
	errno = saved_errno;
}

long World::report_result(long result) const
{
	if (result < 0)
		report(" = %s", strerrordesc_np(errno));
	else
		report(" = %ld", result);
	return result;
}

int World::any(int of_side) const
{
	return *std::max_element(fds[of_side], fds[of_side] + SLOTS);
}

uint32_t *World::memo() const
{
	return transcript->reference->memos[index];
}

void World::count_send(bool fast) const
{
	transcript->sends++;
	transcript->fast_sends += fast;
}

void World::excuse() const
{
	memmove(transcript->lines[index], transcript->reference->lines[index],
		sizeof(transcript->lines[0]));
}

namespace
{
using Sequence = std::vector<Step>;

/* Loopback and shared memory deliver before the send returns, but an RDMA write takes a while. */
void await_arrivals(const World &world)
{
	const uint64_t deadline = time_now_ms() + ARRIVAL_LIMIT_MS;

	for (int side = 0; side < SIDES; side++) {
		int &count = world.transcript->waiting[world.index][side];

		while (!world.calls.ioctl(world.any(side), FIONREAD, &count) &&
		       count < world.transcript->reference->waiting[world.index][side] &&
		       time_now_ms() < deadline)
			usleep(200);
	}
}

Calls find_calls(void *library, uintptr_t shift)
{
	Calls calls{};

#define X(name)                       \
	CHECK(dlsym(library, #name)); \
	calls.name =                  \
		reinterpret_cast<decltype(calls.name)>((uintptr_t)dlsym(library, #name) + shift);
	DIFFERENTIAL_CALLS(X)
#undef X
	return calls;
}

/*
 * Under Shunt, libc's handle gives the wrappers. A second copy of libc tells where its own
 * functions lie; it is loaded in a child, since it keeps its process on the kernel.
 */
Calls find_plain_calls()
{
	Calls *const calls = static_cast<Calls *>(shared_alloc(sizeof(Calls)));
	const pid_t child = in_child([=] {
		void *const copy = dlmopen(LM_ID_NEWLM, LIBC_SO, RTLD_NOW);
		link_map *first, *second;

		CHECK(copy && !dlinfo(copy, RTLD_DI_LINKMAP, &second));
		CHECK(!dlinfo(dlopen(LIBC_SO, RTLD_NOW | RTLD_NOLOAD), RTLD_DI_LINKMAP, &first));
		*calls = find_calls(copy, first->l_addr - second->l_addr);
	});

	CHECK_EQ(child_wait(child), 0);
	return *calls;
}

class Comparison
{
public:
	explicit Comparison(const Scenario &chosen) : scenario(chosen)
	{
		/* Some sequences go on in a child after its parent has left. */
		MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
	}

	/* The first step that the two runs report differently, or the number of steps. */
	size_t first_difference(const Sequence &steps)
	{
		size_t index = 0;

		run(steps, plain_calls, plain);
		run(steps, fast_calls, fast);
		while (index < steps.size() && plain->lines[index][0] &&
		       !strcmp(plain->lines[index], fast->lines[index]))
			index++;
		return index;
	}

	/* Drops ever smaller runs of steps for as long as a difference remains. */
	void shrink(Sequence steps)
	{
		for (size_t span = steps.size() / 2; span; span /= 2) {
			for (size_t at = 0; at + span < steps.size();) {
				Sequence shorter = steps;

				shorter.erase(shorter.begin() + (long)at,
					      shorter.begin() + (long)(at + span));

				const size_t index = first_difference(shorter);

				if (index == shorter.size()) {
					at += span;
					continue;
				}
				steps.assign(shorter.begin(), shorter.begin() + (long)index + 1);
				story = tell(index);
				if (span == 1)
					at = 0;
			}
		}
	}

	std::string tell(size_t last) const
	{
		std::string text;

		for (size_t index = 0; index < last; index++)
			text += std::string("          ") + plain->lines[index] + "\n";
		return text + "  kernel: " + plain->lines[last] +
		       "\n   Shunt: " + fast->lines[last] + "\n";
	}

	Transcript *const plain = static_cast<Transcript *>(shared_alloc(sizeof(Transcript)));
	Transcript *const fast = static_cast<Transcript *>(shared_alloc(sizeof(Transcript)));
	std::string story;

private:
	void run(const Sequence &steps, const Calls &calls, Transcript *transcript)
	{
		int running[2];
		char byte;

		*transcript = {};
		transcript->scenario = &scenario;
		transcript->reference = plain;
		MUST(pipe2(running, O_CLOEXEC));

		const pid_t child = in_child([&] {
			World world = { .calls = calls,
					.is_reference = transcript == plain,
					.transcript = transcript,
					.state = transcript->state,
					.next = steps.data(),
					.last = steps.data() + steps.size() };

			/*
			 * A crash, a hang or a failed check leaves lines missing, and so shrinks
			 * too.
			 */
			unsetenv("SHUNT_TEST_GROUP");
			signal(SIGPIPE, SIG_IGN);
			for (int &set : world.sets)
				set = MUST(calls.epoll_create1(0));
			scenario.open(world);
			world_run(world, steps.size());
		});

		close(running[1]);
		CHECK_EQ(read(running[0], &byte, 1), 0);
		close(running[0]);
		child_wait(child);
		if (scenario.clean_up)
			scenario.clean_up(transcript->state);
		while (waitpid(-1, nullptr, WNOHANG) > 0)
			continue;
	}

	const Scenario &scenario;
	const Calls plain_calls = find_plain_calls();
	const Calls fast_calls = calls_of(RTLD_DEFAULT);
};

Sequence generate(const Scenario &scenario, uint64_t seed)
{
	std::vector<const Operation *> urn;
	Sequence steps;

	/* Each sequence leaves some operations out, so that the others meet more often. */
	for (const Operation &operation : scenario.operations)
		if (&operation == scenario.operations.data() || random_below(&seed, 4))
			urn.insert(urn.end(), operation.weight, &operation);
	while (steps.size() < STEPS)
		steps.push_back({ urn[random_below(&seed, urn.size())], random_next(&seed) });
	return steps;
}
} // namespace

Calls calls_of(void *library)
{
	return find_calls(library, 0);
}

void world_connect(const World &world, int *client, int *server)
{
	const Calls &calls = world.calls;
	const int listener = MUST(calls.socket(AF_INET, SOCK_STREAM, 0));
	net_address address = net_address_for(NET_IPV4, 0);
	const int on = 1;

	MUST(calls.bind(listener, &address.any, address.size));
	MUST(calls.listen(listener, 1));
	address = net_address_for(NET_IPV4, net_port(listener));
	*client = MUST(calls.socket(AF_INET, SOCK_STREAM, 0));
	MUST(calls.connect(*client, &address.any, address.size));
	*server = MUST(calls.accept(listener, nullptr, nullptr));
	calls.close(listener);
	for (const int fd : { *client, *server }) {
		MUST(calls.setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
		MUST(calls.ioctl(fd, FIONBIO, &on));
	}
}

/* The reference plays one round, which leaves its epoll sets with the same edges. */
void world_make_fast(const World &world, int client, int server)
{
	const end a = { client, nullptr, nullptr }, b = { server, nullptr, nullptr };
	char byte = 0;

	if (!world.is_reference)
		return ends_make_fast(&a, &b);
	for (const auto &[from, to] : { std::pair(a.fd, b.fd), std::pair(b.fd, a.fd) }) {
		CHECK_EQ(world.calls.write(from, &byte, 1), 1);
		AWAIT(world.calls.read(to, &byte, 1) == 1);
	}
}

void world_run(World &world, size_t count)
{
	const Step *const stop = world.next + std::min(count, (size_t)(world.last - world.next));

	while (world.next < stop) {
		const Step &step = *world.next++;
		uint64_t random = step.seed;

		alarm(STEP_LIMIT_SECONDS);
		world.side = (int)random_below(&random, SIDES);
		world.slot = (int)random_below(&random, SLOTS);
		for (int tries = 0; tries < SLOTS && world.fds[world.side][world.slot] < 0; tries++)
			world.slot = (world.slot + 1) % SLOTS;
		world.fd = world.fds[world.side][world.slot];
		world.report("%c%d: ", 'a' + world.side, world.slot);
		step.operation->run(world, &random);
		world.transcript->scenario->settle(world);
		if (test_path() == SHUNT_PATH_RDMA)
			await_arrivals(world);
		world.index++;
	}
}

void differential_check(const Scenario &scenario)
{
	const uint64_t first = test_number("SHUNT_TEST_SEED", 1);
	const uint64_t budget = test_number("SHUNT_TEST_ROUNDS", test_scaled(QUICK_ROUNDS));
	const uint64_t rounds = (budget + scenario.cost - 1) / scenario.cost;
	Comparison comparison(scenario);
	size_t sends = 0, fast_sends = 0;

	for (uint64_t seed = first; seed < first + rounds; seed++) {
		Sequence steps = generate(scenario, seed);
		const size_t index = comparison.first_difference(steps);

		if (index < steps.size()) {
			comparison.story = comparison.tell(index);
			fprintf(stderr, "SHUNT_TEST_SEED=%lu SHUNT_TEST_ROUNDS=1 differs:\n%s",
				seed, comparison.story.c_str());
			steps.resize(index + 1);
			comparison.shrink(steps);
			FAIL() << "The shortest sequence found, on a connection from a to b:\n"
			       << comparison.story;
		}
		ASSERT_EQ(comparison.plain->fast_sends, 0U);
		sends += comparison.fast->sends;
		fast_sends += comparison.fast->fast_sends;
	}
	printf("%lu sequences; %zu of %zu sends left the kernel\n", rounds, fast_sends, sends);
	if (test_has_shunt() && rounds >= 10) {
		EXPECT_GT(fast_sends, sends / 4);
	}
}

/*
 * The differential test for processes that are stopped and killed. Each slot of a side is a process
 * that holds that end: the first, one that was forked, or one that was spawned with or without
 * Shunt. In the reference run none has Shunt. They check every byte against the pattern.
 */
#include "differential/chaos.h"

#include <sys/mman.h>
#include <sys/prctl.h>

#include "differential/engine.h"

namespace
{
static_assert(ACTORS_PER_SIDE == SLOTS);

constexpr size_t MOST_UNREAD = 24 * KiB, ENDLESS = SIZE_MAX;
/* Longer than any of the library's own periods. */
constexpr uint64_t LONG_STOP_MS = 1300;

struct Actor {
	pid_t pid;
	int channel;
	bool is_stopped;
};

struct State {
	Actor actors[SIDES][SLOTS];
	/* By the side that writes. */
	sequence *sequences;
	/* Who last left bytes in a ring, and the position after them. */
	pid_t ring_writer[SIDES];
	uint64_t ring_end[SIDES];
	/* A process was spawned, so that bytes may pass through a relay. */
	bool has_spawned;
	/* On RC, SIGKILL may reset the connection. Nothing can be compared after that. */
	bool may_reset, was_reset;
};

static_assert(sizeof(State) <= SCENARIO_STATE_SIZE);

State &state_of(const World &world)
{
	return *static_cast<State *>(world.state);
}

size_t number_of(const World &world, const Actor &actor)
{
	return size_t(&actor - state_of(world).actors[0]);
}

int side_of(const World &world, const Actor &actor)
{
	return int(number_of(world, actor) / SLOTS);
}

std::string name_of(const World &world, const Actor &actor)
{
	return { char('a' + side_of(world, actor)), char('0' + number_of(world, actor) % SLOTS) };
}

size_t unread_from(const World &world, int side)
{
	const sequence &sent = state_of(world).sequences[side];

	return sent.written - sent.read;
}

template <class Test> Actor *find_actor(const World &world, int side, Test test)
{
	for (int i = 0; i < SLOTS; i++)
		if (Actor &actor = state_of(world).actors[side][(world.slot + i) % SLOTS];
		    test(actor))
			return &actor;
	return nullptr;
}

Actor *find_living(const World &world, int side)
{
	return find_actor(world, side, [](const Actor &actor) { return actor.pid; });
}

Actor *find_running(const World &world, int side)
{
	return find_actor(world, side,
			  [](const Actor &actor) { return actor.pid && !actor.is_stopped; });
}

Actor *find_other(const World &world, const Actor &one)
{
	return find_actor(world, side_of(world, one),
			  [&](const Actor &actor) { return actor.pid && &actor != &one; });
}

void tell(const Actor &actor, const order &what)
{
	MUST(write(actor.channel, &what, sizeof(what)));
}

answer hear(const World &world, const Actor &actor)
{
	pollfd entry = { actor.channel, POLLIN, 0 };
	State &state = state_of(world);
	answer result;

	while (!MUST(poll(&entry, 1, 20)))
		CHECK_EQ(kill(actor.pid, 0), 0);
	CHECK_EQ(read(actor.channel, &result, sizeof(result)), sizeof(result));
	state.was_reset |= state.may_reset && result.error == ECONNRESET;
	return result;
}

order order_for(order_kind kind, size_t amount = 0)
{
	return { kind, amount, 64 * KiB, 0, false, 0 };
}

answer ask(const World &world, const Actor &actor, const order &what)
{
	tell(actor, what);
	return hear(world, actor);
}

void report_answer(const World &world, const answer &result)
{
	world.report(" = %zu %s", result.amount, result.error ? strerrordesc_np(result.error) : "");
}

void set_stopped(Actor &actor, bool stopped)
{
	MUST(kill(actor.pid, stopped ? SIGSTOP : SIGCONT));
	actor.is_stopped = stopped;
}

/* Takes the last of its messages too, since the channel goes to the slot's next actor. */
void await_end(const World &world, Actor &actor)
{
	order message;

	AWAIT(kill(actor.pid, 0));
	actor.pid = 0;
	actor.is_stopped = false;
	for (const int fd :
	     { actor.channel, ACTOR_FIRST_CHANNEL_FD + (int)number_of(world, actor) })
		while (recv(fd, &message, sizeof(message), MSG_DONTWAIT) > 0)
			continue;
}

void end_by_signal(const World &world, Actor &actor, int signal)
{
	state_of(world).may_reset |=
		signal == SIGKILL && test_path() == SHUNT_PATH_RDMA && !world.is_reference;
	MUST(kill(actor.pid, signal));
	if (actor.is_stopped && signal != SIGKILL)
		kill(actor.pid, SIGCONT);
	await_end(world, actor);
}

/* Returns whether the byte went fast. */
bool pass_byte(const World &world, const Actor &from, const Actor &to)
{
	const answer sent = ask(world, from, order_for(ORDER_SEND, 1));
	const size_t unread = unread_from(world, side_of(world, from));
	const answer received = ask(world, to, order_for(ORDER_RECEIVE, unread));

	CHECK(state_of(world).was_reset || (sent.amount && received.amount == unread));
	return sent.fast;
}

/* Ends all actors, and connects two new ones. At least the direction from a to b is fast. */
void start_afresh(World &world, bool both_ways)
{
	State &state = state_of(world);
	Actor &a = state.actors[0][0], &b = state.actors[1][0];

	for (auto &side : state.actors)
		for (Actor &actor : side)
			if (actor.pid)
				end_by_signal(world, actor, SIGKILL);
	state.has_spawned = state.may_reset = false;
	for (Actor *actor : { &a, &b }) {
		sequence &sent = state.sequences[side_of(world, *actor)];

		sent = { sent.seed + SIDES, 0, 0 };
		state.ring_end[side_of(world, *actor)] = 0;
		actor->pid = actor_start(world.is_reference ? PEER_PLAIN : PEER_SHUNT,
					 number_of(world, *actor), -1);
	}
	ask(world, a, order_for(ORDER_CONNECT, ask(world, b, order_for(ORDER_LISTEN)).amount));
	ask(world, b, order_for(ORDER_ACCEPT));
	for (int round = 0; !world.is_reference && test_has_shunt(); round++) {
		const bool is_fast = pass_byte(world, a, b);

		if ((!both_ways || pass_byte(world, b, a)) && is_fast)
			break;
		if (round > 16)
			usleep(1000);
		/* RDMA takes long to load in an emulated guest. */
		if (test_path() == SHUNT_PATH_RDMA)
			alarm(STEP_LIMIT_SECONDS);
	}
}

void open_channels(World &world)
{
	State &state = state_of(world);
	const int memory = MUST(memfd_create("sequences", MFD_CLOEXEC));

	/* Actors that have lost their parents come here, and are gone as soon as they end. */
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
	signal(SIGCHLD, SIG_IGN);
	MUST(ftruncate(memory, SIDES * sizeof(sequence)));
	MUST(dup2(memory, ACTOR_SEQUENCES_FD));
	state.sequences = static_cast<sequence *>(mmap(
		nullptr, SIDES * sizeof(sequence), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0));
	CHECK(state.sequences != MAP_FAILED);
	state.sequences[1].seed = 1;
	for (auto &side : state.actors) {
		for (Actor &actor : side) {
			int pair[2];

			MUST(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair));
			MUST(dup2(pair[1], ACTOR_FIRST_CHANNEL_FD + (int)number_of(world, actor)));
			actor.channel = pair[0];
		}
	}
	start_afresh(world, true);
}

void kill_actors(void *state)
{
	for (const auto &side : static_cast<State *>(state)->actors)
		for (const Actor &actor : side)
			if (actor.pid)
				kill(actor.pid, SIGKILL);
}

order pick_transfer(order_kind kind, size_t amount, uint64_t *random)
{
	order what = order_for(kind, amount);

	what.piece = pick(random, { 1 * KiB, 5 * KiB + 1, 64 * KiB, 2 * MiB });
	what.polls = random_below(random, 2);
	return what;
}

void send_some(World &world, uint64_t *random)
{
	State &state = state_of(world);
	const Actor *const actor = find_running(world, world.side);
	const size_t size = std::min(random_size(random, 8 * KiB),
				     MOST_UNREAD - unread_from(world, world.side));

	if (!actor || !size)
		return world.report("nothing");
	world.report("%s sends %zu", name_of(world, *actor).c_str(), size);

	const answer sent = ask(world, *actor, pick_transfer(ORDER_SEND, size, random));

	report_answer(world, sent);
	if (sent.fast) {
		state.ring_writer[world.side] = actor->pid;
		state.ring_end[world.side] = state.sequences[world.side].written;
	}
	/* A socket that several processes hold belongs on the kernel. */
	if (!find_other(world, *actor) && !find_other(world, *find_living(world, !world.side)))
		world.count_send(sent.fast);
}

void receive_some(World &world, uint64_t *random)
{
	const Actor *const actor = find_running(world, world.side);
	const size_t unread = unread_from(world, !world.side);
	order what = pick_transfer(ORDER_RECEIVE, std::min(random_size(random, 64 * KiB), unread),
				   random);

	if (!actor)
		return world.report("nothing");
	if (!unread)
		what = { ORDER_RECEIVE, 1, 1, MSG_DONTWAIT, false, 0 };
	world.report("%s receives %zu", name_of(world, *actor).c_str(), what.amount);
	report_answer(world, ask(world, *actor, what));
}

/* Gives the connection a chance to turn fast, which it must not take while it is shared. */
void play(World &world, uint64_t *random)
{
	const Actor *const from = find_running(world, world.side);
	const Actor *const to = find_running(world, !world.side);
	const bool both_ways = random_below(random, 2);
	/* Only a run whose length was asked for has the time. */
	const bool is_long =
		random_below(random, 40) == 0 && getenv("SHUNT_TEST_ROUNDS") &&
		find_actor(world, world.side, [](const Actor &actor) { return actor.is_stopped; });
	const uint64_t stop = time_now_ms() + (is_long && !world.is_reference ? LONG_STOP_MS : 0);

	if (!from || !to)
		return world.report("nothing");
	world.report("%s passes bytes to %s%s%s", name_of(world, *from).c_str(),
		     name_of(world, *to).c_str(), both_ways ? " and back" : "",
		     is_long ? " for a long time" : "");
	for (int round = 0; round < (world.is_reference ? 1 : 12) || time_now_ms() < stop;
	     round++) {
		pass_byte(world, *from, *to);
		if (both_ways)
			pass_byte(world, *to, *from);
		if (round >= 12)
			usleep(1000);
	}
}

template <order_kind kind> void share(World &world, uint64_t *random)
{
	const Actor *const parent = find_running(world, world.side);
	Actor *const child =
		find_actor(world, world.side, [](const Actor &actor) { return !actor.pid; });

	if (!parent || !child)
		return world.report("nothing");

	order what = order_for(kind, number_of(world, *child));

	what.signal = pick(random, { 0, 0, SIGSTOP });
	world.report("%s %s %s%s%s", name_of(world, *parent).c_str(),
		     kind == ORDER_FORK ? "forks" : "spawns", name_of(world, *child).c_str(),
		     kind == ORDER_SPAWN_PLAIN ? " without Shunt" : "",
		     what.signal ? ", and stops it at once" : "");
	child->pid = (pid_t)ask(world, *parent, what).amount;
	child->is_stopped = what.signal;
	state_of(world).has_spawned |= kind != ORDER_FORK;
}

void stop_or_continue(World &world, uint64_t *)
{
	Actor &actor = *find_living(world, world.side);

	set_stopped(actor, !actor.is_stopped);
	world.report("%s is %s", name_of(world, actor).c_str(),
		     actor.is_stopped ? "stopped" : "continued");
}

/* Only the process that wrote to a ring can tell that a killed reader left bytes in it. */
bool is_blind_to_loss(const World &world, const Actor &actor)
{
	const State &state = state_of(world);
	const int side = side_of(world, actor);

	return state.sequences[side].read < state.ring_end[side] &&
	       state.ring_writer[side] != actor.pid;
}

/* After the last of a side, the other side reads to the end, which tells whether all was read. */
void end_one(World &world, uint64_t *random)
{
	Actor &actor = *find_living(world, world.side);
	const bool is_last = !find_other(world, actor);
	const int signal = pick(random, { SIGKILL, SIGKILL, SIGTERM, SIGTERM, 0 });
	const order_kind kind = pick(random, { ORDER_CLOSE, ORDER_EXIT });

	if (is_last && random_below(random, 2))
		return world.report("nothing");
	/* Bytes that are still on their way would not count as unread. */
	if (is_last && (state_of(world).has_spawned || test_path() == SHUNT_PATH_RDMA)) {
		set_stopped(actor, false);
		if (!state_of(world).may_reset)
			ask(world, actor, order_for(ORDER_AWAIT));
	}
	world.report("%s ", name_of(world, actor).c_str());
	if (signal) {
		world.report("gets signal %d", signal);
		end_by_signal(world, actor, signal);
	} else {
		world.report(kind == ORDER_CLOSE ? "closes" : "exits");
		set_stopped(actor, false);
		tell(actor, order_for(kind));
		await_end(world, actor);
	}
	if (!is_last)
		return;

	Actor &reader = *find_living(world, !world.side);

	set_stopped(reader, false);
	world.report(" with %zu unread; %s reads to the end", unread_from(world, !world.side),
		     name_of(world, reader).c_str());

	answer last = ask(world, reader, pick_transfer(ORDER_RECEIVE, ENDLESS, random));

	if (signal && !last.error && is_blind_to_loss(world, reader))
		last.error = ECONNRESET;
	report_answer(world, last);
	world.report("; a new connection");
	start_afresh(world, random_below(random, 2));
}

void pause_briefly(uint64_t *random)
{
	usleep((useconds_t)random_size(random, 1000));
}

void stop_in_turns(Actor *const (&ends)[2], uint64_t *random)
{
	for (size_t turns = random_below(random, 5); turns--;) {
		Actor &actor = *ends[random_below(random, 2)];

		pause_briefly(random);
		set_stopped(actor, !actor.is_stopped);
	}
	pause_briefly(random);
	for (Actor *actor : ends)
		set_stopped(*actor, false);
}

void stop_in_mid_transfer(World &world, uint64_t *random)
{
	Actor *const from = find_running(world, world.side);
	Actor *const to = find_running(world, !world.side);
	const size_t size = test_scaled(random_size(random, 16) * 128 * KiB);
	const size_t unread = unread_from(world, world.side);

	if (!from || !to)
		return world.report("nothing");
	world.report("%s sends %zu to %s, and both are stopped at times",
		     name_of(world, *from).c_str(), size, name_of(world, *to).c_str());
	tell(*from, pick_transfer(ORDER_SEND, size, random));
	tell(*to, pick_transfer(ORDER_RECEIVE, unread + size, random));
	stop_in_turns({ from, to }, random);
	report_answer(world, hear(world, *from));
	report_answer(world, hear(world, *to));
}

/* A reader gets all that its writer was told had been sent, and a writer is not left hanging. */
void kill_in_mid_transfer(World &world, uint64_t *random)
{
	Actor *const from = find_running(world, world.side);
	Actor *const to = find_running(world, !world.side);
	const int signal = pick(random, { SIGKILL, SIGTERM });
	Actor *const victim = pick(random, { from, from, to });
	const sequence &sent = state_of(world).sequences[world.side];

	if (!from || !to || find_other(world, *victim))
		return world.report("nothing");
	world.report("%s sends to %s until %s gets signal %d", name_of(world, *from).c_str(),
		     name_of(world, *to).c_str(), name_of(world, *victim).c_str(), signal);
	/* Input that the writer left unread would make its end a reset. */
	ask(world, *from, order_for(ORDER_RECEIVE, unread_from(world, !world.side)));
	tell(*from, pick_transfer(ORDER_SEND, ENDLESS, random));
	tell(*to, pick_transfer(ORDER_RECEIVE, ENDLESS, random));
	stop_in_turns({ from, to }, random);
	end_by_signal(world, *victim, signal);

	const int error = hear(world, victim == from ? *to : *from).error;

	if (victim == to)
		world.report("; the send fails with %s", error == ECONNRESET || error == EPIPE
								 ? "ECONNRESET or EPIPE"
								 : strerrordesc_np(error));
	else
		world.report("; %s after %s", error ? strerrordesc_np(error) : "a clean end",
			     sent.read >= sent.written ? "all" : "too little");
	world.report("; a new connection");
	start_afresh(world, random_below(random, 2));
}

template <void (*run)(World &, uint64_t *)> void unless_reset(World &world, uint64_t *random)
{
	if (!state_of(world).was_reset)
		run(world, random);
	if (state_of(world).was_reset)
		world.excuse();
}

TEST(Differential, ProcessesThatAreStoppedAndKilled)
{
	differential_check({ open_channels,
			     [](const World &) {},
			     { { 30, unless_reset<send_some> },
			       { 14, unless_reset<receive_some> },
			       { 5, unless_reset<play> },
			       { 3, unless_reset<share<ORDER_FORK>> },
			       { 2, unless_reset<share<ORDER_SPAWN>> },
			       { 2, unless_reset<share<ORDER_SPAWN_PLAIN>> },
			       { 5, unless_reset<stop_or_continue> },
			       { 12, unless_reset<end_one> },
			       { 2, unless_reset<stop_in_mid_transfer> },
			       { 2, unless_reset<kill_in_mid_transfer> } },
			     14,
			     kill_actors });
}
} // namespace

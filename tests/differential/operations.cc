/* Operations that suit any kind of socket. */
#include <sys/select.h>

#include <utility>

#include "differential/engine.h"

namespace
{
std::string names_of(uint32_t events)
{
	const std::pair<uint32_t, const char *> names[] = {
		{ EPOLLIN, "IN" },   { EPOLLPRI, "PRI" },	  { EPOLLOUT, "OUT" },
		{ EPOLLERR, "ERR" }, { EPOLLHUP, "HUP" },	  { EPOLLRDHUP, "RDHUP" },
		{ EPOLLET, "ET" },   { EPOLLONESHOT, "ONESHOT" }, { POLLNVAL, "NVAL" },
	};
	std::string text;

	for (const auto &[bit, name] : names) {
		if (events & bit)
			text += std::string(text.empty() ? "" : "|") + name;
		events &= ~bit;
	}
	return events || text.empty() ? text + std::to_string(events) : text;
}

uint32_t pick_events(uint64_t *random)
{
	return pick<uint32_t>(random, { EPOLLIN, EPOLLIN, EPOLLOUT, EPOLLIN | EPOLLOUT,
					EPOLLIN | EPOLLRDHUP, EPOLLRDHUP, 0,
					EPOLLIN | EPOLLPRI | EPOLLOUT | EPOLLRDHUP });
}

template <void (*run)(World &, uint64_t *)> void unless_borrowed(World &world, uint64_t *random)
{
	if (world.is_borrowed)
		return world.report("nothing");
	run(world, random);
}

void duplicate(World &world, uint64_t *random)
{
	const size_t slot = random_below(random, SLOTS);
	int &target = world.fds[world.side][slot];
	/* Fixed numbers, since the number is part of what identifies a member of an epoll set. */
	const int number = target < 0 ? 100 + world.side * SLOTS + (int)slot : target;

	world.report("dup2 to slot %zu", slot);
	if (world.report_result(std::min(world.calls.dup2(world.fd, number), 0)) == 0)
		target = number;
}

void close_one(World &world, uint64_t *random)
{
	const int *const slots = world.fds[world.side];

	/* Little can happen after the last close, so that one is rarer. */
	if (std::count(slots, slots + SLOTS, -1) == SLOTS - 1 && random_below(random, 3))
		return world.report("nothing");
	world.report("close");
	world.report_result(world.calls.close(world.fd));
	world.fds[world.side][world.slot] = -1;
	world.has_closed_member |= world.was_shared && world.was_member[world.side][world.slot];
}

void set_mode(World &world, uint64_t *random)
{
	const int non_blocking = random_below(random, 4) != 0;

	world.report("ioctl(FIONBIO, %d)", non_blocking);
	world.report_result(world.calls.ioctl(world.fd, FIONBIO, &non_blocking));
}

void count_unread(World &world, uint64_t *)
{
	int count = 0;

	world.report("ioctl(FIONREAD)");
	world.report_result(world.calls.ioctl(world.fd, FIONREAD, &count) ? -1 : count);
}

void take_error(World &world, uint64_t *)
{
	int error = 0;
	socklen_t size = sizeof(error);

	world.report("getsockopt(SO_ERROR)");
	world.calls.getsockopt(world.fd, SOL_SOCKET, SO_ERROR, &error, &size);
	world.report_result(error);
}

void poll_both(World &world, uint64_t *random)
{
	const uint32_t events = pick_events(random);
	pollfd fds[] = { { world.fd, (short)events, 0 },
			 { world.any(!world.side), (short)events, 0 } };

	world.report("poll(this and the other side, %s)", names_of(events).c_str());
	world.report_result(world.calls.poll(fds, 2, 0));
	for (const pollfd &entry : fds)
		world.report(" %s", names_of((uint16_t)entry.revents).c_str());
}

void select_one(World &world, uint64_t *)
{
	fd_set sets[3] = {};
	timeval zero{};

	if (world.fd < 0)
		return world.report("nothing");
	for (fd_set &set : sets)
		FD_SET(world.fd, &set);
	world.report("select");
	world.report_result(world.calls.select(world.fd + 1, &sets[0], &sets[1], &sets[2], &zero));
	for (const fd_set &set : sets)
		world.report(" %d", FD_ISSET(world.fd, &set));
}

void control_set(World &world, uint64_t *random)
{
	static const char *const names[] = { "", "ADD", "DEL", "MOD" };
	const size_t set = random_below(random, SETS);
	const int operation = pick(random, { EPOLL_CTL_ADD, EPOLL_CTL_ADD, EPOLL_CTL_MOD,
					     EPOLL_CTL_MOD, EPOLL_CTL_DEL });
	epoll_event event = { pick_events(random), {} };

	event.events |= pick<uint32_t>(random, { 0, 0, EPOLLET, EPOLLET, EPOLLONESHOT });
	world.epoll_modes |= event.events;
	world.was_member[world.side][world.slot] |= operation == EPOLL_CTL_ADD;
	event.data.u32 = (uint32_t)(world.side * SLOTS + world.slot) | (event.events & EPOLLET);
	world.report("epoll_ctl(set %zu, %s, %s)", set, names[operation],
		     names_of(event.events).c_str());
	if (!world.report_result(
		    world.calls.epoll_ctl(world.sets[set], operation, world.fd, &event)))
		world.last_events[set][world.side * SLOTS + world.slot] = 0;
}

/* The memo holds each side's readiness, and then this. */
constexpr size_t REPORTED = SIDES;

void note_readiness(const World &world)
{
	for (int side = 0; world.is_reference && side < SIDES; side++) {
		pollfd entry = { world.any(side), POLLIN | POLLPRI | POLLOUT | POLLRDHUP, 0 };

		MUST(world.calls.poll(&entry, 1, 0));
		world.memo()[side] = (uint16_t)entry.revents;
	}
}

/*
 * Edges that tell nothing new are left out. The kernel gives one for bytes that have been read
 * since, and Shunt one for a member that moves to or from the kernel, so that none is lost.
 */
bool is_news(World &world, size_t set, const epoll_event &event)
{
	const uint32_t member = event.data.u32 & ~EPOLLET, ready = event.events;
	const uint32_t earlier = std::exchange(world.last_events[set][member], ready);
	uint32_t *const memo = world.memo();

	memo[REPORTED] |= (uint32_t)world.is_reference << member;
	if (!(event.data.u32 & EPOLLET) || ready & ~memo[member / SLOTS])
		return true;
	return memo[REPORTED] >> member & 1 && (ready & (EPOLLIN | EPOLLPRI) || ready & ~earlier);
}

/* Returns whether there was any news. */
bool report_events(World &world, size_t set)
{
	epoll_event events[SIDES * SLOTS];
	std::multimap<uint32_t, uint32_t> found;

	note_readiness(world);

	const int count = MUST(world.calls.epoll_wait(world.sets[set], events, SIDES * SLOTS, 0));

	for (int i = 0; i < count; i++)
		if (is_news(world, set, events[i]))
			found.emplace(events[i].data.u32 & ~EPOLLET, (uint32_t)events[i].events);
	world.report("epoll_wait(set %zu) =", set);
	for (const auto &[member, ready] : found)
		world.report(" %c%u:%s", 'a' + (int)member / SLOTS, member % SLOTS,
			     names_of(ready).c_str());
	return !found.empty();
}

void wait_on_set(World &world, uint64_t *random)
{
	report_events(world, random_below(random, SETS));
}

void poll_set(World &world, uint64_t *random)
{
	const size_t set = random_below(random, SETS);
	pollfd entry = { world.sets[set], POLLIN, 0 };
	const bool ready = MUST(world.calls.poll(&entry, 1, 0));

	if (!(world.epoll_modes & EPOLLET))
		return world.report("poll(set %zu) = %d", set, ready);
	/* Only the events themselves show which edges are news. */
	world.report("poll(set %zu), then ", set);
	if (report_events(world, set) && !ready)
		world.report("; poll missed that");
}

void lend_to_child(World &world, uint64_t *random)
{
	const size_t count = random_below(random, 5);
	const size_t taken = std::min(count, (size_t)(world.last - world.next));

	world.report("fork; the child makes the next %zu calls and exits", count);
	world.was_shared = true;
	child_wait(in_child([&] {
		world.is_borrowed = true;
		world.index++;
		world_run(world, count);
	}));
	world.next += taken;
	world.index += taken;
}

void move_to_child(World &world, uint64_t *)
{
	const pid_t parent = getpid();

	world.report("fork; the parent exits");
	world.has_forked = world.was_shared = true;
	if (MUST(fork()))
		_exit(0);
	AWAIT(getppid() != parent);
}
} // namespace

std::vector<Operation> descriptor_operations()
{
	return { { 3, duplicate },
		 { 3, close_one },
		 { 1, set_mode },
		 { 4, count_unread },
		 { 1, take_error } };
}

std::vector<Operation> poll_operations()
{
	return { { 8, poll_both }, { 3, select_one } };
}

/* Each process has its own list of a set's fast members, so one at a time may use a set. */
std::vector<Operation> epoll_operations()
{
	return { { 14, unless_borrowed<control_set> },
		 { 18, unless_borrowed<wait_on_set> },
		 { 3, unless_borrowed<poll_set> } };
}

std::vector<Operation> fork_operations()
{
	return { { 3, unless_borrowed<lend_to_child> }, { 1, unless_borrowed<move_to_child> } };
}

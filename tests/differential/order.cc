/* The differential test for the order of epoll's list, over connections that are fast and new. */
#include <linux/sockios.h>

#include <algorithm>
#include <utility>

#include "differential/engine.h"

namespace
{
constexpr int COUNT = 6;
/* Too few for an offer. */
constexpr int WRITES_WHILE_NEW = 5;

struct Connection {
	int near, far;
	uint32_t events;
	int writes, unread;
	/* The path of the first byte that is unread. */
	bool came_fast;
	bool offered_at_once;
};

struct State {
	Connection connections[COUNT];
};

static_assert(sizeof(State) <= SCENARIO_STATE_SIZE);
static_assert(COUNT < MEMO_WORDS * sizeof(uint32_t));

Connection &connection_of(const World &world, int number)
{
	return static_cast<State *>(world.state)->connections[number];
}

int pick_number(uint64_t *random)
{
	return (int)random_below(random, COUNT);
}

void control(const World &world, int operation, int number)
{
	const Connection &connection = connection_of(world, number);
	epoll_event event = { connection.events, {} };

	event.data.fd = number;
	MUST(world.calls.epoll_ctl(world.sets[0], operation, connection.near, &event));
}

void connect_one(const World &world, int number, uint32_t mode)
{
	Connection &connection = connection_of(world, number);

	connection = { -1, -1, EPOLLIN | mode, 0, 0, false, false };
	world_connect(world, &connection.far, &connection.near);
	connection.offered_at_once =
		!world.is_reference && strcmp(status_of(connection.near).reason, "young") != 0;
}

void make_fast(const World &world, int number)
{
	Connection &connection = connection_of(world, number);

	world_make_fast(world, connection.far, connection.near);
	connection.writes = WRITES_WHILE_NEW + 1;
}

void open_connections(World &world)
{
	for (int number = 0; number < COUNT; number++) {
		connect_one(world, number, number % 2 ? uint32_t(EPOLLET) : 0);
		if (number < COUNT - 2)
			make_fast(world, number);
		control(world, EPOLL_CTL_ADD, number);
	}
}

/* Many small writes fill the congestion window, and the rest wait for a delayed acknowledgement. */
bool kernel_has_delivered(const Connection &connection)
{
	int unsent = 0, arrived = 0;

	KERNEL_CALL(SYS_ioctl, connection.far, SIOCOUTQNSD, &unsent);
	KERNEL_CALL(SYS_ioctl, connection.near, FIONREAD, &arrived);
	return !unsent && arrived;
}

void send_byte(World &world, uint64_t *random)
{
	const int number = pick_number(random);
	Connection &connection = connection_of(world, number);
	const traffic before = traffic_of(connection.far);

	world.report("write to %d", number);
	CHECK_EQ(world.calls.write(connection.far, "x", 1), 1);

	const bool fast = traffic_of(connection.far).fast_sent > before.fast_sent;

	world.count_send(fast);
	connection.writes++;
	if (!connection.unread++)
		connection.came_fast = fast;
	/* Shared memory has delivered, and a call on the socket might tell Shunt so. */
	if (test_path() == SHUNT_PATH_RDMA && !world.is_reference)
		AWAIT(net_count(connection.near, FIONREAD) == connection.unread);
	else if (!fast)
		AWAIT(kernel_has_delivered(connection));
}

/*
 * The kernel does not say when its input came, so Shunt may list that before the input of a socket
 * with a link. Nothing else may overtake.
 */
bool may_overtake(const World &world, char later, char earlier)
{
	const Connection &overtaken = connection_of(world, earlier - '0');

	return !connection_of(world, later - '0').came_fast &&
	       (overtaken.writes > WRITES_WHILE_NEW || overtaken.offered_at_once);
}

bool is_allowed(const World &world, const std::string &expected, const std::string &listed)
{
	if (!std::is_permutation(expected.begin(), expected.end(), listed.begin(), listed.end()))
		return false;
	for (size_t first = 0; first < listed.size(); first++)
		for (size_t second = first + 1; second < listed.size(); second++)
			if (expected.find(listed[first]) > expected.find(listed[second]) &&
			    !may_overtake(world, listed[first], listed[second]))
				return false;
	return true;
}

/*
 * Reads what is listed, until nothing is. The last wait matters: till then the kernel keeps a
 * level-triggered socket in its old place, whenever its next input comes.
 */
std::string serve(const World &world, int room, int timeout)
{
	epoll_event events[COUNT];
	std::string listed;
	char data[256];

	while (const int count =
		       MUST(world.calls.epoll_wait(world.sets[0], events, room, timeout))) {
		for (int i = 0; i < count; i++) {
			const int number = events[i].data.fd;
			Connection &connection = connection_of(world, number);

			/* An edge may come once more when a socket changes its path. */
			if (connection.unread) {
				listed += char('0' + number);
				CHECK_EQ(world.calls.read(connection.near, data, sizeof(data)),
					 std::exchange(connection.unread, 0));
			}
			if (connection.events & EPOLLONESHOT)
				control(world, EPOLL_CTL_MOD, number);
		}
	}
	return listed;
}

void wait_and_serve(World &world, uint64_t *random)
{
	const int room = pick(random, { 1, 2, COUNT, COUNT });
	/* A wait that sleeps leaves the sockets to be signalled, and one that does not polls them.
	 */
	const int timeout = random_below(random, 8) == 0;
	const std::string listed = serve(world, room, timeout);
	char *const expected = reinterpret_cast<char *>(world.memo());

	world.report("epoll_wait(room for %d, %d ms) lists", room, timeout);
	for (const char name : listed)
		world.report(" %c%s", name,
			     connection_of(world, name - '0').came_fast ? " (fast)" : "");
	if (world.is_reference)
		listed.copy(expected, COUNT);
	else if (is_allowed(world, expected, listed))
		world.excuse();
}

void renew(World &world, uint64_t *random)
{
	const int number = pick_number(random);
	const uint32_t mode = pick<uint32_t>(random, { 0, 0, EPOLLET, EPOLLONESHOT });

	world.report("a new connection takes the place of %d, with mode %#x", number, mode);
	MUST(world.calls.close(connection_of(world, number).near));
	MUST(world.calls.close(connection_of(world, number).far));
	connect_one(world, number, mode);
	control(world, EPOLL_CTL_ADD, number);
}

void upgrade(World &world, uint64_t *random)
{
	const int number = pick_number(random);
	const Connection &connection = connection_of(world, number);

	/* The first byte would fire it, and it would stay on the kernel until armed again. */
	if (connection.events & EPOLLONESHOT)
		return world.report("nothing");
	world.report("all input is read, and %d plays ping-pong until fast", number);
	serve(world, COUNT, 0);
	make_fast(world, number);
	serve(world, COUNT, 0);
}

void seal(World &world, uint64_t *random)
{
	const int number = pick_number(random);

	world.report("shunt_seal of %d", number);
	if (!world.is_reference)
		shunt_seal(connection_of(world, number).far);
}

/* A socket that is ready keeps its place. */
void modify(World &world, uint64_t *random)
{
	const int number = pick_number(random);
	const uint32_t mode = pick<uint32_t>(random, { 0, EPOLLET, EPOLLONESHOT });

	world.report("epoll_ctl(MOD, %d, mode %#x)", number, mode);
	connection_of(world, number).events = EPOLLIN | mode;
	control(world, EPOLL_CTL_MOD, number);
}

/* A socket that is ready goes last. */
void add_again(World &world, uint64_t *random)
{
	const int number = pick_number(random);

	world.report("epoll_ctl(DEL, %d), and ADD", number);
	control(world, EPOLL_CTL_DEL, number);
	control(world, EPOLL_CTL_ADD, number);
}

TEST(Differential, OrderOfReadiness)
{
	differential_check({ open_connections,
			     [](const World &) {},
			     { { 40, send_byte },
			       { 10, wait_and_serve },
			       { 2, renew },
			       { 2, upgrade },
			       { 1, seal },
			       { 3, modify },
			       { 2, add_again } },
			     4 });
}
} // namespace

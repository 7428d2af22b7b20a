#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "harness/harness.h"

#define CHUNK ((size_t)65536)
#define SMALL_BUFFER 2048
/* On an emulated processor the RDMA worker competes with every spinning thread of the case. */
#define UPGRADE_LIMIT_MS (test_path() == SHUNT_PATH_RDMA ? 100000U : 20000U)
/* Rounds played without a pause. The default profile offers within these, even after short links.
 */
#define EAGER_ROUNDS (test_path() == SHUNT_PATH_RDMA ? 16 : 160)
/* The kernel takes more once the peer's acknowledgements have opened its window. */
#define FILL_QUIET_MS 100

void ends_init(struct end *a, struct end *b)
{
	static uint64_t last_seed;
	struct sequence *both = shared_alloc(2 * sizeof(*both));

	both[0].seed = __atomic_add_fetch(&last_seed, 1, __ATOMIC_RELAXED);
	both[1].seed = __atomic_add_fetch(&last_seed, 1, __ATOMIC_RELAXED);
	*a = (struct end){ -1, &both[0], &both[1] };
	*b = (struct end){ -1, &both[1], &both[0] };
}

void ends_connect(struct end *client, struct end *server)
{
	const int listener = net_listen(NET_IPV4);

	ends_init(client, server);
	client->fd = net_connect(NET_IPV4, net_port(listener));
	server->fd = net_accept(listener);
	close(listener);
}

static void put_flag(int fd, bool flag)
{
	CHECK_EQ(send(fd, flag ? "Y" : "n", 1, MSG_NOSIGNAL), 1);
}

static bool get_flag(int fd)
{
	char byte = 0;
	ssize_t size;

	/* A reader goes fast only once Shunt has seen how it waits. */
	if (MUST(fcntl(fd, F_GETFL)) & O_NONBLOCK)
		net_await(fd, POLLIN);
	while ((size = recv(fd, &byte, 1, 0)) < 0 && errno == EAGAIN)
		net_await(fd, POLLIN);
	CHECK_EQ(size, 1);
	CHECK(byte == 'Y' || byte == 'n');
	return byte == 'Y';
}

/* Each end says whether it is fast. Either may be played elsewhere, and is then -1. */
static bool play_round(int leader, int follower)
{
	bool fast = false;

	if (leader >= 0)
		put_flag(leader, status_is_fast(leader));
	if (follower >= 0) {
		fast = get_flag(follower) && status_is_fast(follower);
		put_flag(follower, fast);
	}
	return leader >= 0 ? get_flag(leader) : fast;
}

static void play_until_fast(int leader, int follower)
{
	const uint64_t deadline = time_now_ms() + UPGRADE_LIMIT_MS;
	const int own = leader >= 0 ? leader : follower;
	const int other = follower >= 0 ? follower : leader;
	struct traffic before[2];

	for (int round = 0; !play_round(leader, follower); round++) {
		if (time_now_ms() > deadline)
			CASE_FAIL("not fast after %d rounds; the reasons are '%s' and '%s'", round,
				  status_of(own).reason, status_of(other).reason);
		if (round >= EAGER_ROUNDS && leader >= 0)
			usleep(1000);
	}
	before[0] = traffic_of(own);
	before[1] = traffic_of(other);
	CHECK(play_round(leader, follower));
	traffic_check_sent(own, &before[0], 1);
	traffic_check_sent(other, &before[1], 1);
}

void ends_make_fast(const struct end *a, const struct end *b)
{
	play_until_fast(a->fd, b->fd);
}

void end_make_fast(const struct end *end, bool leads)
{
	play_until_fast(leads ? end->fd : -1, leads ? -1 : end->fd);
}

static uint64_t count_of(const uint64_t *counter)
{
	return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
}

void end_prepare(const struct end *end, void *buffer, size_t size)
{
	pattern_fill(buffer, size, end->out->seed, count_of(&end->out->written));
}

void end_sent(const struct end *end, size_t size)
{
	__atomic_fetch_add(&end->out->written, size, __ATOMIC_RELEASE);
}

void end_received(const struct end *end, const void *buffer, size_t size)
{
	pattern_check(buffer, size, end->in->seed, count_of(&end->in->read));
	__atomic_fetch_add(&end->in->read, size, __ATOMIC_RELEASE);
}

size_t end_unread(const struct end *end)
{
	return count_of(&end->in->written) - count_of(&end->in->read);
}

/* Small transfers stay off the heap, so that handlers and cases that count mallocs can use them. */
static void *buffer_get(void *small, size_t size)
{
	void *buffer = size <= SMALL_BUFFER ? small : malloc(size);

	CHECK(buffer);
	return buffer;
}

static void buffer_put(void *buffer, const void *small)
{
	if (buffer != small)
		free(buffer);
}

ssize_t end_try_send(const struct end *end, size_t size, int flags)
{
	char small[SMALL_BUFFER];
	void *buffer = buffer_get(small, size);
	ssize_t sent;

	end_prepare(end, buffer, size);
	sent = send(end->fd, buffer, size, flags);
	if (sent > 0)
		end_sent(end, (size_t)sent);
	buffer_put(buffer, small);
	return sent;
}

ssize_t end_try_receive(const struct end *end, size_t size, int flags)
{
	char small[SMALL_BUFFER];
	void *buffer = buffer_get(small, size);
	const ssize_t received = recv(end->fd, buffer, size, flags);

	if (received > 0 && (flags & MSG_PEEK))
		pattern_check(buffer, (size_t)received, end->in->seed, count_of(&end->in->read));
	else if (received > 0)
		end_received(end, buffer, (size_t)received);
	buffer_put(buffer, small);
	return received;
}

static void transfer(const struct end *end, size_t size, bool sending)
{
	while (size) {
		const size_t wanted = size < CHUNK ? size : CHUNK;
		const ssize_t moved = sending ? end_try_send(end, wanted, MSG_NOSIGNAL)
					      : end_try_receive(end, wanted, 0);

		if (moved > 0)
			size -= (size_t)moved;
		else if (moved < 0 && errno == EAGAIN)
			net_await(end->fd, sending ? POLLOUT : POLLIN);
		else
			CASE_FAIL("%s gave %zd (errno: %m) with %zu bytes to go",
				  sending ? "send" : "recv", moved, size);
	}
}

void end_send(const struct end *end, size_t size)
{
	transfer(end, size, true);
}

void end_receive(const struct end *end, size_t size)
{
	transfer(end, size, false);
}

void end_send_fast(const struct end *end, size_t size)
{
	const struct traffic before = traffic_of(end->fd);

	end_send(end, size);
	traffic_check_sent(end->fd, &before, size);
}

void end_deliver(const struct end *from, const struct end *to, size_t size)
{
	end_send_fast(from, size);
	AWAIT((size_t)net_count(to->fd, FIONREAD) == end_unread(to));
}

void ends_check_fast(const struct end *a, const struct end *b)
{
	end_send_fast(a, 100);
	end_receive(b, 100);
	end_send_fast(b, 100);
	end_receive(a, 100);
}

size_t kernel_capacity(void)
{
	static const char block[64 * 1024];
	size_t total = 0;
	struct end a, b;

	ends_connect(&a, &b);
	for (long sent;
	     (sent = KERNEL_CALL(SYS_sendto, a.fd, block, sizeof(block), MSG_DONTWAIT)) > 0;)
		total += (size_t)sent;
	end_close(&a);
	end_close(&b);
	return total;
}

size_t end_fill(const struct end *end)
{
	struct pollfd entry = { .fd = end->fd, .events = POLLOUT };
	size_t total = 0, earlier;

	do {
		ssize_t sent;

		earlier = total;
		while ((sent = end_try_send(end, CHUNK, MSG_DONTWAIT | MSG_NOSIGNAL)) > 0)
			total += (size_t)sent;
		CHECK_EQ(errno, EAGAIN);
	} while (MUST(poll(&entry, 1, FILL_QUIET_MS)) || total != earlier);
	return total;
}

void end_receive_to_eof(const struct end *end)
{
	ssize_t received;

	while ((received = end_try_receive(end, CHUNK, 0)) != 0) {
		if (received < 0 && errno == EAGAIN)
			net_await(end->fd, POLLIN);
		else if (received < 0)
			CASE_FAIL("recv: %m, with %zu bytes unread", end_unread(end));
	}
	CHECK_EQ(end_unread(end), 0);
}

void end_close(struct end *end)
{
	MUST(close(end->fd));
	end->fd = -1;
}

void ends_exchange(const struct end *a, const struct end *b)
{
	end_send(a, 100);
	if (b) {
		end_receive(b, 100);
		end_send(b, 100);
	}
	end_receive(a, 100);
}

void ends_settle_on_kernel(const struct end *a, const struct end *b, const char *reason)
{
	const uint64_t deadline = time_now_ms() + UPGRADE_LIMIT_MS;
	struct traffic before;

	for (int round = 0; round < EAGER_ROUNDS; round++)
		ends_exchange(a, b);
	while (test_has_shunt() && strcmp(status_of(a->fd).reason, reason) &&
	       time_now_ms() < deadline) {
		usleep(1000);
		ends_exchange(a, b);
	}
	status_check_reason(a->fd, reason);
	before = traffic_of(a->fd);
	ends_exchange(a, b);
	CHECK_EQ(traffic_of(a->fd).kernel_sent - before.kernel_sent, 100);
}

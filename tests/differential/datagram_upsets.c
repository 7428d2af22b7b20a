/*
 * Stops, kills and replaces UDP's processes at random points, and demands what the kernel gives:
 * each datagram once, in order.
 */
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>

#include "udp/pair.h"

#define SENDERS 2
#define UPSET_STEPS 300
#define MOST_UNREAD 60

struct letter {
	uint64_t sender, number;
};

/* What the processes share. Each works until its count has reached what is wanted. */
static struct cast {
	struct net_address to;
	struct {
		_Atomic pid_t pid;
		_Atomic uint64_t wanted, sent, read;
		_Atomic bool splits; /* its next datagram, which takes that to the kernel */
	} senders[SENDERS];
	_Atomic pid_t receiver;
	_Atomic uint64_t reads_wanted, reads, fast_reads;
	_Atomic bool forks; /* the receiver, and leaves the socket to its child */
} * cast;

static struct {
	uint64_t seed, random;
	size_t step;
} run;

static size_t below(size_t limit)
{
	return random_below(&run.random, limit);
}

static void act_as_sender(uint64_t index)
{
	const int fd = net_socket(NET_IPV4, SOCK_DGRAM);
	__auto_type self = &cast->senders[index];

	for (;; self->sent++) {
		const struct letter letter = { index, self->sent };
		size_t first;

		AWAIT(self->wanted > self->sent);
		first = atomic_exchange(&self->splits, false) ? 4 : 0;
		if (first)
			MUST(sendto(fd, &letter, first, MSG_MORE, &cast->to.any, cast->to.size));
		MUST(sendto(fd, (const char *)&letter + first, sizeof(letter) - first, 0,
			    &cast->to.any, cast->to.size));
	}
}

static void read_letter(int fd)
{
	const uint64_t fast = status_of(fd).fast_bytes_received;
	struct letter letter;

	CHECK_EQ(recv(fd, &letter, sizeof(letter), 0), sizeof(letter));
	CHECK(letter.sender < SENDERS);
	if (letter.number != cast->senders[letter.sender].read++)
		CASE_FAIL("seed %" PRIu64 ": datagram %" PRIu64 " came in place of %" PRIu64,
			  run.seed, letter.number, cast->senders[letter.sender].read - 1);
	cast->fast_reads += status_of(fd).fast_bytes_received != fast;
	cast->reads++;
}

static void act_as_receiver(void)
{
	const int fd = net_socket(NET_IPV4, SOCK_DGRAM);

	cast->to = net_address_for(
		NET_IPV4,
		net_bind(fd, NET_IPV4, ntohs(((struct sockaddr_in *)&cast->to.storage)->sin_port)));
	for (cast->receiver = getpid();;) {
		AWAIT(cast->forks || cast->reads_wanted > cast->reads);
		if (!cast->forks) {
			read_letter(fd);
			continue;
		}
		if (MUST(fork()))
			_exit(0);
		cast->receiver = getpid();
		cast->forks = false;
	}
}

static void end_process(pid_t pid)
{
	kill(pid, SIGKILL);
	CHECK_EQ(child_wait(pid), -SIGKILL);
}

static void start_sender(uint64_t index)
{
	const pid_t child = MUST(fork());

	if (!child)
		act_as_sender(index);
	cast->senders[index].pid = child;
}

/* What its forerunner had not read is gone, as on the kernel. */
static void start_receiver(void)
{
	cast->receiver = 0;
	cast->reads_wanted = cast->reads;
	for (size_t i = 0; i < SENDERS; i++)
		cast->senders[i].read = cast->senders[i].sent;
	if (!MUST(fork()))
		act_as_receiver();
	AWAIT(cast->receiver);
}

static uint64_t count_unread(void)
{
	uint64_t unread = 0;

	for (size_t i = 0; i < SENDERS; i++)
		unread += cast->senders[i].sent - cast->senders[i].read;
	return unread;
}

static void await_sends(void)
{
	for (size_t i = 0; i < SENDERS; i++)
		AWAIT(cast->senders[i].sent == cast->senders[i].wanted);
}

static void upset_once(void)
{
	const size_t action = below(60), index = below(SENDERS);
	const uint64_t unread = count_unread();
	const pid_t receiver = cast->receiver, sender = cast->senders[index].pid;

	/* Both ends are at work while the rest happens. */
	cast->reads_wanted += below(2) ? unread : below(unread + 1);
	if (unread < MOST_UNREAD)
		cast->senders[index].wanted += below(12);
	usleep((useconds_t)below(150));
	if (action < 4) {
		child_stop(receiver);
		await_sends();
		kill(receiver, SIGCONT);
	} else if (action < 8) {
		child_stop(sender);
		usleep((useconds_t)below(500));
		kill(sender, SIGCONT);
	} else if (action == 8) {
		await_sends();
		end_process(receiver);
		start_receiver();
	} else if (action == 9) {
		cast->forks = true;
		CHECK_EQ(child_wait(receiver), 0);
		AWAIT(!cast->forks);
	} else if (action == 10) {
		await_sends();
		end_process(sender);
		/* The next has another port, and no order holds between two sockets. */
		AWAIT(cast->reads == cast->reads_wanted);
		cast->reads_wanted += count_unread();
		start_sender(index);
	} else if (action == 11) {
		cast->senders[index].splits = true;
	}
	await_sends();
	AWAIT(cast->reads == cast->reads_wanted);
}

TEST_IN_C(ShmDatagramDifferential, StopsKillsAndRestartsLoseAndReorderNothing)
{
	const uint64_t first = test_number("SHUNT_TEST_SEED", 1);
	const size_t rounds = 1 + test_number("SHUNT_TEST_ROUNDS", 100) / 100;
	uint64_t fast_reads = 0;

	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
	for (run.seed = first; run.seed < first + rounds; run.seed++) {
		run.random = run.seed;
		cast = shared_alloc(sizeof(*cast));
		start_receiver();
		for (size_t i = 0; i < SENDERS; i++)
			start_sender(i);
		for (run.step = 0; run.step < UPSET_STEPS; run.step++)
			upset_once();
		cast->reads_wanted += count_unread();
		AWAIT(cast->reads == cast->reads_wanted);
		end_process(cast->receiver);
		for (size_t i = 0; i < SENDERS; i++)
			end_process(cast->senders[i].pid);
		fast_reads += cast->fast_reads;
	}
	CHECK_EQ(fast_reads > 0, test_has_shunt());
}

/*
 * Random traffic on many connections, some never read until the end, while links fail and processes
 * are stopped and killed. The model is the kernel's: every byte that a send accepted arrives in
 * order, with no further call by its sender, and then a clean end. Only SIGKILL may give a reset.
 *
 * In each round either guest has an actor, a new process that does as its parent orders. One is the
 * victim. SHUNT_TEST_SEED names the first round, which fixes its fault and its ending.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "transport/rdma/hosts/hosts.h"

#define LINKS 12
#define ALL ((1U << LINKS) - 1)
#define LONGEST_SEND (96 * KIB)

enum fault {
	NO_FAULT,
	BLACK_HOLE,
	QP_ERROR,
	ONE_WAY_HOLE,
	FAULTS
};

/* As many as FAULTS has no factor of, so that consecutive rounds meet every pair. */
enum ending {
	STOPS,
	IDLES,
	IS_TERMINATED,
	CLOSES,
	FORKS,
	EXITS,
	SHUTS_DOWN,
	EXECS,
	IS_KILLED,
	ENDINGS
};

enum setup {
	NO_REQUEST,
	CONNECT,
	FAIL_QPS,
	END,
	ANSWER
};

static struct actor {
	pid_t pid;
	enum ending ending;
	struct end ends[LINKS];
	/* The connections to use, one bit each. */
	_Atomic unsigned int sends, receives;
	_Atomic enum setup setup;
	/* The most that each connection may have accepted, counting the send in progress. */
	_Atomic uint64_t offered[LINKS];
	/* 1 after a clean end, or a negative errno. */
	_Atomic int outcome[LINKS];
} * actor;

static void send_some(size_t link, uint64_t *seed)
{
	const struct end *end = &actor->ends[link];
	/* Runs of small sends fill the send queue, and large ones the buffers. */
	const bool small = random_below(seed, 4) == 0;

	for (size_t count = small ? random_size(seed, 200) : 1; count; count--) {
		const size_t size = 1 + random_below(seed, small ? 100 : LONGEST_SEND);

		actor->offered[link] = end->out->written + size;
		if (end_try_send(end, size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
			CHECK_EQ(errno, EAGAIN);
			count = 1;
		}
		actor->offered[link] = end->out->written;
	}
}

static void receive_some(size_t link, uint64_t *seed)
{
	const ssize_t size = end_try_receive(
		&actor->ends[link], 1 + random_below(seed, 2 * LONGEST_SEND), MSG_DONTWAIT);

	if (!size || (size < 0 && errno != EAGAIN))
		actor->outcome[link] = size ? -errno : 1;
}

static void end_as_ordered(void)
{
	for (size_t i = 0; i < LINKS; i++) {
		if (actor->ending == CLOSES)
			MUST(close(actor->ends[i].fd));
		else if (actor->ending == SHUTS_DOWN)
			MUST(shutdown(actor->ends[i].fd, SHUT_WR));
		else
			MUST(fcntl(actor->ends[i].fd, F_SETFD, FD_CLOEXEC));
	}
	if (actor->ending == EXECS)
		MUST(execl("/bin/true", "true", NULL));
	if (actor->ending == FORKS && !MUST(fork())) {
		for (size_t i = 0; i < LINKS; i++)
			if (end_try_send(&actor->ends[i], 100, MSG_DONTWAIT) < 0)
				CHECK_EQ(errno, EAGAIN);
		_exit(0);
	}
	if (actor->ending == FORKS)
		MUST(wait(NULL));
	if (actor->ending == FORKS || actor->ending == EXITS)
		_exit(0);
}

static void run_request(enum setup setup, uint64_t *seed)
{
	if (setup == CONNECT) {
		hosts_connect_many_fast(actor->ends, LINKS);
		for (size_t i = 0; i < LINKS; i++)
			if (random_below(seed, 2))
				net_set_option(actor->ends[i].fd, SOL_SOCKET, SO_SNDBUF, 40000);
	} else if (setup == FAIL_QPS && test_has_shunt()) {
		queue_pairs_fail();
	} else if (setup == END) {
		end_as_ordered();
	}
	actor->setup = NO_REQUEST;
}

static _Noreturn void act(uint64_t seed)
{
	for (;;) {
		const enum setup setup = actor->setup;
		const size_t link = random_below(&seed, LINKS);

		if (setup)
			run_request(setup, &seed);
		if (actor->sends >> link & 1)
			send_some(link, &seed);
		if (actor->receives >> link & 1 && !actor->outcome[link])
			receive_some(link, &seed);
		if (!link)
			usleep(1000);
	}
}

static void order(enum setup setup)
{
	actor->setup = setup;
	AWAIT(!actor->setup);
}

static void let_run(uint64_t *seed)
{
	for (size_t stops = random_below(seed, 4);; stops--) {
		usleep((unsigned int)random_below(seed, 100000));
		if (!stops)
			return;
		child_stop(actor->pid);
		usleep((unsigned int)random_size(seed, 400000));
		MUST(kill(actor->pid, SIGCONT));
	}
}

static void inject(enum fault fault, bool here)
{
	if (fault == BLACK_HOLE || (fault == ONE_WAY_HOLE && here))
		packets_rule("drop");
	else if (fault == QP_ERROR && here)
		order(FAIL_QPS);
	hosts_meet();
}

static uint64_t read_on(size_t link)
{
	return __atomic_load_n(&actor->ends[link].in->read, __ATOMIC_ACQUIRE);
}

/* The sender is not sending any more, and the receiver must get what it did send. */
static void check_delivery(bool receives, bool ends, bool may_reset)
{
	if (receives)
		actor->receives = ALL;
	for (size_t i = 0; i < LINKS; i++) {
		const uint64_t written = actor->ends[i].out->written, offered = actor->offered[i];
		const uint64_t least = hosts_trade(written);
		const uint64_t most = hosts_trade(offered > written ? offered : written);

		if (!receives)
			continue;
		AWAIT(actor->outcome[i] || (!ends && read_on(i) >= least));
		CHECK(read_on(i) <= most);
		if (may_reset && actor->outcome[i] == -ECONNRESET)
			continue;
		CHECK_EQ(actor->outcome[i], ends);
		CHECK(read_on(i) >= least);
	}
	hosts_meet();
}

/* Returns whether the actor is still there. */
static bool end_victim(enum fault fault)
{
	const enum ending ending = actor->ending;
	const int number = ending == IS_KILLED ? SIGKILL : SIGTERM;

	if (ending == IS_KILLED || ending == IS_TERMINATED) {
		MUST(kill(actor->pid, number));
		CHECK_EQ(child_wait(actor->pid), -number);
		return false;
	}
	/* Only a running process can send again what a failed link had taken. */
	if (ending == STOPS && !fault) {
		child_stop(actor->pid);
		return true;
	}
	actor->sends = actor->receives = 0;
	if (ending == FORKS || ending == EXITS || ending == EXECS) {
		actor->setup = END;
		CHECK_EQ(child_wait(actor->pid), 0);
		return false;
	}
	order(END);
	return true;
}

static void play_round(uint64_t round)
{
	const enum fault fault = (enum fault)(round % FAULTS);
	const enum ending ending = (enum ending)(round % ENDINGS);
	uint64_t shared = round, own = 2 * round + is_server;
	const bool is_victim = random_below(&shared, 2) == is_server;
	const bool fails_here = random_below(&shared, 2) == is_server;
	const bool fails_early = random_below(&shared, 3) == 0;
	const unsigned int read_early = (unsigned int)random_below(&own, ALL + 1);
	bool lives = true;
	pid_t pid;

	printf("round %lu: fault %d, ending %d%s\n", round, fault, ending,
	       is_victim ? ", here" : "");
	fflush(stdout);
	actor = shared_alloc(sizeof(*actor));
	actor->ending = ending;
	for (size_t i = 0; i < LINKS; i++)
		actor->ends[i] = hosts_new_end();
	pid = MUST(fork());
	if (!pid)
		act(own);
	actor->pid = pid;
	order(CONNECT);
	hosts_meet();

	actor->receives = read_early;
	actor->sends = (unsigned int)random_below(&shared, ALL + 1);
	inject(fails_early ? fault : NO_FAULT, fails_here);
	let_run(&own);
	/* The victim reads everything, or the kernel too would answer its end with a reset. */
	actor->sends = 0;
	order(ANSWER);
	check_delivery(is_victim, false, false);

	inject(fails_early ? NO_FAULT : fault, fails_here);
	actor->sends = is_victim ? ALL : 0;
	let_run(&own);
	if (is_victim)
		lives = end_victim(fault);
	check_delivery(!is_victim, ending > IDLES, ending == IS_KILLED);

	if (lives) {
		MUST(kill(pid, SIGKILL));
		CHECK_EQ(child_wait(pid), -SIGKILL);
	}
	packets_heal();
	hosts_meet();
}

static void play_rounds(bool with_faults)
{
	const uint64_t first = test_number("SHUNT_TEST_SEED", 0);

	for (uint64_t round = first; round < first + test_number("SHUNT_TEST_ROUNDS", 4); round++)
		if ((round % FAULTS != NO_FAULT) == with_faults)
			play_round(round);
}

TEST_IN_C(Chaos, DeliversWhatTheKernelWouldAcrossFaults)
{
	hosts_begin_with_default_timeout();
	play_rounds(true);
	hosts_end();
}

/* Under the default timeout, a guest that the host holds up would be a fault. */
TEST_IN_C(Chaos, DeliversWhatTheKernelWouldOverLinksThatWork)
{
	hosts_begin();
	play_rounds(false);
	hosts_end();
}

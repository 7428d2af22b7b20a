/* A dead fabric meets a full kernel socket, or many links. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "transport/rdma/hosts/hosts.h"

#define TIMEOUT_MS 750
#define LINKS 12
/* More than a socket takes with the largest buffer that it may ask for. */
#define LARGE (1536 * KIB)

static void cut_fabric(void)
{
	hosts_meet();
	packets_rule("drop");
	hosts_meet();
}

TEST_IN_C(Resend, GoesOnWhileTheWriterIsAway)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	net_set_option(end.fd, SOL_SOCKET, SO_SNDBUF, 40000);
	cut_fabric();
	if (is_server)
		end_receive(&end, 200000);
	else
		end_send_fast(&end, 200000);
	hosts_meet();
	hosts_ping(&end, 100);
	hosts_end();
}

static void send_from_child(const struct end *end)
{
	const pid_t child = MUST(fork());

	if (!child) {
		end_send(end, 100);
		_exit(0);
	}
}

enum {
	CLOSED,
	SHUT_DOWN,
	FORKED,
	EXITED,
	WAYS
};

/* The reader begins only when the writer has gone, so none of these calls may wait for it. */
static void leave_with_resends(size_t size, void (*leave)(void))
{
	struct end ends[WAYS];
	pid_t child;

	for (size_t i = 0; i < WAYS; i++)
		ends[i] = hosts_new_end();
	child = is_server ? MUST(fork()) : 0;
	if (child) {
		CHECK_EQ(child_wait(child), 0);
		hosts_meet();
		hosts_end();
		return;
	}
	hosts_connect_many_fast(ends, WAYS);
	cut_fabric();
	for (size_t i = 0; i < WAYS && is_server; i++) {
		MUST(fcntl(ends[i].fd, F_SETFD, FD_CLOEXEC));
		net_set_option(ends[i].fd, SOL_SOCKET, SO_SNDBUF, 40000);
		end_send(&ends[i], size);
	}
	if (is_server) {
		end_close(&ends[CLOSED]);
		MUST(shutdown(ends[SHUT_DOWN].fd, SHUT_WR));
		CHECK_EQ(net_option(ends[SHUT_DOWN].fd, SOL_SOCKET, SO_SNDBUF), 80000);
		send_from_child(&ends[FORKED]);
		leave();
	}
	hosts_meet();
	for (size_t i = 0; i < WAYS; i++)
		end_receive(&ends[i], size + (i == FORKED ? 100 : 0));
	for (size_t i = 0; i < WAYS; i++)
		CHECK_EQ(end_try_receive(&ends[i], 1, 0), 0);
	hosts_end();
}

static void leave_by_exit(void)
{
	_exit(0);
}

static void leave_by_exec(void)
{
	MUST(execl("/bin/true", "true", NULL));
}

/* The links last until all the sends are in their rings. */
static void begin_with_large_rings(void)
{
	case_restart_with("SHUNT_RDMA_TIMEOUT=3s", "SHUNT_RING_SIZE=2M", NULL);
	hosts_begin();
}

TEST_IN_C(Resend, LeavesTheSendBufferAsItWas)
{
	hosts_begin_with_default_timeout();
	leave_with_resends(200000, leave_by_exit);
}

TEST_IN_C(Resend, ThatNoBufferHoldsOutlastsCloseForkAndExit)
{
	begin_with_large_rings();
	leave_with_resends(LARGE, leave_by_exit);
}

TEST_IN_C(Resend, ThatNoBufferHoldsOutlastsExec)
{
	begin_with_large_rings();
	leave_with_resends(LARGE, leave_by_exec);
}

/* The reader's shutdown sends its own resume header, to a socket with bytes still to send. */
TEST_IN_C(Resend, SurvivesTheHeaderOfAPeerThatMissedTheClose)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	cut_fabric();
	if (is_server) {
		end_send_fast(&end, 250000);
		end_close(&end);
	}
	hosts_meet();
	if (!is_server) {
		MUST(shutdown(end.fd, SHUT_WR));
		end.in->written = 250000;
		end_receive_to_eof(&end);
	}
	hosts_end();
}

/* Soft-iWARP's connect would keep the RDMA thread, and these calls, until TCP gives up. */
TEST_IN_C(DeadFabric, HoldsNothingUpInAHandshake)
{
	struct end end;
	pid_t child;

	hosts_begin_with_default_timeout();
	cut_fabric();
	end = hosts_new_end();
	child = MUST(fork());
	if (!child) {
		const uint64_t start = time_now_ms();

		end.fd = hosts_connect_socket();
		hosts_await_reason(&end, "no_answer");
		if (!MUST(fork()))
			_exit(0);
		MUST(setuid(65534));
		CHECK(time_now_ms() - start < 60000);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	hosts_end();
}

/* Each guest uses a new process, which has not met the last outage. */
static void check_one_timeout(void (*act)(struct end *ends))
{
	uint64_t *start = shared_alloc(sizeof(*start));
	struct end ends[LINKS];
	pid_t child;

	for (size_t i = 0; i < LINKS; i++)
		ends[i] = hosts_new_end();
	child = MUST(fork());
	if (!child) {
		hosts_connect_many_fast(ends, LINKS);
		cut_fabric();
		*start = time_now_ms();
		if (is_server) {
			act(ends);
			_exit(0);
		}
		/* Not before, since this end's disconnections would cut the other's waits short. */
		hosts_meet();
		for (size_t i = 0; i < LINKS; i++)
			CHECK_EQ(end_try_receive(&ends[i], 1, 0), 0);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	if (is_server) {
		const uint64_t took = time_now_ms() - *start;

		printf("%d links: %lu ms\n", LINKS, took);
		fflush(stdout);
		/* Halfway to a timeout for each link, which leaves a busy lab its time. */
		CHECK(took < LINKS * TIMEOUT_MS / 2);
		hosts_meet();
	}
	packets_heal();
	hosts_meet();
}

static void fork_once(struct end *ends)
{
	const pid_t child = MUST(fork());

	(void)ends;
	if (!child)
		_exit(0);
	CHECK_EQ(child_wait(child), 0);
}

static void close_all(struct end *ends)
{
	for (size_t i = 0; i < LINKS; i++)
		end_close(&ends[i]);
}

static void exec_once(struct end *ends)
{
	for (size_t i = 0; i < LINKS; i++)
		MUST(fcntl(ends[i].fd, F_SETFD, FD_CLOEXEC));
	leave_by_exec();
}

static void change_user(struct end *ends)
{
	(void)ends;
	MUST(setuid(65534));
}

static void just_exit(struct end *ends)
{
	(void)ends;
}

TEST_IN_C(DeadFabric, CostsAForkOrARunOfClosesOneTimeout)
{
	hosts_begin_with_default_timeout();
	check_one_timeout(fork_once);
	check_one_timeout(close_all);
	hosts_end();
}

TEST_IN_C(DeadFabric, CostsAnExitAnExecOrANewUserOneTimeout)
{
	hosts_begin_with_default_timeout();
	check_one_timeout(just_exit);
	check_one_timeout(exec_once);
	check_one_timeout(change_user);
	hosts_end();
}

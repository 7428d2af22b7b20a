/* One end is stopped or killed, and the other must see what it would on the kernel. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "transport/rdma/hosts/hosts.h"

/* Far more than a send queue holds, and less than a ring. */
#define RECORDS 2000
#define RECORD_SIZE ((size_t)100)

/* The server's end is a child's, whose pid only its parent gets. */
static pid_t connect_child(struct end *end)
{
	pid_t child;

	*end = hosts_new_end();
	child = is_server ? MUST(fork()) : 0;
	if (!child)
		end->fd = hosts_connect_socket();
	return child;
}

static void send_records(const struct end *end)
{
	const struct traffic before = traffic_of(end->fd);

	for (int i = 0; i < RECORDS; i++)
		end_send(end, RECORD_SIZE);
	traffic_check_sent(end->fd, &before, RECORDS * RECORD_SIZE);
}

static void check_death(void (*die)(const struct end *), int number)
{
	struct end end;
	const pid_t child = connect_child(&end);

	if (child) {
		CHECK_EQ(child_wait(child), -number);
		hosts_trade(end.out->written);
		return;
	}
	end_make_fast(&end, !is_server);
	if (is_server) {
		process_limit(RLIMIT_CORE, 0);
		signal(SIGPIPE, SIG_DFL);
		send_records(&end);
		die(&end);
		CASE_FAIL("still alive");
	}
	end_receive(&end, hosts_trade(0));
	/* A thread may have died between its send and its count. */
	if (MUST(end_try_receive(&end, RECORD_SIZE, MSG_WAITALL)))
		CHECK_EQ(end_try_receive(&end, 1, 0), 0);
	end_close(&end);
}

static void terminate(const struct end *end)
{
	(void)end;
	raise(SIGTERM);
}

static void write_to_broken_pipe(const struct end *end)
{
	int ends[2];

	(void)end;
	MUST(pipe(ends));
	close(ends[0]);
	CHECK(write(ends[1], "", 1) < 0);
}

static void give_up(const struct end *end)
{
	(void)end;
	abort();
}

static void crash(const struct end *end)
{
	(void)end;
	*(volatile char *)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 0;
}

static void *keep_sending(void *end)
{
	for (int i = 0; i < 100 * RECORDS; i++)
		end_send(end, RECORD_SIZE);
	return NULL;
}

static void interrupt_beside_a_sender(const struct end *end)
{
	pthread_t thread;

	CHECK_EQ(pthread_create(&thread, NULL, keep_sending, (void *)end), 0);
	AWAIT(__atomic_load_n(&end->out->written, __ATOMIC_ACQUIRE) > RECORDS * RECORD_SIZE);
	pthread_kill(thread, SIGINT);
	pthread_join(thread, NULL);
}

TEST_IN_C(DeadWriter, SignalWithholdsNothingAndEndsCleanly)
{
	hosts_begin();
	check_death(terminate, SIGTERM);
	check_death(write_to_broken_pipe, SIGPIPE);
	check_death(interrupt_beside_a_sender, SIGINT);
	hosts_end();
}

TEST_IN_C(DeadWriter, CrashWithholdsNothingAndEndsCleanly)
{
	hosts_begin();
	check_death(give_up, SIGABRT);
	check_death(crash, SIGSEGV);
	hosts_end();
}

static void do_nothing(int number)
{
	(void)number;
}

static void abort_past_a_handler(const struct end *end)
{
	signal(SIGABRT, do_nothing);
	give_up(end);
}

TEST_IN_C(DeadWriter, HandledSigabrtIsADeathOnlyInAbort)
{
	struct end end;

	hosts_begin();
	check_death(abort_past_a_handler, SIGABRT);
	end = hosts_connect_fast();
	signal(SIGABRT, do_nothing);
	raise(SIGABRT);
	hosts_meet();
	end_make_fast(&end, !is_server);
	hosts_end();
}

/* The RDMA thread ends the link, and bytes that nobody reads then wait in the kernel socket. */
TEST_IN_C(DeadReader, WhoseLastThreadHasEndedExits)
{
	struct end end;
	pid_t child;

	hosts_begin();
	child = connect_child(&end);
	if (!child)
		end_make_fast(&end, !is_server);
	if (child)
		CHECK_EQ(child_wait(child), 0);
	else if (is_server)
		pthread_exit(NULL);
	else
		AWAIT((usleep(20000), end_try_send(&end, 10, MSG_NOSIGNAL) < 0));
	hosts_end();
}

/* The fabric stands still for a moment, so that the send queue is sure to fill. */
TEST_IN_C(StoppedWriter, WithholdsNothing)
{
	struct end end;
	pid_t child;
	int status;

	case_restart_with("SHUNT_RDMA_TIMEOUT=30s", NULL);
	hosts_begin();
	child = connect_child(&end);
	if (child) {
		CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
		packets_heal();
		hosts_meet();
		MUST(kill(child, SIGCONT));
		CHECK_EQ(child_wait(child), 0);
		hosts_end();
		return;
	}
	end_make_fast(&end, !is_server);
	if (is_server) {
		packets_rule("drop");
		send_records(&end);
		raise(SIGSTOP);
	} else {
		end_receive(&end, RECORDS * RECORD_SIZE);
		hosts_meet();
	}
	hosts_ping(&end, 100);
	end_make_fast(&end, !is_server);
	if (is_server)
		_exit(0);
	hosts_end();
}

/* The server never writes, so that its death leaves no doubt about its own bytes. */
static void make_upload_fast(const struct end *end)
{
	for (bool fast = false; !fast; usleep(2000)) {
		if (is_server)
			end_receive(end, 10);
		else
			end_send(end, 10);
		fast = !is_server && status_of(end->fd).send_path == test_path();
		fast |= hosts_trade(fast);
	}
}

enum reader_end {
	KILLED_WITH_UNREAD,
	KILLED_WITH_UNREAD_AFTER_FIN,
	KILLED_WITH_UNREAD_AND_A_LATE_FIN,
	KILLED_HAVING_READ,
	SHUTS_DOWN_WITH_UNREAD,
	CLOSES_HAVING_READ_TO_FIN
};

static void end_reader(const struct end *end, enum reader_end how)
{
	if (how == KILLED_HAVING_READ || how == CLOSES_HAVING_READ_TO_FIN)
		end_receive(end, 1000);
	/* The writer is told of a small read within two ticks. */
	if (how == KILLED_HAVING_READ)
		sleep(1);
	if (how == SHUTS_DOWN_WITH_UNREAD) {
		MUST(shutdown(end->fd, SHUT_WR));
		hosts_meet();
		end_receive(end, 1000);
	}
	if (how >= SHUTS_DOWN_WITH_UNREAD)
		_exit(0);
	raise(SIGKILL);
}

/* The link then ends first, and the FIN comes with the resend still on its way. */
static void lose_first_fins_and_the_resend(int fd)
{
	packets_rule("accept");
	shell("nft 'add rule inet shunt_test in "
	      "tcp dport %u tcp flags fin numgen inc mod 1000 0-3 drop; "
	      "add chain inet shunt_test out { type filter hook output priority 0; }; "
	      "add rule inet shunt_test out tcp sport %u tcp flags psh drop'",
	      net_port(fd), net_port(fd));
}

static void check_reader_end(enum reader_end how)
{
	struct end end;
	const pid_t child = connect_child(&end);
	ssize_t result;

	if (child) {
		CHECK_EQ(child_wait(child), how >= SHUTS_DOWN_WITH_UNREAD ? 0 : -SIGKILL);
		return;
	}
	make_upload_fast(&end);
	if (is_server) {
		hosts_meet();
		end_reader(&end, how);
	}
	end_send_fast(&end, 1000);
	if (how == KILLED_WITH_UNREAD_AFTER_FIN || how == CLOSES_HAVING_READ_TO_FIN)
		MUST(shutdown(end.fd, SHUT_WR));
	if (how == KILLED_WITH_UNREAD_AND_A_LATE_FIN)
		lose_first_fins_and_the_resend(end.fd);
	hosts_meet();
	result = end_try_receive(&end, 1, 0);
	CHECK_EQ(result < 0 ? -errno : result, how < KILLED_HAVING_READ ? -ECONNRESET : 0);
	if (how == SHUTS_DOWN_WITH_UNREAD)
		hosts_meet();
	end_close(&end);
}

TEST_IN_C(DeadReader, WithBytesUnreadResets)
{
	/* A FIN that is later than this is not put down to the same cause as the link's end. */
	case_restart_with("SHUNT_RDMA_TIMEOUT=60s", NULL);
	hosts_begin();
	check_reader_end(KILLED_WITH_UNREAD);
	check_reader_end(KILLED_WITH_UNREAD_AFTER_FIN);
	check_reader_end(KILLED_WITH_UNREAD_AND_A_LATE_FIN);
	hosts_end();
}

TEST_IN_C(DeadReader, IsNotMistakenForOneThatEndsCleanly)
{
	hosts_begin();
	check_reader_end(KILLED_HAVING_READ);
	check_reader_end(SHUTS_DOWN_WITH_UNREAD);
	check_reader_end(CLOSES_HAVING_READ_TO_FIN);
	hosts_end();
}

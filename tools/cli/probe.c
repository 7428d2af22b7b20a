/*
 * A real connection through the preloaded library. The client leads: it sends a frame that names
 * the step, and the server answers with its own status, so that each can report on both ends.
 */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/endpoint.h"
#include "base/netlink.h"
#include "cli.h"
#include "conformance/pass.h"
#include "connection.h"
#include "doctor.h"
#include "shunt.h"
#include "stats/reason.h"

/* An offer ends by itself, but on a starved host loading rdma-core can take many seconds. */
#define UPGRADE_PATIENCE (60 * SECOND)
/* An offer may go unanswered merely because the peer's came late, so allow for a few more. */
#define PATIENCE_AFTER_SILENCE (8 * SECOND)
/* Long enough for the other end to find its own reason. */
#define PATIENCE_AFTER_REFUSAL (SECOND / 2)
#define TEST_SECONDS 300
#define PAUSE_MICROSECONDS 2000
#define BLOCK_SIZE (16 * KIB)
#define BLOCK_COUNT 64

enum step {
	STEP_WAIT,
	STEP_BLOCK, /* a block follows, and another follows the answer */
	STEP_END
};

struct frame {
	char magic[8];
	uint8_t from_server; /* so that an echo is not taken for an answer */
	uint8_t step;
	uint8_t path; /* enum path, if both directions are on it */
	char reason[52];
	uint8_t is_full;
};

struct test {
	int fd;
	bool is_server, is_full;
	bool is_local; /* so that no firewall on the way is to blame */
	const char *subject;
	struct frame own, peer;
	unsigned int blocks;
	uint64_t fast_bytes_before;
	const char *failure;
};

static const char magic[8] = "shuntdr1";

static bool transfer(struct test *test, void *buffer, size_t size, bool sends)
{
	test->failure = connection_transfer(test->fd, buffer, size, sends);
	return !test->failure;
}

static uint64_t fast_bytes(const struct test *test)
{
	struct shunt_status status;

	shunt_query(test->fd, &status);
	return status.fast_bytes_sent + status.fast_bytes_received;
}

static bool blocks_went_fast(const struct test *test)
{
	return fast_bytes(test) - test->fast_bytes_before >= 2 * BLOCK_COUNT * BLOCK_SIZE;
}

static bool send_frame(struct test *test, enum step step)
{
	struct frame *own = &test->own;
	struct shunt_status status;

	/* A ring that grows is closed for a moment, so the blocks are judged by their bytes. */
	if (step == STEP_WAIT || (step == STEP_END && !blocks_went_fast(test))) {
		shunt_query(test->fd, &status);
		*own = (struct frame){ .from_server = test->is_server, .is_full = test->is_full };
		memcpy(own->magic, magic, sizeof(magic));
		if (status.receive_path == status.send_path)
			own->path = (uint8_t)status.send_path;
		snprintf(own->reason, sizeof(own->reason), "%s", status.reason);
	}
	own->step = (uint8_t)step;
	return transfer(test, own, sizeof(*own), true);
}

static bool receive_frame(struct test *test)
{
	if (!transfer(test, &test->peer, sizeof(test->peer), false))
		return false;
	test->peer.reason[sizeof(test->peer.reason) - 1] = '\0';
	if (memcmp(test->peer.magic, magic, sizeof(magic)) != 0 ||
	    test->peer.from_server == test->is_server)
		test->failure = "the peer is not shunt doctor";
	return !test->failure;
}

static bool move_block(struct test *test, bool sends)
{
	static uint8_t expected[BLOCK_SIZE], received[BLOCK_SIZE];
	uint32_t state = test->blocks++;

	for (size_t i = 0; i < BLOCK_SIZE; i++) {
		state = state * 1664525 + 1013904223;
		expected[i] = (uint8_t)(state >> 24);
	}
	if (transfer(test, sends ? expected : received, BLOCK_SIZE, sends) && !sends &&
	    memcmp(expected, received, BLOCK_SIZE) != 0)
		test->failure = "the data arrived damaged";
	return !test->failure;
}

static bool is_refusal(const struct frame *frame)
{
	const enum reason reason = reason_named(frame->reason);

	return reason_is_fallback(reason) && reason != REASON_NO_ANSWER;
}

static bool is_pending(const struct frame *frame)
{
	return reason_named(frame->reason) == REASON_YOUNG ||
	       reason_named(frame->reason) == REASON_OFFERED;
}

static bool both_are_fast(const struct test *test)
{
	return test->own.path != PATH_KERNEL && test->own.path == test->peer.path;
}

static void locate_peer(struct test *test)
{
	const struct endpoint peer = connection_end(test->fd, getpeername);

	test->is_local = address_is_local(&peer, 0);
}

static void lead(struct test *test)
{
	uint64_t deadline = clock_now() + UPGRADE_PATIENCE;

	while (send_frame(test, STEP_WAIT) && receive_frame(test) && !both_are_fast(test) &&
	       clock_now() < deadline) {
		if (is_refusal(&test->own) || is_refusal(&test->peer))
			deadline = min_u64(deadline, clock_now() + PATIENCE_AFTER_REFUSAL);
		else if (!is_pending(&test->own) && !is_pending(&test->peer))
			deadline = min_u64(deadline, clock_now() + PATIENCE_AFTER_SILENCE);
		usleep(PAUSE_MICROSECONDS);
	}
	test->fast_bytes_before = fast_bytes(test);
	while (!test->failure && both_are_fast(test) && test->blocks < 2 * BLOCK_COUNT)
		if (send_frame(test, STEP_BLOCK) && move_block(test, true) && receive_frame(test))
			move_block(test, false);
	if (!test->failure && send_frame(test, STEP_END))
		receive_frame(test);
}

static void follow(struct test *test)
{
	char end;

	while (!test->failure && receive_frame(test) && test->peer.step != STEP_END) {
		if (test->peer.step != STEP_BLOCK) {
			test->fast_bytes_before = fast_bytes(test);
			send_frame(test, STEP_WAIT);
		} else if (move_block(test, false) && send_frame(test, STEP_BLOCK)) {
			move_block(test, true);
		}
	}
	/* The conformance pass goes on with the connection. */
	if (!test->failure && send_frame(test, STEP_END) && !(test->is_full && test->peer.is_full))
		recv(test->fd, &end, sizeof(end), 0);
}

static void report_end(const struct test *test, const char *who, const struct frame *frame,
		       const struct frame *other)
{
	const enum reason reason = reason_named(frame->reason);

	if (frame->path != PATH_KERNEL)
		return;
	finding(VERDICT_PROBLEM, test->subject, "%s stayed on the kernel: %s (%s)", who,
		frame->reason, reason_cause(reason));
	if (reason != REASON_NO_ANSWER && reason != REASON_OFFERED) {
		if (*reason_remedy(reason))
			fix("%s", reason_remedy(reason));
	} else if (is_refusal(other)) {
		fix("see the other end's reason");
	} else if (test->is_local) {
		fix("let both ends use abstract Unix sockets, which a security module may forbid, "
		    "and avoid NAT");
	} else {
		fix("allow RDMA through firewalls (RoCE v2 is UDP port 4791), and avoid NAT");
	}
}

static int report(const struct test *test)
{
	if (test->failure) {
		finding(VERDICT_PROBLEM, test->subject, "%s", test->failure);
	} else if (!both_are_fast(test)) {
		report_end(test, "this end", &test->own, &test->peer);
		report_end(test, "the peer", &test->peer, &test->own);
	} else if (!blocks_went_fast(test)) {
		finding(VERDICT_PROBLEM, test->subject,
			"upgraded to %s, but part of the data went through the kernel",
			path_name(test->own.path));
		fix("repeat with --set log.level=info to see why");
	} else {
		finding(VERDICT_OK, test->subject, "upgraded to %s; 1 MiB arrived intact each way",
			path_name(test->own.path));
		return EXIT_OK;
	}
	return EXIT_PROBLEM;
}

static uint16_t port_of(int fd)
{
	return ntohs(connection_end(fd, getsockname).port);
}

static int conclude(const struct probe *probe, const struct test *test, int listener)
{
	const int status = report(test);
	char *hindrance = NULL;

	if (test->failure || (!test->is_full && !test->peer.is_full))
		return status;
	if (test->is_full != test->peer.is_full) {
		finding(VERDICT_PROBLEM, "full", "only one end was asked for the conformance pass");
		fix("give both ends --full, and the same version of Shunt");
		return EXIT_PROBLEM;
	}
	if (!both_are_fast(test))
		hindrance = cli_format("it stayed on the kernel: %s here, and %s at the peer",
				       test->own.reason, test->peer.reason);
	else if (test->own.path != PATH_RDMA)
		hindrance = "the two ends share a host; to test its device, set path=rdma";
	return pass_run(probe, test->fd, listener, hindrance) | status;
}

static int run_client(const struct probe *probe, const char *subject, const char *host,
		      uint16_t port)
{
	struct test test = { .subject = subject, .is_full = probe->is_full };
	const char *why;

	alarm(TEST_SECONDS);
	test.fd = connection_dial(host, port, connection_be_patient, &why);
	if (test.fd < 0) {
		finding(VERDICT_PROBLEM, subject, "cannot connect to %s port %u: %s", host, port,
			why);
		fix("run shunt doctor --listen there first, and let that TCP port through "
		    "firewalls");
		return EXIT_PROBLEM;
	}
	locate_peer(&test);
	lead(&test);
	return conclude(probe, &test, -1);
}

static void serve(struct test *test, int listener)
{
	test->is_server = true;
	test->fd = accept(listener, NULL, NULL);
	if (test->fd < 0) {
		test->failure = strerror(errno);
		return;
	}
	alarm(TEST_SECONDS);
	connection_be_patient(test->fd);
	locate_peer(test);
	follow(test);
}

static int run_both(const struct probe *probe, struct test *test, int listener)
{
	const pid_t server = fork();
	int status;

	if (server < 0) {
		test->failure = strerror(errno);
		return report(test);
	}
	if (!server) {
		alarm(TEST_SECONDS);
		serve(test, listener);
		_exit(EXIT_OK);
	}
	status = run_client(probe, test->subject, "127.0.0.1", port_of(listener));
	kill(server, SIGKILL);
	waitpid(server, NULL, 0);
	return status;
}

int probe_run(const struct probe *probe)
{
	struct test test = { .subject = probe->listens || probe->host ? "upgrade" : "loopback",
			     .is_full = probe->is_full };
	const char *address = !probe->listens ? "127.0.0.1"
			      : probe->host   ? probe->host
					      : "::",
		   *why;
	const uint16_t port = probe->listens ? probe->port : 0;
	int listener;

	if (!shunt_is_loaded()) {
		finding(VERDICT_PROBLEM, test.subject, LIBRARY_NAME " did not load");
		fix("see the loader's message; the library's file system must allow execution");
		return EXIT_PROBLEM;
	}
	if (probe->is_full)
		pass_prepare(probe);
	if (probe->host && !probe->listens)
		return run_client(probe, test.subject, probe->host, probe->port);
	listener = connection_listen(probe->listens && !probe->host ? NULL : address, port, &why);
	if (listener < 0) {
		finding(VERDICT_PROBLEM, test.subject, "cannot listen on %s port %u: %s", address,
			port, why);
		fix("choose another with --port, or bring the interface up");
		return EXIT_PROBLEM;
	}
	if (!probe->listens)
		return run_both(probe, &test, listener);
	printf("Listening on port %u; run shunt doctor%s HOST on the other host.\n",
	       port_of(listener), probe->is_full ? " --full" : "");
	fflush(stdout);
	serve(&test, listener);
	return conclude(probe, &test, listener);
}

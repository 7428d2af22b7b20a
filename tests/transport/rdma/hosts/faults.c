/* The fabric fails under a connection, which must carry on with every byte in place. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "transport/rdma/hosts/hosts.h"

#define BURST (64 * KIB)

/* The pause leaves the guest's one processor to the command that is injecting the fault. */
static void exchange_burst(const struct end *end)
{
	hosts_exchange(end, BURST);
	usleep(30000);
}

/* Keeps a two-way transfer going until both ends have had bytes by the kernel. */
static void exchange_until_fallback(const struct end *end)
{
	const uint64_t before = traffic_of(end->fd).kernel_received;
	bool here, there;

	do {
		exchange_burst(end);
		here = traffic_of(end->fd).kernel_received > before + 2 * BURST;
		there = hosts_trade(here);
	} while (!here || !there);
}

static void check_fast_again(const struct end *end)
{
	end_make_fast(end, !is_server);
	hosts_exchange(end, BURST);
	hosts_end();
}

static void survive_black_hole(bool at_this_end)
{
	const struct end end = hosts_connect_fast();

	if (at_this_end)
		packets_rule_start("drop");
	exchange_until_fallback(&end);
	if (at_this_end)
		shell_finish();
	hosts_exchange(&end, MIB);
	CHECK(!status_is_fast(end.fd));
	hosts_meet();
	packets_heal();
	check_fast_again(&end);
}

TEST_IN_C(BlackHole, BothWaysMovesATransferToTheKernelAndBack)
{
	hosts_begin_with_default_timeout();
	survive_black_hole(true);
}

/* The server's bytes arrive, but it hears no acknowledgement. */
TEST_IN_C(BlackHole, OneWayRepeatsNothing)
{
	hosts_begin_with_default_timeout();
	survive_black_hole(is_server);
}

static struct end connect_and_cut(void)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	hosts_meet();
	packets_rule("drop");
	hosts_meet();
	return end;
}

TEST_IN_C(BlackHole, SendIsDeliveredWhileTheWriterIsAway)
{
	const struct end end = connect_and_cut();

	if (is_server)
		end_receive(&end, 5000);
	else
		end_send_fast(&end, 5000);
	hosts_meet();
	hosts_ping(&end, 100);
	CHECK(!status_is_fast(end.fd));
	hosts_end();
}

TEST_IN_C(BlackHole, CloseAfterASendDeliversItAndEndsCleanly)
{
	struct end end = connect_and_cut();

	if (is_server) {
		end_send(&end, 2 * MIB);
		end_close(&end);
	} else {
		end.in->written = 2 * MIB;
		end_receive_to_eof(&end);
	}
	hosts_end();
}

TEST_IN_C(BlackHole, CloseOfAnIdleConnectionEndsCleanly)
{
	struct end end = connect_and_cut();

	if (is_server)
		end_close(&end);
	else
		end_receive_to_eof(&end);
	hosts_end();
}

/* The reader's seal fails, so the socket changes hands with a resume header still to come. */
static void hand_over_in_a_black_hole(bool to_plain_program)
{
	const struct end end = connect_and_cut();
	pid_t child = -1;

	if (is_server && to_plain_program) {
		child = peer_start(PEER_PLAIN, "use %d in %lu 0 receive 6000", end.fd,
				   end.in->seed);
	} else if (is_server) {
		child = MUST(fork());
		if (!child) {
			end_receive(&end, 6000);
			_exit(0);
		}
	}
	hosts_meet();
	if (is_server) {
		CHECK_EQ(child_wait(child), 0);
	} else {
		end_send(&end, 5000);
		MUST(shunt_seal(end.fd));
		end_send(&end, 1000);
	}
	hosts_end();
}

TEST_IN_C(BlackHole, ForkedChildGetsWhatIsResent)
{
	hand_over_in_a_black_hole(false);
}

TEST_IN_C(BlackHole, PlainProgramSeesOnlyTheStream)
{
	hand_over_in_a_black_hole(true);
}

/* The sender dies with bytes that it could not deliver. */
static void die_in_a_black_hole(int how, int status)
{
	struct end end;
	pid_t child;
	char byte;

	hosts_begin_with_default_timeout();
	child = is_server ? MUST(fork()) : 0;
	if (child) {
		CHECK_EQ(child_wait(child), status);
		hosts_end();
		return;
	}
	end = hosts_connect_fast();
	hosts_meet();
	packets_rule("drop");
	hosts_meet();
	if (is_server) {
		end_send_fast(&end, 5000);
		if (how == SIGKILL)
			raise(SIGKILL);
		_exit(0);
	}
	end.in->written = 5000;
	if (how == SIGKILL)
		CHECK(recv(end.fd, &byte, 1, 0) < 0 && errno == ECONNRESET);
	else
		end_receive_to_eof(&end);
	hosts_end();
}

TEST_IN_C(BlackHole, ExitAfterASendDeliversIt)
{
	die_in_a_black_hole(0, 0);
}

TEST_IN_C(BlackHole, KilledWriterGivesAResetAndNoCleanEnd)
{
	die_in_a_black_hole(SIGKILL, -SIGKILL);
}

TEST_IN_C(Device, RemovalFinishesAndTheConnectionComesBack)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	if (is_server)
		device_remove_start();
	exchange_until_fallback(&end);
	if (is_server) {
		shell_finish();
		device_add();
	}
	check_fast_again(&end);
}

static void exchange_until_next_link(const struct end *end, uint64_t upgrades)
{
	for (bool here = false, there = false; !here || !there; there = hosts_trade(here)) {
		exchange_burst(end);
		here = status_of(end->fd).upgrades > upgrades;
	}
}

TEST_IN_C(Device, AddressChangeLosesNothing)
{
	struct end end;
	uint64_t upgrades;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	upgrades = status_of(end.fd).upgrades;
	if (is_server)
		address_change_start();
	/* An iWARP link is a TCP connection, which outlives the change. */
	if (fabric_is_iwarp())
		for (int i = 0; i < 10; i++)
			exchange_burst(&end);
	else
		exchange_until_next_link(&end, upgrades);
	if (is_server)
		shell_finish();
	check_fast_again(&end);
}

TEST_IN_C(Device, QueuePairErrorWithBytesUnderWayLosesNothing)
{
	struct end end;
	uint64_t upgrades;

	hosts_begin();
	end = hosts_connect_fast();
	upgrades = status_of(end.fd).upgrades;
	/* The other end may still be proving the path. */
	hosts_meet();
	end_send(&end, BURST);
	if (is_server)
		queue_pairs_fail();
	end_receive(&end, BURST);
	exchange_until_next_link(&end, upgrades);
	check_fast_again(&end);
}

/* Soft-iWARP completes the sends that follow a probe before the probe, whose answer is late. */
TEST_IN_C(Loss, OfAProbesAnswerUnderABurstLeavesTheLinkFast)
{
	const size_t sends = 100;
	uint64_t upgrades;
	struct end end;

	/* The device must not run out of retries while the guest removes the rule. */
	case_restart_with("SHUNT_RDMA_SEND_DEPTH=32", "SHUNT_RDMA_TIMEOUT=8s",
			  "SHUNT_RDMA_ACK_TIMEOUT=18", NULL);
	hosts_begin();
	end = hosts_connect_fast();
	upgrades = status_of(end.fd).upgrades;
	hosts_meet();
	if (!is_server) {
		packets_rule("drop");
		/* A send that stays unproven draws a probe within two ticks. */
		end_send(&end, 1);
		usleep(400000);
		for (size_t i = 1; i < sends; i++)
			end_send(&end, 1);
		packets_heal();
	} else {
		end_receive(&end, sends);
	}
	/* Until the answer has come. */
	sleep(2);
	end_make_fast(&end, !is_server);
	/* The reader may have sealed its ring to fetch the burst. A new link would count twice. */
	CHECK(status_of(end.fd).upgrades <= upgrades + 1);
	hosts_end();
}

static void transfer_with_loss(const char *rule)
{
	struct end end;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	packets_rule(rule);
	hosts_exchange(&end, 4 * MIB);
	for (int i = 0; i < 200; i++)
		hosts_ping(&end, 100);
	CHECK(traffic_of(end.fd).fast_received > BURST);
	hosts_meet();
	packets_heal();
	check_fast_again(&end);
}

/* Every ten-thousandth packet, beginning with the fiftieth. */
TEST_IN_C(Loss, OfOneInTenThousandLeavesDataIntact)
{
	transfer_with_loss("numgen inc mod 10000 == 50 drop");
}

TEST_IN_C(Loss, OfOnePercentLeavesDataIntact)
{
	transfer_with_loss("numgen random mod 100 == 0 drop");
}

/* Handshakes pass and full packets do not, as with a wrong MTU somewhere on the way. */
TEST_IN_C(Loss, LinkThatKeepsFailingSettlesOnTheKernel)
{
	struct end end;
	uint64_t start, upgrades;

	hosts_begin_with_default_timeout();
	end = hosts_connect_fast();
	upgrades = status_of(end.fd).upgrades;
	packets_rule("meta length > 1000 drop");
	start = time_now_ms();
	for (bool here = false, there = false; !here || !there; there = hosts_trade(here)) {
		hosts_ping(&end, 4 * KIB);
		usleep(5000);
		here = time_now_ms() - start > 12000;
	}
	/* Pauses of 1 and 4 s allow two more links, with two directions each. The next is 16 s. */
	CHECK(status_of(end.fd).upgrades - upgrades <= 4);
	hosts_end();
}

/*
 * Runs a plan. A machine's speed drifts, so each round gives every side one short trial, back to
 * back and in alternating order, with new processes each time.
 */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../cli.h"
#include "address.h"
#include "control.h"
#include "launch.h"
#include "plan.h"

/* Once an upgrade has been waited for in vain, the next is unlikely to come. */
#define SHORT_PATIENCE (100 * MILLISECOND)

struct run {
	struct plan *plan;
	int control; /* the connection to the listener, or -1 */
	struct sockaddr_storage addresses[2];
	bool stayed_on_kernel[PROTOCOL_COUNT];
	struct veth veth;
	/* Of the trial in hand, by end. */
	struct child children[2];
	struct outcome outcomes[2];
	struct histogram histogram;
};

static bool is_remote(const struct run *run, enum end end)
{
	return end == END_SERVER && run->control >= 0;
}

static int channel_of(const struct run *run, enum end end)
{
	return is_remote(run, end) ? run->control : run->children[end].channel;
}

static void check_listener(struct run *run, int error)
{
	if (!error)
		return;
	child_stop(&run->children[END_CLIENT]);
	progress_clear();
	cli_fail(EXIT_PROBLEM, "lost the listener on %s: %s", run->plan->host,
		 channel_error(error));
}

static void start(struct run *run, enum end end, struct orders orders)
{
	orders.is_server = end == END_SERVER;
	orders.cpu = run->plan->cpus[end];
	orders.other_cpu = run->plan->cpus[!end];
	if (is_remote(run, end))
		check_listener(run, trial_send(run->control, &orders.trial));
	else
		run->children[end] = child_start(&orders);
}

static bool reaches(struct run *run, enum end end, enum stage stage, uint64_t deadline,
		    struct message *why)
{
	struct outcome *outcome = &run->outcomes[end];

	if (is_remote(run, end))
		check_listener(run, outcome_receive(run->control, outcome, deadline));
	else
		child_receive(&run->children[end], outcome, deadline);
	if (outcome->stage == stage)
		return true;
	return message_add(why, "the %s failed: %s", end == END_SERVER ? "server" : "client",
			   outcome->stage == STAGE_FAILED ? outcome->failure
							  : channel_error(-EPROTO));
}

static bool finishes(struct run *run, enum end end, uint64_t deadline, struct message *why)
{
	if (!reaches(run, end, STAGE_DONE, deadline, why))
		return false;
	if (end == END_CLIENT &&
	    bytes_receive(channel_of(run, end), &run->histogram, sizeof(run->histogram), deadline))
		return message_add(why, "the client failed: it died");
	return true;
}

/* Both are watched at once, since one would wait for ever if the other failed. */
static bool both_finish(struct run *run, const struct trial *trial, struct message *why)
{
	const uint64_t deadline = clock_now() + trial_limit(trial);
	const bool server_is_first = await_input(channel_of(run, END_SERVER),
						 channel_of(run, END_CLIENT), deadline) == 0;
	const enum end second = server_is_first ? END_CLIENT : END_SERVER;
	struct message other = { 0 };

	if (finishes(run, server_is_first ? END_SERVER : END_CLIENT, deadline, why))
		/* The floor's server only answers, and has nothing to tell. */
		return (second == END_SERVER && side_is_floor(trial->side)) ||
		       finishes(run, second, deadline, why);
	/* The first complaint may be only a symptom of the other end's fate. */
	if (!await_input(channel_of(run, second), -1, clock_now() + SECOND) &&
	    !finishes(run, second, deadline, &other))
		message_add(why, "; %s", other.text);
	return false;
}

static void stop_both(struct run *run)
{
	const uint64_t deadline = clock_now() + ANSWER_PATIENCE;
	const struct trial stop = { .request = REQUEST_STOP };
	struct outcome outcome = { 0 };

	child_stop(&run->children[END_CLIENT]);
	child_stop(&run->children[END_SERVER]);
	if (run->control < 0)
		return;
	check_listener(run, trial_send(run->control, &stop));
	while (outcome.stage != STAGE_STOPPED)
		check_listener(run, clock_now() > deadline
					    ? -ETIMEDOUT
					    : outcome_receive(run->control, &outcome, deadline));
}

static int make_board(const struct trial *trial)
{
	const int fd = memfd_create("shunt-bench", 0);
	const size_t rings = trial->side == SIDE_RING ? floor_ring_memory(trial->size) : 0;

	if (fd < 0 || ftruncate(fd, (off_t)(sizeof(struct board) + rings)))
		cli_fail(EXIT_PROBLEM, "cannot make shared memory: %s", strerror(errno));
	return fd;
}

static void move_to_veth(struct orders *orders, const struct veth *veth)
{
	const struct sockaddr_in client = veth_address(false), server = veth_address(true);

	orders->veth = veth;
	memcpy(&orders->client, &client, sizeof(client));
	memcpy(&orders->server, &server, sizeof(server));
}

static bool run_trial(struct run *run, const struct row *row, const struct trial *trial,
		      struct message *why)
{
	struct orders orders = {
		.trial = *trial,
		.shares_cpu = run->plan->cpus[END_CLIENT] == run->plan->cpus[END_SERVER],
		.members = row->members,
		.is_segmented = row->is_segmented,
		.reader = row->reader,
		.board_fd = run->control < 0 ? make_board(trial) : -1,
		.client = run->addresses[END_CLIENT],
		.server = run->addresses[END_SERVER],
	};
	bool succeeded;

	if (trial->test == TEST_PLAIN && !run->plan->no_veth.length)
		move_to_veth(&orders, &run->veth);
	start(run, END_SERVER, orders);
	succeeded = reaches(run, END_SERVER, STAGE_READY, clock_now() + 2 * ANSWER_PATIENCE, why);
	if (succeeded) {
		for (size_t i = 0; i < PROTOCOL_COUNT; i++)
			orders.ports[i] = (uint16_t)run->outcomes[END_SERVER].ports[i];
		start(run, END_CLIENT, orders);
		succeeded = both_finish(run, trial, why);
	}
	stop_both(run);
	if (orders.board_fd >= 0)
		close(orders.board_fd);
	return succeeded;
}

static bool has_side(const struct plan *plan, const struct row *row, enum side side)
{
	if (side_is_floor(side) &&
	    (plan->no_floor.length || (plan->host ? side == SIDE_RING : !test_is_timed(row->test))))
		return false;
	/* That would be the kernel's side again. */
	if (side == SIDE_FLOOR && row->reader == READER_SPINNING)
		return false;
	if (side == SIDE_COPIED && row->size < LARGE_MESSAGE_SIZE)
		return false;
	return test_has_side(row->test, row->protocol, side);
}

static void measure(struct run *run, struct row *row, enum side side)
{
	struct plan *plan = run->plan;
	bool *stayed_on_kernel = &run->stayed_on_kernel[row->protocol];
	const struct trial trial = {
		.request = REQUEST_START,
		.test = row->test,
		.protocol = row->protocol,
		.side = side,
		.size = row->size,
		.time = plan->time,
		.idle_sockets = plan->idle_sockets,
		.patience = *stayed_on_kernel ? SHORT_PATIENCE : MAX_UPGRADE_PATIENCE,
	};
	struct message why = { 0 };

	if (run_trial(run, row, &trial, &why)) {
		series_add(&row->sides[side], &trial, run->outcomes, &run->histogram);
		if (side_is_preloaded(side) && !test_is_visits(row->test) &&
		    row->test != TEST_PLAIN)
			*stayed_on_kernel =
				!run->outcomes[row->test == TEST_CAPTURE ? END_CLIENT : END_SERVER]
					 .fast_bytes;
	} else if (side == SIDE_FLOOR && plan->host) {
		plan->no_floor = why;
	} else {
		progress_clear();
		cli_fail(EXIT_PROBLEM, "%s, %s, %s: %s", test_names[row->test], row_title(row).text,
			 side_title(side), why.text);
	}
}

static void measure_round(struct run *run, size_t index, size_t round)
{
	const struct plan *plan = run->plan;
	struct row *row = &plan->rows[index];
	struct message text = { 0 };
	/* Shunt is next in time to both of the sides that it is compared with. */
	static const enum side order[SIDE_COUNT] = { SIDE_FLOOR,   SIDE_RING,	  SIDE_SHUNT,
						     SIDE_KERNEL,  SIDE_IN_PLACE, SIDE_COPIED,
						     SIDE_WARMED,  SIDE_RELEASED, SIDE_CAPTURED,
						     SIDE_RECORDED };

	message_add(&text, "%s, %s, round %zu of %zu", test_names[row->test], row_title(row).text,
		    round + 1, (size_t)plan->rounds);
	progress_show(index * plan->rounds + round, plan->row_count * plan->rounds, text.text);
	for (size_t i = 0; i < SIDE_COUNT; i++) {
		const enum side side = order[round % 2 ? SIDE_COUNT - 1 - i : i];

		if (has_side(plan, row, side))
			measure(run, row, side);
	}
}

static void meet(struct run *run)
{
	const struct sockaddr_in loopback = { .sin_family = AF_INET,
					      .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct plan *plan = run->plan;
	int error;

	if (plan->host) {
		run->control = control_connect(plan->host, plan->port);
		run->addresses[END_CLIENT] = address_of_socket(run->control, false);
		run->addresses[END_SERVER] = address_of_socket(run->control, true);
		control_allows_verbs(&plan->no_floor);
		return;
	}
	memcpy(&run->addresses[END_CLIENT], &loopback, sizeof(loopback));
	memcpy(&run->addresses[END_SERVER], &loopback, sizeof(loopback));
	if (plan->cpus[END_CLIENT] == plan->cpus[END_SERVER])
		message_add(&plan->no_floor, "both ends are on one CPU");
	if (plan->rows[plan->row_count - 1].test == TEST_PLAIN && (error = veth_make(&run->veth)))
		message_add(&plan->no_veth, "%s", strerror(-error));
}

void plan_run(struct plan *plan)
{
	const struct trial finish = { .request = REQUEST_FINISH };
	struct run run = { .plan = plan, .control = -1 };

	meet(&run);
	for (size_t index = 0; index < plan->row_count; index++)
		for (size_t round = 0; round < plan->rounds; round++)
			measure_round(&run, index, round);
	progress_clear();
	if (run.control >= 0) {
		trial_send(run.control, &finish);
		close(run.control);
	}
}

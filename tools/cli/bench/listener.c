/*
 * Starts one server at a time for a client on another host. The client chooses only a test and
 * bounded numbers: addresses, the port, the CPU and the settings are this host's.
 */
#include <stdlib.h>
#include <unistd.h>

#include "../cli.h"
#include "address.h"
#include "control.h"
#include "launch.h"

#define MAX_RUN_HOURS 4

struct session {
	int control;
	struct orders orders;
	struct child server;
	/* For the client's next request. */
	uint64_t deadline;
	size_t trials;
};

static int refuse(const struct session *session, const struct message *why)
{
	struct outcome outcome = { .stage = STAGE_FAILED };

	snprintf(outcome.failure, sizeof(outcome.failure), "%.200s", why->text);
	return outcome_send(session->control, &outcome);
}

static int start_server(struct session *session, const struct trial *trial)
{
	struct message why = { 0 };

	if (session->server.pid)
		return -EPROTO;
	if (!trial_is_valid(trial, &why)) {
		refuse(session, &why);
		cli_fail(EXIT_PROBLEM, "refused the client's request: %s", why.text);
	}
	if (trial->side == SIDE_FLOOR && !control_allows_verbs(&why))
		return refuse(session, &why);
	session->orders.trial = *trial;
	session->server = child_start(&session->orders);
	session->deadline += trial_limit(trial);
	session->trials++;
	return 0;
}

static int obey(struct session *session, const struct trial *trial)
{
	const struct outcome stopped = { .stage = STAGE_STOPPED };

	session->deadline = clock_now() + ANSWER_PATIENCE;
	if (trial->request != REQUEST_STOP)
		return start_server(session, trial);
	child_stop(&session->server);
	return outcome_send(session->control, &stopped);
}

static int relay(struct session *session)
{
	struct outcome outcome;

	child_receive(&session->server, &outcome, session->deadline);
	if (outcome.stage == STAGE_FAILED)
		child_stop(&session->server);
	return outcome_send(session->control, &outcome);
}

static int serve(struct session *session)
{
	const uint64_t end = clock_now() + 3600 * SECOND * MAX_RUN_HOURS;
	int result = 0;

	session->deadline = clock_now() + ANSWER_PATIENCE;
	while (!result) {
		struct trial trial;

		if (clock_now() > end)
			cli_fail(EXIT_PROBLEM, "ended a run that took over %d hours",
				 MAX_RUN_HOURS);
		result = await_input(session->control, session->server.channel, session->deadline);
		if (result > 0) {
			result = relay(session);
		} else if (!result) {
			result = trial_receive(session->control, &trial, session->deadline);
			if (!result && trial.request == REQUEST_FINISH)
				return 0;
			result = result ? result : obey(session, &trial);
		}
	}
	return result;
}

int listener_run(const char *address, uint16_t port, int cpu)
{
	struct session session = { .orders = { .is_server = true, .cpu = cpu, .board_fd = -1 },
				   .server.channel = -1 };
	const int listener = control_listen(address, port);
	struct orders *orders = &session.orders;
	char text[ENDPOINT_TEXT_SIZE];
	struct endpoint client;
	int error;

	orders->server = address_of_socket(listener, false);
	port = address_port(&orders->server);
	printf("Listening on port %u; run shunt bench HOST on the other host.\n", port);
	fflush(stdout);
	session.control = control_accept(listener);
	/* The servers take over the port, so that a firewall has only one to let through. */
	close(listener);
	orders->ports[PROTOCOL_TCP] = orders->ports[PROTOCOL_UDP] = port;
	orders->server = address_of_socket(session.control, false);
	orders->client = address_of_socket(session.control, true);
	client = address_endpoint(&orders->client);
	printf("Serving %s on CPU %d.\n", endpoint_format(&client, text), cpu);
	fflush(stdout);
	error = serve(&session);
	child_stop(&session.server);
	if (error)
		cli_fail(EXIT_PROBLEM, "lost the client: %s", channel_error(error));
	printf("Served %zu trials; the client has the figures.\n", session.trials);
	return EXIT_OK;
}

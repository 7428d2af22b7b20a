#include "trial.h"

#include <endian.h>
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#define OUTCOME_WORDS_SIZE offsetof(struct outcome, reason)

const char *const test_names[] = { "latency", "epoll",	 "polling", "cold",  "rate",	  "bulk",
				   "connect", "session", "opening", "first", "multicast", "fanout",
				   "video",   "capture", "plain",   NULL };
const char *const protocol_names[] = { "tcp", "udp", NULL };
const char *const reader_names[] = { "blocking", "epoll", "spinning", NULL };

bool test_has_side(uint64_t test, uint64_t protocol, uint64_t side)
{
	const bool is_stream = test == TEST_RATE || test == TEST_BULK;

	switch (side) {
	case SIDE_FLOOR:
		return test_is_ping_pong(test) || is_stream || test == TEST_PLAIN;
	case SIDE_RING:
		return test_is_ping_pong(test);
	case SIDE_IN_PLACE:
	case SIDE_COPIED:
		return (test == TEST_LATENCY || is_stream) && protocol == PROTOCOL_TCP;
	case SIDE_WARMED:
		return test == TEST_COLD;
	case SIDE_RELEASED:
	case SIDE_CAPTURED:
	case SIDE_RECORDED:
		return test == TEST_CAPTURE;
	default:
		return true;
	}
}

bool trial_is_valid(const struct trial *trial, struct message *why)
{
	const bool is_udp = trial->protocol == PROTOCOL_UDP;

	if (trial->request != REQUEST_START || test_is_feed(trial->test) ||
	    trial->protocol >= PROTOCOL_COUNT || trial->side >= SIDE_COUNT ||
	    trial->side == SIDE_RING || !test_has_protocol(trial->test, trial->protocol) ||
	    !test_has_side(trial->test, trial->protocol, trial->side))
		return message_add(why, "there is no such test");
	if (trial->size < MIN_MESSAGE_SIZE ||
	    trial->size > (is_udp ? MAX_DATAGRAM_SIZE : MAX_MESSAGE_SIZE))
		return message_add(why, "the message size is out of range");
	if (trial->time < MIN_TRIAL_TIME || trial->time > MAX_TRIAL_TIME ||
	    trial->patience > MAX_UPGRADE_PATIENCE)
		return message_add(why, "the time is out of range");
	if (trial->idle_sockets > MAX_IDLE_SOCKETS)
		return message_add(why, "there are too many idle sockets");
	return true;
}

/* The idle sockets and the measured one each wait for their upgrade. */
uint64_t trial_limit(const struct trial *trial)
{
	return 2 * trial->time + 2 * trial->patience + ANSWER_PATIENCE;
}

int await_input(int first, int second, uint64_t deadline)
{
	struct pollfd watched[] = { { first, POLLIN, 0 }, { second, POLLIN, 0 } };

	for (;;) {
		const uint64_t now = clock_now();
		const struct timespec left = clock_to_timespec(deadline - min_u64(now, deadline));
		const int count = ppoll(watched, 2, deadline == FOREVER ? NULL : &left, NULL);

		if (count > 0)
			return watched[0].revents ? 0 : 1;
		if (!count)
			return -ETIMEDOUT;
		if (errno != EINTR)
			return -errno;
	}
}

int bytes_send(int fd, const void *bytes, size_t size)
{
	for (size_t done = 0; done < size;) {
		const ssize_t count =
			send(fd, (const char *)bytes + done, size - done, MSG_NOSIGNAL);

		if (count < 0 && errno != EINTR)
			return errno == EAGAIN ? -ETIMEDOUT : -errno;
		done += count > 0 ? (size_t)count : 0;
	}
	return 0;
}

int bytes_receive(int fd, void *bytes, size_t size, uint64_t deadline)
{
	for (size_t done = 0; done < size;) {
		const int error = await_input(fd, -1, deadline);
		ssize_t count;

		if (error)
			return error;
		count = recv(fd, (char *)bytes + done, size - done, 0);
		if (count <= 0)
			return count ? -errno : -ECONNRESET;
		done += (size_t)count;
	}
	return 0;
}

/* To or from the wire: the change is its own inverse. */
static void swap_words(void *frame, size_t size)
{
	for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
		uint64_t word;

		memcpy(&word, (char *)frame + at, sizeof(word));
		word = htobe64(word);
		memcpy((char *)frame + at, &word, sizeof(word));
	}
}

int trial_send(int fd, const struct trial *trial)
{
	struct trial wire = *trial;

	swap_words(&wire, sizeof(wire));
	return bytes_send(fd, &wire, sizeof(wire));
}

int trial_receive(int fd, struct trial *trial, uint64_t deadline)
{
	const int error = bytes_receive(fd, trial, sizeof(*trial), deadline);

	if (!error)
		swap_words(trial, sizeof(*trial));
	return error;
}

int outcome_send(int fd, const struct outcome *outcome)
{
	struct outcome wire = *outcome;

	swap_words(&wire, OUTCOME_WORDS_SIZE);
	return bytes_send(fd, &wire, sizeof(wire));
}

int outcome_receive(int fd, struct outcome *outcome, uint64_t deadline)
{
	const int error = bytes_receive(fd, outcome, sizeof(*outcome), deadline);

	if (error)
		return error;
	swap_words(outcome, OUTCOME_WORDS_SIZE);
	outcome->reason[sizeof(outcome->reason) - 1] = '\0';
	outcome->failure[sizeof(outcome->failure) - 1] = '\0';
	if (outcome->stage < STAGE_READY || outcome->stage > STAGE_STOPPED ||
	    outcome->path >= PATH_COUNT || outcome->ports[PROTOCOL_TCP] > UINT16_MAX ||
	    outcome->ports[PROTOCOL_UDP] > UINT16_MAX ||
	    (outcome->stage == STAGE_DONE && !outcome->elapsed))
		return -EPROTO;
	return 0;
}

const char *channel_error(int error)
{
	switch (-error) {
	case ETIMEDOUT:
		return "it stopped answering";
	case ECONNRESET:
	case EPIPE:
		return "it closed the connection";
	case EPROTO:
		return "it broke the protocol";
	default:
		return strerror(-error);
	}
}

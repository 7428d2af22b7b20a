/*
 * A market data feed on two lines, A and B: two groups that carry the same numbered messages.
 *
 *	ab_feed publish GROUP_A GROUP_B PORT RATE	RATE messages a second, until SIGTERM
 *	ab_feed epoll|select GROUP_A GROUP_B PORT	a handler that waits in that way
 *
 * A handler fails at the first gap, repeat or wrong byte on either line. At the end of the feed it
 * prints the range that each line brought, and stays for shunt stat.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <unistd.h>

#include "harness/check.h"
#include "harness/pattern.h"

#define LINES 2
#define LARGEST_BODY 1200
#define BUFFER_SIZE (8 << 20)
#define PROGRESS_STEP 50
/* Ends a publisher that nobody stops. */
#define LIFETIME_SECONDS 300

struct message {
	uint64_t number;
	uint32_t line, is_last;
	uint8_t body[LARGEST_BODY];
};

struct line {
	struct sockaddr_in group;
	int fd;
	uint64_t first, count;
	bool has_ended;
};

static struct line lines[LINES];
static volatile sig_atomic_t is_stopping;

static size_t body_size(uint64_t number)
{
	return 1 + random_below(&number, LARGEST_BODY);
}

static void stop(int signal)
{
	is_stopping = signal;
}

static void publish(long rate)
{
	struct message message = { 0 };
	uint64_t bytes = 0;

	signal(SIGTERM, stop);
	alarm(LIFETIME_SECONDS);
	for (int i = 0; i < LINES; i++)
		lines[i].fd = MUST(socket(AF_INET, SOCK_DGRAM, 0));
	for (; !message.is_last; message.number++) {
		const size_t body = body_size(message.number);
		const size_t size = offsetof(struct message, body) + body;

		message.is_last = is_stopping != 0;
		pattern_fill(message.body, body, message.number, 0);
		for (message.line = 0; message.line < LINES; message.line++) {
			const struct line *line = &lines[message.line];

			CHECK_EQ(sendto(line->fd, &message, size, 0, (const void *)&line->group,
					sizeof(line->group)),
				 size);
			bytes += size;
		}
		/* Never faster, so that a pause is not followed by a burst. */
		usleep((useconds_t)(1000000 / rate));
	}
	printf("last=%" PRIu64 " bytes=%" PRIu64 "\n", message.number - 1, bytes);
}

static void join(struct line *line)
{
	const struct ip_mreq request = { .imr_multiaddr = line->group.sin_addr };
	const int fd = MUST(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0));
	const int one = 1, buffer = BUFFER_SIZE;

	MUST(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &one, sizeof(one)));
	if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &buffer, sizeof(buffer)))
		MUST(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer, sizeof(buffer)));
	MUST(bind(fd, (const void *)&line->group, sizeof(line->group)));
	MUST(setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &request, sizeof(request)));
	line->fd = fd;
}

static void drain(uint32_t index)
{
	struct line *line = &lines[index];
	struct message message;
	ssize_t size;

	while ((size = recv(line->fd, &message, sizeof(message), MSG_TRUNC)) >= 0) {
		const size_t body = body_size(message.number);

		CHECK_EQ(size, offsetof(struct message, body) + body);
		CHECK_EQ(message.line, index);
		pattern_check(message.body, body, message.number, 0);
		if (!line->count)
			line->first = message.number;
		if (message.number != line->first + line->count)
			CASE_FAIL("line %c brought %" PRIu64 " after %" PRIu64, 'A' + (int)index,
				  message.number, line->first + line->count - 1);
		line->has_ended = message.is_last;
		if (++line->count % PROGRESS_STEP == 0 && !index)
			printf("read %" PRIu64 "\n", line->count);
	}
	CHECK_EQ(errno, EAGAIN);
}

static void wait_in_epoll(int epoll)
{
	struct epoll_event events[LINES];
	const int count = MUST(epoll_wait(epoll, events, LINES, -1));

	for (int i = 0; i < count; i++)
		drain(events[i].data.u32);
}

static void wait_in_select(void)
{
	fd_set readable;

	FD_ZERO(&readable);
	for (uint32_t i = 0; i < LINES; i++)
		FD_SET(lines[i].fd, &readable);
	MUST(select(lines[LINES - 1].fd + 1, &readable, NULL, NULL, NULL));
	for (uint32_t i = 0; i < LINES; i++)
		if (FD_ISSET(lines[i].fd, &readable))
			drain(i);
}

static void handle(bool uses_epoll)
{
	const int epoll = uses_epoll ? MUST(epoll_create1(0)) : -1;

	for (uint32_t i = 0; i < LINES; i++) {
		struct epoll_event event = { .events = EPOLLIN | EPOLLET, .data.u32 = i };

		join(&lines[i]);
		if (uses_epoll)
			MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, lines[i].fd, &event));
	}
	puts("ready");
	while (!lines[0].has_ended || !lines[1].has_ended) {
		if (uses_epoll)
			wait_in_epoll(epoll);
		else
			wait_in_select();
	}
	printf("A=%" PRIu64 "-%" PRIu64 " B=%" PRIu64 "-%" PRIu64 "\n", lines[0].first,
	       lines[0].first + lines[0].count - 1, lines[1].first,
	       lines[1].first + lines[1].count - 1);
	pause();
}

int main(int argc, char **argv)
{
	CHECK(argc >= 5 && argc == (strcmp(argv[1], "publish") ? 5 : 6));
	setlinebuf(stdout);
	for (int i = 0; i < LINES; i++) {
		lines[i].group.sin_family = AF_INET;
		lines[i].group.sin_port = htons((uint16_t)strtoul(argv[4], NULL, 10));
		CHECK_EQ(inet_pton(AF_INET, argv[2 + i], &lines[i].group.sin_addr), 1);
	}
	if (argc == 6)
		publish(strtol(argv[5], NULL, 10));
	else
		handle(!strcmp(argv[1], "epoll"));
	return 0;
}

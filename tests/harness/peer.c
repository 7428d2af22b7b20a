/*
 * The other program in a case, with or without Shunt. Its arguments are steps, run in order on one
 * socket; it exits with 0 if all of them succeed.
 *
 *   use FD               take an inherited socket
 *   connect PORT         connect over IPv4
 *   accept FD            accept from an inherited listener
 *   take FD              receive the socket by SCM_RIGHTS
 *   in SEED POSITION     set the pattern to expect
 *   out SEED POSITION    set the pattern to send
 *   receive SIZE, send SIZE
 *   lead, follow         take that part in end_make_fast()
 *   echo                 send back all that arrives, until the stream ends
 *   eof                  expect the end of the stream
 *   await FD             wait for a byte or the end of a pipe
 *   epoll FD             wait for an event in an inherited epoll set
 *   close
 */
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "harness/harness.h"

static char **next_word;

static uint64_t number(void)
{
	CHECK(*next_word);
	return strtoull(*next_word++, NULL, 10);
}

static void set_pattern(struct sequence *sequence)
{
	sequence->seed = number();
	sequence->read = sequence->written = number();
}

static void echo(int fd)
{
	static char buffer[65536];
	int size;

	while ((size = MUST(read(fd, buffer, sizeof(buffer)))) > 0)
		CHECK_EQ(write(fd, buffer, (size_t)size), size);
}

static bool run_setup_step(const char *step, struct end *end)
{
	char byte;

	if (!strcmp(step, "use"))
		end->fd = (int)number();
	else if (!strcmp(step, "connect"))
		end->fd = net_connect(NET_IPV4, (uint16_t)number());
	else if (!strcmp(step, "accept"))
		end->fd = net_accept((int)number());
	else if (!strcmp(step, "take"))
		end->fd = net_receive_descriptor((int)number());
	else if (!strcmp(step, "epoll"))
		CHECK_EQ(epoll_wait((int)number(), &(struct epoll_event){ 0 }, 1, 5000), 1);
	else if (!strcmp(step, "in"))
		set_pattern(end->in);
	else if (!strcmp(step, "out"))
		set_pattern(end->out);
	else if (!strcmp(step, "await"))
		MUST(read((int)number(), &byte, 1));
	else
		return false;
	return true;
}

static void run_traffic_step(const char *step, struct end *end)
{
	if (!strcmp(step, "receive"))
		end_receive(end, number());
	else if (!strcmp(step, "send"))
		end_send(end, number());
	else if (!strcmp(step, "follow") || !strcmp(step, "lead"))
		end_make_fast(end, step[0] == 'l');
	else if (!strcmp(step, "echo"))
		echo(end->fd);
	else if (!strcmp(step, "eof"))
		CHECK_EQ(end_try_receive(end, 1, 0), 0);
	else if (!strcmp(step, "close"))
		end_close(end);
	else
		CASE_FAIL("no step is named '%s'", step);
}

int main(int argc, char **argv)
{
	struct sequence in = { 0 }, out = { 0 };
	struct end end = { -1, &in, &out };

	CHECK(argc > 1);
	for (next_word = argv + 1; *next_word;) {
		const char *step = *next_word++;

		if (!run_setup_step(step, &end))
			run_traffic_step(step, &end);
	}
	return EXIT_SUCCESS;
}

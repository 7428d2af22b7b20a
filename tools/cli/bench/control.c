#include "control.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "../cli.h"
#include "../connection.h"
#include "address.h"

#define CONNECT_SECONDS 10
#define GREETING_PATIENCE (5 * SECOND)
/* A host that vanishes in the middle of a trial is given up after about this long. */
#define VANISHED_SECONDS 20
#define GREETING_SIZE 16

/* They differ, so that an echo is not taken for an answer. Raise the digit with any change. */
static const char client_greeting[GREETING_SIZE] = "shunt bench 3 ?";
static const char server_greeting[GREETING_SIZE] = "shunt bench 3 !";

static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

static void set_options(int fd)
{
	const struct timeval patience = { .tv_sec = CONNECT_SECONDS };

	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, VANISHED_SECONDS / 4);
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
	set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, VANISHED_SECONDS * 1000);
}

static bool hears(int fd, const char *greeting, uint64_t patience)
{
	char heard[GREETING_SIZE];

	return !bytes_receive(fd, heard, sizeof(heard), clock_now() + patience) &&
	       memcmp(heard, greeting, sizeof(heard)) == 0;
}

int control_connect(const char *host, uint16_t port)
{
	const char *why;
	const int fd = connection_dial(host, port, set_options, &why);

	if (fd < 0)
		cli_fail(EXIT_PROBLEM,
			 "cannot connect to %s port %u: %s; run shunt bench --listen there first, "
			 "and let that port through firewalls",
			 host, port, why);
	if (bytes_send(fd, client_greeting, GREETING_SIZE) ||
	    !hears(fd, server_greeting, CONNECT_SECONDS * SECOND))
		cli_fail(EXIT_PROBLEM,
			 "%s port %u is not a free shunt bench --listen of this version", host,
			 port);
	return fd;
}

int control_listen(const char *address, uint16_t port)
{
	const char *why;
	const int fd = connection_listen(address, port, &why);

	if (fd < 0)
		cli_fail(EXIT_PROBLEM, "cannot listen on %s port %u: %s",
			 address ? address : "this host's", port, why);
	return fd;
}

int control_accept(int listener)
{
	for (;;) {
		struct sockaddr_storage from = { 0 };
		socklen_t size = sizeof(from);
		const int fd = accept4(listener, (struct sockaddr *)&from, &size, SOCK_CLOEXEC);
		const struct endpoint peer = address_endpoint(&from);
		char text[ENDPOINT_TEXT_SIZE];

		if (fd < 0 && errno == ECONNABORTED)
			continue;
		if (fd < 0)
			cli_fail(EXIT_PROBLEM, "cannot accept: %s", strerror(errno));
		set_options(fd);
		if (hears(fd, client_greeting, GREETING_PATIENCE) &&
		    !bytes_send(fd, server_greeting, GREETING_SIZE))
			return fd;
		cli_warn("ignored %s, which is not shunt bench of this version",
			 endpoint_format(&peer, text));
		close(fd);
	}
}

bool control_allows_verbs(struct message *why)
{
	return config_enables_rdma(&cli_settings.values) ||
	       message_add(why, "RDMA is not enabled; set rdma.peers at both ends");
}

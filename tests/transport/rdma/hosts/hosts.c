#include "transport/rdma/hosts/hosts.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COMMAND_SIZE 512

bool is_server;

static bool iwarp;
static int control = -1, listener = -1, shell_channel = -1;
static uint16_t port;

static void serve_commands(int channel)
{
	char command[COMMAND_SIZE];

	unsetenv("LD_PRELOAD");
	while (read(channel, command, sizeof(command)) == sizeof(command)) {
		FILE *output = popen(command, "r");
		char line[64] = "";
		uint64_t number;

		CHECK(output);
		while (fgets(line, sizeof(line), output))
			continue;
		if (pclose(output))
			CASE_FAIL("failed: %s", command);
		number = strtoull(line, NULL, 10);
		CHECK_EQ(write(channel, &number, sizeof(number)), sizeof(number));
	}
	_exit(0);
}

static void start_shell(void)
{
	int ends[2];

	MUST(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
	if (!MUST(fork())) {
		close(ends[0]);
		serve_commands(ends[1]);
	}
	close(ends[1]);
	shell_channel = ends[0];
}

void shell_start(const char *format, ...)
{
	char command[COMMAND_SIZE] = "";
	va_list arguments;

	va_start(arguments, format);
	CHECK(vsnprintf(command, sizeof(command), format, arguments) < COMMAND_SIZE);
	va_end(arguments);
	CHECK_EQ(write(shell_channel, command, sizeof(command)), sizeof(command));
}

uint64_t shell_finish(void)
{
	uint64_t number = 0;

	CHECK_EQ(read(shell_channel, &number, sizeof(number)), sizeof(number));
	return number;
}

bool fabric_is_iwarp(void)
{
	return iwarp;
}

static struct sockaddr_in server_address(uint16_t number)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(number) };

	inet_pton(AF_INET, SERVER_ADDRESS, &address.sin_addr);
	return address;
}

/* The port follows from the name, so that a guest that has fallen behind meets no other case. */
static void open_control(void)
{
	const char *name = getenv("SHUNT_TEST_CASE");
	const int one = 1;
	struct sockaddr_in address;
	unsigned int hash = 0;
	long fd, error;

	CHECK(name);
	for (; *name; name++)
		hash = hash * 31 + (unsigned char)*name;
	address = server_address((uint16_t)(10000 + hash % 10000));
	do {
		fd = KERNEL_CALL(SYS_socket, AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
		KERNEL_CALL(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEADDR, &one, sizeof(one));
		KERNEL_CALL(SYS_setsockopt, fd, IPPROTO_TCP, TCP_NODELAY, &one, sizeof(one));
		error = KERNEL_CALL(is_server ? SYS_bind : SYS_connect, fd, &address,
				    sizeof(address));
		if (error) {
			KERNEL_CALL(SYS_close, fd);
			usleep(20000);
		}
	} while (error);
	control = (int)fd;
	if (is_server) {
		CHECK_EQ(KERNEL_CALL(SYS_listen, fd, 1), 0);
		control = (int)KERNEL_CALL(SYS_accept4, fd, NULL, NULL, SOCK_CLOEXEC);
		KERNEL_CALL(SYS_close, fd);
	}
}

void hosts_begin(void)
{
	const char *address = getenv("SHUNT_TEST_ADDRESS");

	if (!address)
		CASE_FAIL("this program runs in the lab: tests/run -p tests/hosts rdma");
	is_server = !strcmp(address, SERVER_ADDRESS);
	iwarp = test_has_soft_iwarp();
	start_shell();
	packets_heal();
	if (!folder_size("/sys/class/infiniband"))
		device_add();
	open_control();
	if (is_server)
		listener = net_listen(NET_IPV4);
	port = (uint16_t)hosts_trade(is_server ? net_port(listener) : 0);
}

void hosts_begin_with_default_timeout(void)
{
	case_restart_with("SHUNT_RDMA_TIMEOUT=750ms", NULL);
	hosts_begin();
}

void hosts_end(void)
{
	hosts_meet();
	packets_heal();
}

uint64_t hosts_trade(uint64_t value)
{
	long size = KERNEL_CALL(SYS_sendto, control, &value, sizeof(value), MSG_NOSIGNAL, NULL, 0);

	if (size > 0)
		size = KERNEL_CALL(SYS_recvfrom, control, &value, sizeof(value), MSG_WAITALL, NULL,
				   NULL);
	if (size != sizeof(value))
		CASE_FAIL("the case failed in the other guest");
	return value;
}

int hosts_connect_socket(void)
{
	const struct sockaddr_in address = server_address(port);
	int fd;

	if (is_server)
		return net_accept(listener);
	fd = net_socket(NET_IPV4, SOCK_STREAM);
	net_set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	MUST(connect(fd, (const struct sockaddr *)&address, sizeof(address)));
	return fd;
}

struct end hosts_new_end(void)
{
	struct end ends[2];

	ends_init(&ends[0], &ends[1]);
	return ends[is_server];
}

struct end hosts_connect(void)
{
	struct end end = hosts_new_end();

	end.fd = hosts_connect_socket();
	return end;
}

struct end hosts_connect_fast(void)
{
	const struct end end = hosts_connect();

	end_make_fast(&end, !is_server);
	return end;
}

void hosts_connect_many_fast(struct end *ends, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		ends[i].fd = hosts_connect_socket();
		end_make_fast(&ends[i], !is_server);
	}
}

void hosts_ping(const struct end *end, size_t size)
{
	if (is_server)
		end_receive(end, size);
	end_send(end, size);
	if (!is_server)
		end_receive(end, size);
}

size_t hosts_ping_all(const struct end *ends, size_t count)
{
	size_t fast = 0, other;

	for (size_t i = 0; i < count && !is_server; i++)
		end_send(&ends[i], 100);
	for (size_t i = 0; i < count; i++) {
		end_receive(&ends[i], 100);
		if (is_server)
			end_send(&ends[i], 100);
		fast += status_is_fast(ends[i].fd);
	}
	other = hosts_trade(fast);
	return other < fast ? other : fast;
}

static size_t check_moved(ssize_t moved, const char *call)
{
	if (!moved || (moved < 0 && errno != EAGAIN))
		CASE_FAIL("%s gave %zd (errno: %m)", call, moved);
	return moved > 0 ? (size_t)moved : 0;
}

void hosts_exchange(const struct end *end, size_t size)
{
	static uint64_t seed = 1;
	size_t to_send = size, to_receive = size;

	while (to_send || to_receive) {
		const int events =
			net_await(end->fd, (to_send ? POLLOUT : 0) | (to_receive ? POLLIN : 0));

		if (to_send && events & ~POLLIN)
			to_send -= check_moved(
				end_try_send(end, random_size(&seed, to_send < MIB ? to_send : MIB),
					     MSG_DONTWAIT | MSG_NOSIGNAL),
				"send");
		if (to_receive && events & ~POLLOUT)
			to_receive -= check_moved(
				end_try_receive(end, to_receive < MIB ? to_receive : MIB,
						MSG_DONTWAIT),
				"recv");
	}
}

void hosts_await_reason(const struct end *end, const char *reason)
{
	const uint64_t deadline = time_now_ms() + 20000;
	bool here = !reason, there;

	do {
		hosts_ping(end, 100);
		here = here || !strcmp(status_of(end->fd).reason, reason);
		there = hosts_trade(here);
		if (!here && time_now_ms() > deadline)
			CASE_FAIL("the reason is '%s', not '%s'", status_of(end->fd).reason,
				  reason);
		usleep(5000);
	} while (!here || !there);
}

/*
 * What many connections cost a Redis server. tools/scale runs this with and without Shunt.
 * Each line is a title and a figure.
 */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/harness.h"
#include "harness/measure.h"

#define LIGHT_ROUNDS 12
#define IDLE_SECONDS 5
#define TIMED_REQUESTS 20001

static pid_t server;

static double server_kibibytes(void)
{
	char path[64], text[128] = "", *resident;
	FILE *statm;

	snprintf(path, sizeof(path), "/proc/%d/statm", server);
	statm = fopen(path, "r");
	CHECK(statm && fgets(text, sizeof(text), statm));
	fclose(statm);
	resident = strchr(text, ' ');
	CHECK(resident);
	return strtod(resident, NULL) * getpagesize() / 1024;
}

/* Takes the first or the last CPU that this process may use. */
static void pin(bool last)
{
	cpu_set_t allowed, chosen;

	MUST(sched_getaffinity(0, sizeof(allowed), &allowed));
	CPU_ZERO(&chosen);
	for (size_t cpu = 0; cpu < CPU_SETSIZE && (last || !CPU_COUNT(&chosen)); cpu++) {
		if (!CPU_ISSET(cpu, &allowed))
			continue;
		CPU_ZERO(&chosen);
		CPU_SET(cpu, &chosen);
	}
	MUST(sched_setaffinity(0, sizeof(chosen), &chosen));
}

static uint16_t start_redis(void)
{
	const int probe = net_listen(NET_IPV4);
	const uint16_t port = net_port(probe);
	const struct net_address address = net_address_for(NET_IPV4, port);
	char text[8];
	int fd;

	close(probe);
	snprintf(text, sizeof(text), "%u", port);
	server = MUST(fork());
	pin(server != 0);
	if (!server)
		_exit(MUST(execlp("redis-server", "redis-server", "--bind", "127.0.0.1", "--port",
				  text, "--save", "", "--maxclients", "11000", "--logfile",
				  "/dev/null", NULL)));
	fd = net_socket(NET_IPV4, SOCK_STREAM);
	AWAIT(!connect(fd, &address.any, address.size));
	close(fd);
	return port;
}

static void ping_all(const int *fds, size_t count)
{
	char reply[7];

	for (size_t i = 0; i < count; i++)
		CHECK_EQ(write(fds[i], "PING\r\n", 6), 6);
	for (size_t i = 0; i < count; i++)
		CHECK_EQ(recv(fds[i], reply, sizeof(reply), MSG_WAITALL), sizeof(reply));
}

static void add_connections(int *fds, size_t count, uint16_t port)
{
	for (size_t i = 0; i < count; i++)
		fds[i] = net_connect(NET_IPV4, port);
	for (int round = 0; round < LIGHT_ROUNDS; round++)
		ping_all(fds, count);
}

static double median_request(const int *fd)
{
	static double times[TIMED_REQUESTS];

	for (size_t i = 0; i < TIMED_REQUESTS; i++) {
		const double start = measure_now();

		ping_all(fd, 1);
		times[i] = measure_now() - start;
	}
	return measure_median(times, TIMED_REQUESTS) * 1e6;
}

static double idle_percent(void)
{
	const double start = measure_cpu(server);

	sleep(IDLE_SECONDS);
	return (measure_cpu(server) - start) / IDLE_SECONDS * 100;
}

int main(void)
{
	enum {
		FEW = 10,
		MANY = 10000
	};
	static int fds[MANY];
	const uint16_t port = start_redis();
	const double memory = server_kibibytes();
	double with_few, each;
	size_t fast = 0;

	add_connections(fds, FEW, port);
	with_few = median_request(fds);
	add_connections(fds + FEW, MANY - FEW, port);
	each = (server_kibibytes() - memory) / MANY;
	for (size_t i = 0; i < MANY; i++) {
		struct shunt_status status;

		fast += !shunt_query(fds[i], &status) && status.receive_path && status.send_path;
	}
	printf("Redis: connections on a fast path\t%zu\n", fast);
	printf("Redis: resident memory of each, KiB\t%.1f\n", each);
	printf("Redis: CPU when idle, %% of a core\t%.2f\n", idle_percent());
	printf("Redis: a request beside 10 idle ones, us\t%.2f\n", with_few);
	printf("Redis: a request beside 10,000 idle ones, us\t%.2f\n", median_request(fds));
	MUST(kill(server, SIGKILL));
	return child_wait(server) != -SIGKILL;
}

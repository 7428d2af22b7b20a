#include "worker.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../cli.h"
#include "stats/reason.h"

static struct worker self;

void worker_report(struct worker *worker, enum stage stage)
{
	worker->outcome.stage = stage;
	if (outcome_send(worker->channel, &worker->outcome))
		exit(EXIT_PROBLEM);
}

void worker_fail(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(self.outcome.failure, sizeof(self.outcome.failure), format, arguments);
	va_end(arguments);
	worker_report(&self, STAGE_FAILED);
	exit(EXIT_PROBLEM);
}

int worker_check(int result, const char *action)
{
	if (result < 0)
		worker_fail("cannot %s: %s", action, strerror(errno));
	return result;
}

void *worker_allocate(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (memory == MAP_FAILED || !memory)
		worker_fail("cannot allocate %zu bytes: %s", size, strerror(errno));
	return memory;
}

void worker_note_path(struct worker *worker, int fd)
{
	struct outcome *outcome = &worker->outcome;
	struct shunt_status status;

	worker_check(shunt_query(fd, &status), "ask for the socket's path");
	outcome->fast_bytes = status.fast_bytes_received - worker->fast_bytes_before;
	outcome->path = status.receive_path ? status.receive_path : status.send_path;
	snprintf(outcome->reason, sizeof(outcome->reason), "%s", status.reason);
}

void worker_begin(struct worker *worker, int fd)
{
	struct outcome *outcome = &worker->outcome;
	struct shunt_status status;

	if (fd >= 0 && !shunt_query(fd, &status))
		worker->fast_bytes_before = status.fast_bytes_received;
	if (!worker->orders.is_server)
		memset(&worker->histogram, 0, sizeof(worker->histogram));
	outcome->sent = outcome->received = outcome->unanswered = 0;
	outcome->handled_bytes = outcome->in_place_bytes = outcome->send_time = 0;
	worker->cpu_time_before = clock_read(CLOCK_PROCESS_CPUTIME_ID);
	worker->started = clock_now();
}

void worker_end(struct worker *worker, int fd)
{
	struct outcome *outcome = &worker->outcome;

	outcome->elapsed = max_u64(clock_now() - worker->started, 1);
	outcome->cpu_time = clock_read(CLOCK_PROCESS_CPUTIME_ID) - worker->cpu_time_before;
	if (fd >= 0) {
		outcome->bytes = outcome->received * worker->orders.trial.size;
		worker_note_path(worker, fd);
	}
}

void worker_await_reader(const struct worker *worker, uint64_t number)
{
	while (load_acquire(&worker->board->read) < number)
		if (worker->orders.shares_cpu)
			sched_yield();
}

void worker_spin_for(uint64_t duration)
{
	for (const uint64_t end = clock_now() + duration; clock_now() < end;)
		continue;
}

static struct board *map_board(int fd)
{
	struct board *board = mmap(NULL, (size_t)lseek(fd, 0, SEEK_END), PROT_READ | PROT_WRITE,
				   MAP_SHARED | MAP_POPULATE, fd, 0);

	worker_check(board == MAP_FAILED ? -1 : 0, "map the shared board");
	return board;
}

static void settle(const struct orders *orders)
{
	cpu_set_t cpus;

	if (orders_want_shunt(orders) && !shunt_is_loaded())
		worker_fail(LIBRARY_NAME " did not load; see the loader's message");
	if (!orders_want_shunt(orders) && shunt_is_loaded())
		worker_fail(LIBRARY_NAME " is loaded without LD_PRELOAD, so the kernel cannot be "
					 "measured alone; see /etc/ld.so.preload");
	CPU_ZERO(&cpus);
	CPU_SET((size_t)orders->cpu, &cpus);
	worker_check(sched_setaffinity(0, sizeof(cpus), &cpus), "move to the chosen CPU");
}

void worker_main(int channel)
{
	const struct orders *orders = &self.orders;

	self.channel = channel;
	if (bytes_receive(channel, &self.orders, sizeof(self.orders), FOREVER))
		cli_fail(EXIT_USAGE, WORKER_VARIABLE " is for shunt bench's own use; unset it");
	settle(orders);
	if (orders->board_fd >= 0)
		self.board = map_board(orders->board_fd);
	if (orders->trial.test == TEST_PLAIN)
		plain_run(&self);
	else if (orders->trial.test == TEST_CAPTURE)
		capture_run(&self);
	else if (side_is_floor(orders->trial.side))
		(self.board ? floor_memory_run : floor_verbs_run)(&self);
	else if (test_is_feed(orders->trial.test))
		feed_run(&self);
	else
		(orders->is_server ? server_run : client_run)(&self);
	if (!orders->is_server) {
		worker_report(&self, STAGE_DONE);
		bytes_send(channel, &self.histogram, sizeof(self.histogram));
	}
	/* To leave now would disturb the other end, which may still be measuring. */
	await_input(channel, -1, FOREVER);
	exit(EXIT_OK);
}

#include "calls/status.h"

#include <pthread.h>

#include "calls/tcp.h"
#include "calls/udp.h"
#include "wait/wait.h"

/* Nothing signals that the peer has become ready for a switch. */
#define LOOK_INTERVAL (200 * MICROSECOND)

struct fast_wait {
	struct waiter waiter;
	struct tcp *tcp;
};

static struct shunt_status describe(enum path receive_path, enum path send_path, enum reason reason,
				    uint32_t option, const struct socket_stats *stats)
{
	struct shunt_status status = {
		.receive_path = (enum shunt_path)receive_path,
		.send_path = (enum shunt_path)send_path,
		.reason = reason_name(receive_path || send_path ? REASON_NONE : reason),
	};

	_Static_assert(sizeof(status.option) >= SOCKET_OPTION_TEXT_SIZE, "a name fits");
	if (!receive_path && !send_path && reason == REASON_SOCKET_OPTION)
		socket_option_format(option, status.option);
	if (stats != &stats_unlisted) {
		status.fast_bytes_received = stats->direction[RX].fast_bytes;
		status.fast_bytes_sent = stats->direction[TX].fast_bytes;
		status.upgrades = stats->upgrades;
	}
	return status;
}

static struct shunt_status status_of(struct stream *stream)
{
	struct shunt_status status;

	stream_refresh_paths(stream);
	stream_lock(stream);
	status = describe(stream->side[RX].open ? stream->link->path : PATH_KERNEL,
			  stream->side[TX].open ? stream->link->path : PATH_KERNEL, stream->reason,
			  stream->eligibility.option, stream->stats);
	stream_unlock(stream);
	return status;
}

static struct shunt_status status_of_udp(struct udp *udp)
{
	struct dgram *dgram = &udp->dgram;
	struct shunt_status status;

	dgram_refresh(dgram);
	udp_upkeep(udp);
	dgram_lock(dgram);
	status = describe(dgram->side[RX].path, dgram->side[TX].path, dgram->reason,
			  dgram_blamed_option(dgram), dgram->stats);
	dgram_unlock(dgram);
	return status;
}

bool status_read(int fd, struct shunt_status *status)
{
	struct file *file;
	bool is_socket;

	if (!file_peek(fd))
		return false;
	thread_enter();
	file = file_get(fd);
	is_socket = tcp_of(file) || udp_of(file);
	if (is_socket)
		*status = tcp_of(file) ? status_of(&tcp_of(file)->stream)
				       : status_of_udp(udp_of(file));
	if (file)
		file_put(file);
	thread_leave();
	return is_socket;
}

static int look(struct waiter *waiter, enum look kind)
{
	struct tcp *tcp = container_of(waiter, struct fast_wait, waiter)->tcp;
	int result;

	(void)kind;
	if (tcp->stream.pollable.fd < 0)
		return -EBADF;
	tcp_upkeep(tcp);
	stream_refresh_paths(&tcp->stream);
	result = stream_switch_now(&tcp->stream);
	waiter->query.deadline = clock_now() + LOOK_INTERVAL;
	if (result == -EAGAIN)
		return 0;
	return result ? result : 1;
}

static void unwatch(struct waiter *waiter)
{
	(void)waiter;
}

static void abandon(struct waiter *waiter)
{
	file_put(&container_of(waiter, struct fast_wait, waiter)->tcp->file);
}

int status_await_fast(int fd, uint64_t timeout)
{
	struct fast_wait wait = { .waiter = { .look = look,
					      .unwatch = unwatch,
					      .abandon = abandon,
					      .timeout = timeout } };
	struct file *file = file_peek(fd);
	int result = -EBADF;

	if (!tcp_of(file))
		return udp_of(file) ? -EOPNOTSUPP : -ENOTSOCK;
	pthread_testcancel();
	thread_enter();
	wait.tcp = tcp_get(fd);
	if (wait.tcp) {
		stream_offer_soon(&wait.tcp->stream);
		result = wait_run(&wait.waiter);
		file_put(&wait.tcp->file);
	}
	thread_leave();
	if (result > 0)
		return 0;
	return result ? result : -ETIMEDOUT;
}

#include "calls/tcp.h"

#include "base/sys.h"
#include "process/control_thread.h"
#include "process/process.h"
#include "wait/epoll.h"

/* With none of it left to the control thread. */
static void upkeep_in_place(struct tcp *tcp)
{
	this_thread.does_control = true;
	tcp_upkeep(tcp);
	this_thread.does_control = false;
}

static void start(struct tcp *tcp, enum role role, uint16_t port)
{
	if (stream_start(&tcp->stream, role, port))
		epoll_review(&tcp->stream.pollable);
	if (tcp->stream.young_calls)
		return;
	upkeep_in_place(tcp);
	if (control_takes_over()) {
		if (!user_guard.ready)
			user_guard_prepare();
		control_post(&tcp->stream.pollable.job, true);
	}
}

void tcp_created(int fd)
{
	if (fd < 0 || thread_is_inside())
		return;
	process_start();
	thread_enter();
	tcp_leave(tcp_create(fd));
}

void tcp_listening(int fd)
{
	struct tcp *tcp = tcp_enter(fd);

	if (!tcp)
		return;
	tcp->listening = true;
	tcp->listening_port = 0;
	if (!process_is_sandboxed)
		stats_publish();
	control_thread_ensure();
	tcp_leave(tcp);
}

static uint16_t port_of(struct tcp *listener, int fd)
{
	struct endpoint local;

	if (!load_relaxed(&listener->listening_port) &&
	    !endpoint_of_socket(&local, fd, SYS_getsockname))
		listener->listening_port = local.port;
	return load_relaxed(&listener->listening_port);
}

void tcp_accepted(int listener_fd, int fd)
{
	struct tcp *listener = fd < 0 ? NULL : tcp_enter(listener_fd), *tcp;

	if (!listener)
		return;
	tcp = tcp_create(fd);
	/* A connection gets its listener's options. */
	if (tcp && listener->stream.eligibility.kept[RX] & BLOCKER_SOCKET_OPTION)
		stream_hold_for_option(&tcp->stream, listener->stream.eligibility.option);
	if (tcp && listener->stream.chose_send_buffer)
		stream_limit_backlog(&tcp->stream, true);
	if (tcp && blocking_had_negative(&listener->blocking, listener_fd)) {
		blocking_note_unknown(fd);
		stream_hold_for_option(&tcp->stream, SOCKET_OPTION_TIMEOUT);
	}
	if (tcp)
		start(tcp, ROLE_SERVER, port_of(listener, listener_fd));
	file_put(&listener->file);
	tcp_leave(tcp);
}

void tcp_connected(int fd, const struct sockaddr *address)
{
	struct tcp *tcp = tcp_enter(fd);
	uint16_t port = 0;

	if (!tcp)
		return;
	tcp->listening = false;
	/* The kernel has read it, and both families have the port in one place. */
	if (address)
		memcpy(&port, (const char *)address + offsetof(struct sockaddr_in, sin_port),
		       sizeof(port));
	start(tcp, ROLE_CLIENT, port);
	this_thread.touched_kernel = true;
	tcp_leave(tcp);
}

void tcp_disconnecting(int fd)
{
	struct tcp *tcp = tcp_enter(fd);

	if (!tcp)
		return;
	stream_disconnect(&tcp->stream);
	this_thread.touched_kernel = true;
	tcp_leave(tcp);
}

bool tcp_hold(int fd, uint32_t directions, enum blocker blocker, uint64_t duration)
{
	struct tcp *tcp = tcp_enter(fd);

	if (!tcp)
		return false;
	stream_hold(&tcp->stream, directions, blocker, duration);
	tcp_leave(tcp);
	return true;
}

void tcp_hold_for_option(int fd, uint32_t option)
{
	struct tcp *tcp = tcp_enter(fd);

	if (!tcp)
		return;
	stream_hold_for_option(&tcp->stream, option);
	/* Only the real calls give control messages, so they take over at once. */
	if (tcp->stream.pollable.managed)
		tcp_upkeep(tcp);
	tcp_leave(tcp);
}

void tcp_expect_reports(int fd)
{
	struct tcp *tcp = tcp_enter(fd);

	if (!tcp)
		return;
	if (stream_expect_reports(&tcp->stream))
		upkeep_in_place(tcp);
	tcp_leave(tcp);
}

bool tcp_shutting_down(int fd, int how)
{
	static const uint32_t directions[] = {
		[SHUT_RD] = POLLIN, [SHUT_WR] = POLLOUT, [SHUT_RDWR] = BOTH_DIRECTIONS
	};
	struct tcp *tcp = (size_t)how < ARRAY_SIZE(directions) ? tcp_enter(fd) : NULL;
	bool deferred;

	if (!tcp)
		return false;
	stream_hold(&tcp->stream, directions[how], BLOCKER_SHUTDOWN, FOREVER);
	deferred = how != SHUT_RD && stream_defer_fin(&tcp->stream);
	tcp_leave(tcp);
	return deferred;
}

void tcp_settings_changed(int fd)
{
	struct tcp *tcp = tcp_enter(fd);

	if (!tcp)
		return;
	blocking_forget(&tcp->blocking);
	if (tcp->stream.pollable.managed || tcp->stream.pollable.kernel_spin)
		stream_read_low_water(&tcp->stream);
	tcp_leave(tcp);
}

int tcp_unread(int fd)
{
	struct tcp *tcp = tcp_enter(fd);
	int count;

	if (!tcp)
		return -1;
	count = tcp->stream.pollable.managed ? stream_unread(&tcp->stream) : -1;
	tcp_leave(tcp);
	return count;
}

bool tcp_has_ring_bytes(int fd)
{
	struct tcp *tcp = tcp_enter(fd);
	const bool has_bytes = tcp && tcp_needs_wrappers(tcp);

	if (tcp)
		tcp_leave(tcp);
	return has_bytes;
}

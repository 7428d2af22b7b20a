#include "calls/tcp_options.h"

#include <errno.h>
#include <linux/tcp.h>
#include <linux/tls.h>
#include <netinet/in.h>

#include "calls/tcp.h"
#include "tcp/courier.h"
#include "tcp/options.h"

int tcp_option_check(int fd, int level, int name)
{
	const bool encrypts = level == SOL_TLS && name == TLS_TX;
	const bool decrypts = level == SOL_TLS && name == TLS_RX;
	const bool counts_peeks = level == SOL_SOCKET && name == SO_PEEK_OFF;
	const bool stamps = stamping_is_option(level, name);
	struct tcp *tcp = encrypts || decrypts || counts_peeks || stamps ? tcp_enter(fd) : NULL;
	bool refused;

	if (!tcp)
		return 0;
	if (stamps) {
		stream_expect_stamping(&tcp->stream);
		tcp_leave(tcp);
		return 0;
	}
	/* The kernel would encrypt the rest of a resend, and knows nothing of the ring's bytes. */
	stream_lock(&tcp->stream);
	refused = encrypts ? courier_is_busy(&tcp->stream) : stream_needs_wrappers(&tcp->stream);
	stream_unlock(&tcp->stream);
	tcp_leave(tcp);
	if (!refused)
		return 0;
	/* A TLS library then does the work itself. Before 6.9 Linux always gives the other error.
	 */
	return counts_peeks ? -EOPNOTSUPP : -EBUSY;
}

void tcp_option_set(int fd, int level, int name)
{
	const bool send_buffer =
		level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_SNDBUFFORCE);
	struct tcp *tcp = tcp_enter(fd);
	bool needs_kernel;

	if (!tcp)
		return;
	needs_kernel = stamping_is_option(level, name) ? stream_note_stamping(&tcp->stream, name)
						       : options_need_kernel(fd, level, name);
	if (send_buffer || (level == IPPROTO_TCP && name == TCP_USER_TIMEOUT))
		stream_limit_backlog(&tcp->stream, send_buffer);
	if (level == SOL_SOCKET && name == SO_LINGER) {
		stream_lock(&tcp->stream);
		tcp->stream.linger_replaced = false;
		stream_unlock(&tcp->stream);
	}
	tcp_leave(tcp);
	if (needs_kernel)
		tcp_hold_for_option(fd, stamping_is_option(level, name)
						? SOCKET_OPTION_STAMPING
						: SOCKET_OPTION_ID(level, name));
}

/* struct tcp_zerocopy_receive of Linux 5.12. Older headers have only its start. */
struct zerocopy_receive {
	uint64_t address;
	uint32_t length, recv_skip_hint, inq;
	int32_t err;
	uint64_t copybuf_address;
	int32_t copybuf_len;
	uint32_t flags;
	uint64_t msg_control, msg_controllen;
	uint32_t msg_flags, reserved;
};

/* Only the kernel's pages can be mapped. It has the caller read any other bytes in the usual way.
 */
bool tcp_option_answer(int fd, int level, int name, void *value, const socklen_t *size)
{
	struct zerocopy_receive request = { 0 };
	socklen_t room = 0;

	if (level != IPPROTO_TCP || name != TCP_ZEROCOPY_RECEIVE ||
	    !tcp_hold(fd, POLLIN, BLOCKER_KERNEL_CALL, FOREVER) || !tcp_has_ring_bytes(fd) ||
	    !user_copy(&room, size, sizeof(room)) ||
	    !user_copy(&request, value, min_size(room, sizeof(request))))
		return false;
	request.length = request.inq = request.msg_flags = 0;
	request.err = request.copybuf_len = 0;
	request.msg_controllen = 0;
	request.recv_skip_hint = (uint32_t)tcp_unread(fd);
	return user_copy(value, &request, min_size(room, sizeof(request)));
}

void tcp_option_complete(int fd, int level, int name, void *value, socklen_t size)
{
	const bool wants_info = level == IPPROTO_TCP && name == TCP_INFO;
	const bool wants_more = level == SOL_SOCKET && (name == SO_ERROR || name == SO_LINGER);
	struct tcp *tcp = wants_info || wants_more ? tcp_enter(fd) : NULL;
	union {
		struct tcp_info info;
		struct linger linger;
		int error;
	} answer = { 0 };

	if (!tcp)
		return;
	size = (socklen_t)min_size(size, sizeof(answer));
	memcpy(&answer, value, size);
	if (wants_info) {
		stream_complete_info(&tcp->stream, &answer.info);
	} else if (name == SO_ERROR) {
		answer.error = -stream_take_error(&tcp->stream, -answer.error);
	} else {
		stream_lock(&tcp->stream);
		if (tcp->stream.linger_replaced)
			answer.linger = tcp->stream.linger;
		stream_unlock(&tcp->stream);
	}
	memcpy(value, &answer, size);
	tcp_leave(tcp);
}

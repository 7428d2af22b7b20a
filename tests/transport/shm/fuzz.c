/*
 * A libFuzzer target for all that a peer on this host controls: its answer in the handshake, and
 * then the words of the rings and the ready set while the stream reads, writes and polls. It also
 * runs the input as a seccomp filter.
 */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/sys.h"
#include "fuzz_input.h"
#include "tcp/internal.h"
#include "transport/shm/offer.h"

#define BUFFER_SIZE (3 * SHM_MIN_RING)

/* An honest answer with two of its bytes changed, if the input says so. */
static void send_answer(int connection, struct input *input)
{
	const int fds[] = { sys_memfd("link", ring_slot_size(SHM_MIN_RING)),
			    sys_memfd("session", sizeof(struct session_memory)) };
	struct shm_message answer = { SHM_MAGIC, SHM_VERSION, 0, 1, 1, SHM_GUEST, SHM_MIN_RING };
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(fds))];
	} rights = { .header = { CMSG_LEN(sizeof(fds)), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec part = { &answer, sizeof(answer) };
	const struct msghdr message = { NULL, 0, &part, 1, &rights, sizeof(rights), 0 };

	for (int change = 0; change < 2; change++) {
		const uint16_t value = take(input);

		if ((value & 0xff) < sizeof(answer))
			((uint8_t *)&answer)[value & 0xff] ^= (uint8_t)(value >> 8);
		else if ((value & 0xff) == sizeof(answer))
			part.iov_len = 1 + (value >> 8) % sizeof(answer);
	}
	memcpy(rights.space + CMSG_LEN(0), fds, sizeof(fds));
	must(sendmsg(connection, &message, 0) > 0);
	close(fds[0]), close(fds[1]);
}

static void change_word(struct link *link, struct input *input)
{
	struct ring_control *rx = link->rx.control, *tx = link->tx.control;
	struct ready_set *ready = &session_older(NULL)->shared->ready[SHM_GUEST];
	_Atomic uint64_t *const words[] = { &rx->tail,		 &rx->kernel_start,
					    &rx->origin,	 &rx->head,
					    &rx->kernel_read,	 &tx->tail,
					    &tx->origin,	 &tx->head,
					    &tx->kernel_read,	 &ready->groups,
					    &ready->slots[0][0], &ready->slots[63][7],
					    &rx->marks[0].end,	 &rx->marks[RING_MARKS - 1].end };
	const uint16_t choice = take(input);

	rx->mark_count += choice;
	tx->wants_marks = choice & 1;
	*words[(choice & 0xff) % ARRAY_SIZE(words)] += (uint64_t)(int16_t)take(input)
						       << (choice >> 8) % 64;
}

/* The buffers are exact, so that the sanitizer sees a copy that runs over. */
static void move_bytes(struct stream *stream, enum direction direction, int flags, size_t size)
{
	const struct iovec parts[] = { { calloc(1, size / 2 + 1), size / 2 + 1 },
				       { calloc(1, size - size / 2 + 1), size - size / 2 + 1 } };
	struct transfer transfer = transfer_of_parts(parts, size + 2, flags);

	transfer.receipt = size % 2 ? &(struct receipt_stamp){ 0 } : NULL;
	if (direction == RX)
		stream_receive(stream, &transfer);
	else
		stream_send(stream, &transfer);
	must(transfer.done <= transfer.size);
	free(parts[0].iov_base), free(parts[1].iov_base);
}

static void move_quickly(struct stream *stream, unsigned int way, size_t size)
{
	char *buffer = calloc(1, size), *room;
	const void *lent;
	size_t got;

	switch (way % 4) {
	case 0:
		got = stream_receive_quickly(stream, buffer, size, way & 4);
		must((got ? got : stream_receive_lingering(stream, buffer, size, way & 4)) <= size);
		break;
	case 1:
		stream_warm(stream, size);
		stream_send_quickly(stream, buffer, size);
		break;
	case 2:
		got = stream_lend(stream, &lent, size, way & 4, false);
		if (got && way & 8)
			stream_unread(stream);
		if (got)
			must(memcpy(buffer, lent, got) && !stream_release(stream, lent));
		break;
	default:
		room = stream_reserve(stream, size);
		if (room)
			stream_commit(stream, memset(room, 1, size), size, buffer, way & 4);
	}
	free(buffer);
}

static void drive(struct stream *stream, int other_end, struct input *input)
{
	static const int flags[] = { 0, MSG_PEEK, MSG_TRUNC, MSG_WAITALL };

	while (input->size) {
		const uint16_t step = take(input);
		struct poll_query query = { .events = step >> 8 & 7, .arm = step & 0x80 };

		switch (step % 8) {
		case 0:
			move_bytes(stream, RX, flags[step / 8 % 4], take(input) % BUFFER_SIZE);
			break;
		case 1:
			move_bytes(stream, TX, MSG_NOSIGNAL, take(input) % BUFFER_SIZE);
			break;
		case 2:
			stream_poll(&stream->pollable, &query);
			stream_unread(stream);
			break;
		case 3:
			send(other_end, "kernel", 6, MSG_DONTWAIT | MSG_NOSIGNAL);
			reactor_poll();
			break;
		case 4:
			move_quickly(stream, step / 8, 1 + take(input) % BUFFER_SIZE);
			break;
		default:
			change_word(stream->link, input);
		}
	}
}

static void connect_pair(int ends[2])
{
	static struct sockaddr_in address = { .sin_family = AF_INET };
	static int listener = -1;
	const struct linger reset = { 1, 0 };
	socklen_t size = sizeof(address);
	sigset_t timer, before;

	if (listener < 0) {
		address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		listener = socket(AF_INET, SOCK_STREAM, 0);
		must(!bind(listener, (struct sockaddr *)&address, size) && !listen(listener, 1) &&
		     !getsockname(listener, (struct sockaddr *)&address, &size));
	}
	ends[0] = socket(AF_INET, SOCK_STREAM, 0);
	/* libFuzzer's timer has no SA_RESTART, and would end these calls with EINTR. */
	sigemptyset(&timer);
	sigaddset(&timer, SIGALRM);
	sigprocmask(SIG_BLOCK, &timer, &before);
	must(!connect(ends[0], (struct sockaddr *)&address, size));
	ends[1] = accept(listener, NULL, NULL);
	sigprocmask(SIG_SETMASK, &before, NULL);
	/* Thousands of connections must not linger in TIME_WAIT. */
	must(!setsockopt(ends[1], SOL_SOCKET, SO_LINGER, &reset, sizeof(reset)));
}

static void use_link(struct link *link, struct stream *stream, struct input *input)
{
	int ends[2];

	connect_pair(ends);
	stream->pollable.fd = ends[0];
	stream->link = link;
	stream->stats = &stats_unlisted;
	stream->low_water = 1;
	socket_watch_init(&stream->watch, &stream->pollable, KERNEL_INPUT | POLL_OUTPUT);
	drive(stream, ends[1], input);
	stream_close(stream);
	close(ends[1]), close(ends[0]);
}

static void run_as_filter(const uint8_t *data, size_t size)
{
	struct sock_filter code[32];
	const struct sock_fprog program = {
		(unsigned short)min_size(size / sizeof(code[0]), ARRAY_SIZE(code)), code
	};
	const long arguments[SECCOMP_ARGUMENTS] = { 1, 2, 3 };
	struct seccomp_copy *copy;

	memcpy(code, data, program.len * sizeof(code[0]));
	copy = seccomp_copy(&program);
	must(copy);
	seccomp_add(copy);
	must(!seccomp_is_allowed(SYS_read, arguments) || seccomp_is_harmless(SYS_read, arguments));
	seccomp_remove(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct stream stream;
	struct input input = { data, size };
	struct shm_offer offer = { .handshake.kind = &handshake_for_link,
				   .waiters = &stream.pollable.waiters };
	enum reason reason;
	int connection[2];

	run_as_filter(data, size);
	memset(&stream, 0, sizeof(stream));
	pollable_init(&stream.pollable, -1, stream_poll);
	must(!socketpair(AF_UNIX, SOCK_STREAM, 0, connection));
	send_answer(connection[1], &input);
	offer.handshake.connection = connection[0];
	lock_take(&reactor_lock);
	reason = handshake_finish(&offer.handshake);
	lock_drop(&reactor_lock);
	if (reason == REASON_NONE)
		use_link(offer.link, &stream, &input);
	sessions_close_idle();
	must(!session_older(NULL));
	close(connection[0]), close(connection[1]);
	return 0;
}

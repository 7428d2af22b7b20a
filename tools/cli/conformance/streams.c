/* The checks of TCP on RC. Every byte is compared with what its position calls for. */
#include <inttypes.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../cli.h"
#include "base/clock.h"
#include "check.h"
#include "qp_fault.h"

#define BLOCK_SIZE (MIB + 1)
#define ATTEMPTS 4
#define BULK_SIZE (8 * MIB)
#define LARGEST_BULK (128 * MIB)
#define READER_PAUSE_MICROSECONDS 300000
/* Fits the smallest ring. */
#define UNREAD_SIZE (2 * KIB)
/* The most that "auto" gives. */
#define USUAL_CREDITS 512

struct stream {
	int fd;
	uint64_t sent, received;
	/* How much of both went through the kernel, as of the last upgrade. */
	uint64_t slow;
};

static uint8_t block[BLOCK_SIZE];

static void send_bytes(struct stream *stream, uint64_t size)
{
	for (const uint64_t end = stream->sent + size; stream->sent < end;) {
		const size_t piece = min_u64(end - stream->sent, BLOCK_SIZE);

		for (size_t i = 0; i < piece; i++)
			block[i] = check_byte(2 * (stream->sent + i) + check.is_server);
		stream->sent +=
			(uint64_t)check_must(send(stream->fd, block, piece, MSG_NOSIGNAL), "send");
	}
}

static void receive_bytes(struct stream *stream, uint64_t size)
{
	for (const uint64_t end = stream->received + size; stream->received < end;) {
		const long count = check_must(
			recv(stream->fd, block, min_u64(end - stream->received, BLOCK_SIZE), 0),
			"receive");

		if (!count)
			check_end(RESULT_ABANDONED, "the stream ended early");
		for (long i = 0; i < count; i++, stream->received++)
			if (block[i] != check_byte(2 * stream->received + !check.is_server))
				check_end(RESULT_FAIL, "byte %" PRIu64 " arrived damaged",
					  stream->received);
	}
}

/* From the client and back. */
static void bounce(struct stream *stream, uint64_t size)
{
	(check.is_server ? receive_bytes : send_bytes)(stream, size);
	(check.is_server ? send_bytes : receive_bytes)(stream, size);
}

static uint64_t count_slow(const struct stream *stream)
{
	const struct shunt_status status = check_status(stream->fd);

	return stream->sent + stream->received - status.fast_bytes_sent -
	       status.fast_bytes_received;
}

static void make_fast(struct stream *stream)
{
	for (const uint64_t since = clock_now();; check_await_upgrade(stream->fd, since)) {
		bool is_fast;

		stream->slow = count_slow(stream);
		bounce(stream, 1);
		is_fast = count_slow(stream) == stream->slow &&
			  check_status(stream->fd).send_path == SHUNT_PATH_RDMA;
		if (check_trade(is_fast) && is_fast)
			return;
	}
}

static struct stream open_fast(void)
{
	struct stream stream = { .fd = check_connect() };

	make_fast(&stream);
	return stream;
}

static void expect_fast(const struct stream *stream)
{
	if (count_slow(stream) != stream->slow)
		check_end(RESULT_FAIL, "%" PRIu64 " bytes went through the kernel (now: %s)",
			  count_slow(stream) - stream->slow, check_status(stream->fd).reason);
}

/* A ring shrinks by way of the kernel, so one attempt may miss. */
static void bounce_fast(struct stream *stream, uint64_t size)
{
	for (int attempt = 1;; attempt++) {
		bool is_fast;

		bounce(stream, size);
		is_fast = count_slow(stream) == stream->slow;
		if (check_trade(is_fast) && is_fast)
			return;
		if (attempt >= ATTEMPTS)
			expect_fast(stream);
		make_fast(stream);
	}
}

/* On both sides of the devices' inline sizes, the MTUs, and the sizes of rings and requests. */
void verify_rc_sizes(void)
{
	static const uint32_t limits[] = { 1,	     64,       96,	  101,	128,  156,
					   188,	     256,      512,	  1024, 2048, 4096,
					   32 * KIB, 64 * KIB, 256 * KIB, MIB };
	struct stream stream = open_fast();

	for (size_t i = 0; i < ARRAY_SIZE(limits); i++) {
		bounce_fast(&stream, limits[i]);
		bounce_fast(&stream, limits[i] + 1);
	}
	check_end(RESULT_PASS, "%zu sizes from 1 byte to 1 MiB, each way", 2 * ARRAY_SIZE(limits));
}

/* It lasts long enough for a ring to grow, where the port's speed calls for that. */
void verify_rc_full_rings(void)
{
	const uint64_t own = max_u64(BULK_SIZE, 2 * cli_settings.values.policy.ring_size);
	const uint64_t size = max_u64(own, min_u64(check_trade(own), LARGEST_BULK));
	struct stream stream = open_fast();

	for (int turn = 0; turn < 2; turn++) {
		if (turn != check.is_server) {
			send_bytes(&stream, size);
			continue;
		}
		usleep(READER_PAUSE_MICROSECONDS);
		receive_bytes(&stream, size);
	}
	expect_fast(&stream);
	check_end(RESULT_PASS, "%" PRIu64 " MiB to a reader that starts late, each way",
		  size / MIB);
}

/* Only a reader that is stopped is sure to return none. */
void verify_rc_credits(void)
{
	const uint64_t depth = max_u64(cli_settings.values.rdma.receive_depth, USUAL_CREDITS);
	const uint64_t count = 2 * max_u64(depth, min_u64(check_trade(depth), UINT16_MAX));
	struct stream stream = open_fast();

	for (int turn = 0; turn < 2; turn++) {
		if (turn == check.is_server) {
			check_stand_still();
			receive_bytes(&stream, count);
			continue;
		}
		check_trade(0);
		for (uint64_t i = 0; i < count; i++)
			send_bytes(&stream, 1);
		check_trade(0);
	}
	expect_fast(&stream);
	/* A reader that goes on may seal the ring, to fetch what the writer had to hold back. */
	make_fast(&stream);
	check_end(RESULT_PASS, "%" PRIu64 " sends to a stopped reader, each way", count);
}

void verify_rc_fork(void)
{
	struct stream stream = open_fast();
	int status = -1;
	pid_t child;

	send_bytes(&stream, UNREAD_SIZE);
	expect_fast(&stream);
	check_trade(0);
	child = (pid_t)check_must(fork(), "fork");
	if (!child) {
		receive_bytes(&stream, UNREAD_SIZE);
		bounce(&stream, UNREAD_SIZE);
		_exit(0);
	}
	waitpid(child, &status, 0);
	if (WIFSIGNALED(status))
		check_end(RESULT_FAIL, "the child died of signal %d", WTERMSIG(status));
	if (status)
		_exit(1);
	stream.received += 2 * UNREAD_SIZE;
	stream.sent += UNREAD_SIZE;
	make_fast(&stream);
	bounce_fast(&stream, MIB);
	check_end(RESULT_PASS, "children read what was queued, and the parents went on over RDMA");
}

/* Both ends then send on a link that they still believe in. */
void verify_rc_failover(void)
{
	struct stream stream = open_fast();

	send_bytes(&stream, UNREAD_SIZE);
	expect_fast(&stream);
	check_trade(0);
	if (check.is_server && !qp_fault_all())
		check_end(RESULT_UNSUPPORTED, "the driver refused to fail a queue pair on request");
	check_trade(0);
	send_bytes(&stream, UNREAD_SIZE);
	receive_bytes(&stream, 2 * UNREAD_SIZE);
	bounce(&stream, MIB);
	if (count_slow(&stream) == stream.slow)
		check_end(RESULT_FAIL, "the link outlived its queue pair");
	check_end(RESULT_PASS, "a queue pair was failed, and TCP took over with no byte lost");
}

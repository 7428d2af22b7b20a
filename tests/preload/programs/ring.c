/*
 * Reads a socket through liburing. It prints the connection's path before the ring is set up, and
 * after. Without an argument it sets none up. As a library, it is run by ring_main().
 */
#include <liburing.h>

#include "talk.h"

int ring_main(const int ends[2]);

int ring_main(const int ends[2])
{
	struct __kernel_timespec limit = { 10, 0 };
	struct io_uring_cqe *done;
	struct io_uring ring;
	char text[8];

	REQUIRE(write(ends[0], "early", 5) == 5);
	if (io_uring_queue_init(8, &ring, 0))
		return 77;
	for (int round = 0; round < 50; round++) {
		io_uring_prep_recv(io_uring_get_sqe(&ring), ends[1], text, 5, MSG_WAITALL);
		REQUIRE(io_uring_submit(&ring) == 1);
		REQUIRE(!io_uring_wait_cqe_timeout(&ring, &done, &limit) && done->res == 5);
		io_uring_cqe_seen(&ring, done);
		REQUIRE(!memcmp(text, round ? "later" : "early", 5));
		REQUIRE(write(ends[0], "later", 5) == 5);
	}
	puts(path_of(ends[0]));
	return 0;
}

#ifdef ENROLS
extern int (*enrolled)(const int *);

__attribute__((constructor)) static void enrol(void)
{
	enrolled = ring_main;
}
#endif

int main(int argc, char **argv)
{
	int ends[2];

	(void)argv;
	connect_ends(ends);
	puts(settle(ends));
	return argc > 1 ? ring_main(ends) : 0;
}

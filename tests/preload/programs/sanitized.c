/* Uses fast sockets rightly, or with the fault that its argument names. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>

#include "talk.h"

#define THREADS 3

static int ends[2];
static char shared[8];
static int step;

static void *use_own_connections(void *unused)
{
	for (int round = 0; round < 3; round++) {
		struct epoll_event event = { .events = EPOLLIN };
		const int set = epoll_create1(0);
		char block[2000] = "";
		int own[2];

		connect_ends(own);
		settle(own);
		REQUIRE(!epoll_ctl(set, EPOLL_CTL_ADD, own[1], &event));
		REQUIRE(send(own[0], block, sizeof(block), 0) == sizeof(block));
		REQUIRE(epoll_wait(set, &event, 1, -1) == 1);
		REQUIRE(recv(own[1], block, sizeof(block), MSG_WAITALL) == sizeof(block));
		REQUIRE(!close(own[0]) && !close(own[1]) && !close(set));
	}
	return unused;
}

/* Only the socket orders this store before the reader's load. */
static void *store_and_send(void *unused)
{
	shared[0] = 1;
	REQUIRE(send(ends[0], "x", 1, 0) == 1);
	return unused;
}

static void *receive_into_shared(void *unused)
{
	REQUIRE(recv(ends[1], shared, 1, 0) == 1);
	__atomic_store_n(&step, 1, __ATOMIC_RELAXED);
	return unused;
}

static void send_a_byte(int number)
{
	(void)number;
	REQUIRE(write(ends[0], "x", 1) == 1);
}

static void work(void)
{
	pthread_t threads[THREADS];
	char byte;

	for (int i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, use_own_connections, NULL);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	pthread_create(&threads[0], NULL, store_and_send, NULL);
	REQUIRE(recv(ends[1], &byte, 1, 0) == 1 && shared[0] == 1);
	pthread_join(threads[0], NULL);
	/* The handler ends the wait. */
	signal(SIGALRM, send_a_byte);
	ualarm(10000, 0);
	while (read(ends[1], &byte, 1) != 1)
		REQUIRE(errno == EINTR);
}

static void race(void)
{
	pthread_t thread;

	REQUIRE(send(ends[0], "x", 1, 0) == 1);
	pthread_create(&thread, NULL, receive_into_shared, NULL);
	while (!__atomic_load_n(&step, __ATOMIC_RELAXED))
		usleep(100);
	REQUIRE(shared[0] == 'x');
	pthread_join(thread, NULL);
}

static void overflow(void)
{
	char *volatile small = malloc(2);

	REQUIRE(send(ends[0], "xyz", 3, 0) == 3);
	REQUIRE(recv(ends[1], small, 3, MSG_WAITALL) == 3);
	free(small);
}

int main(int argc, char **argv)
{
	connect_ends(ends);
	puts(settle(ends));
	fflush(stdout);
	if (argc == 1)
		work();
	else if (!strcmp(argv[1], "race"))
		race();
	else
		overflow();
	return 0;
}

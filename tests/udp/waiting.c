/* Blocking, polling, signals and threads on a UDP socket. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>

#include "udp/pair.h"

enum way {
	BY_RECV,
	BY_POLL,
	BY_SELECT,
	BY_EPOLL,
	WAYS
};

struct reader {
	pthread_t thread;
	struct pair *pair;
	enum way way;
	_Atomic pid_t task;
	long result;
};

static int epoll_on(int fd, uint32_t events)
{
	const int set = MUST(epoll_create1(0));

	MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ events, { .fd = fd } }));
	return set;
}

static uint32_t epoll_events(int set, int timeout)
{
	struct epoll_event event = { 0 };

	MUST(epoll_wait(set, &event, 1, timeout));
	return event.events;
}

static void *wait_and_read(void *argument)
{
	struct reader *reader = argument;
	const int fd = reader->pair->receiver;
	uint8_t bytes[SMALL];
	fd_set set;

	FD_ZERO(&set);
	FD_SET(fd, &set);
	reader->task = gettid();
	if (reader->way == BY_POLL)
		net_await(fd, POLLIN);
	else if (reader->way == BY_SELECT)
		CHECK_EQ(select(fd + 1, &set, NULL, NULL, NULL), 1);
	else if (reader->way == BY_EPOLL)
		CHECK_EQ(epoll_events(epoll_on(fd, EPOLLIN), -1), EPOLLIN);
	reader->result = recv(fd, bytes, SMALL, reader->way == BY_RECV ? 0 : MSG_DONTWAIT);
	if (reader->result < 0)
		reader->result = -errno;
	return NULL;
}

static void start_reader(struct reader *reader, struct pair *pair, enum way way)
{
	*reader = (struct reader){ .pair = pair, .way = way };
	CHECK_EQ(pthread_create(&reader->thread, NULL, wait_and_read, reader), 0);
	AWAIT(reader->task && task_is_asleep(reader->task));
}

static long finish_reader(struct reader *reader)
{
	CHECK_EQ(pthread_join(reader->thread, NULL), 0);
	reader->pair->received += reader->result > 0;
	return reader->result;
}

TEST_IN_C(DatagramThreads, EveryKindOfSleeperWakesForFastAndPlainSenders)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct reader reader;

	for (enum way way = BY_RECV; way < WAYS; way++) {
		start_reader(&reader, &pair, way);
		pair_send(&pair, SMALL);
		CHECK_EQ(finish_reader(&reader), SMALL);
		start_reader(&reader, &pair, way);
		pair_send_plainly(&pair, SMALL);
		CHECK_EQ(finish_reader(&reader), SMALL);
	}
	pair_exchange_fast(&pair, SMALL);
}

TEST_IN_C(DatagramThreads, AThreadAsleepInTheKernelIsNotLeftBehindByAnUpgrade)
{
	for (enum way way = BY_RECV; way < WAYS; way++) {
		struct pair pair = pair_open(NET_IPV4);
		struct reader reader;

		do {
			start_reader(&reader, &pair, way);
			pair_send(&pair, SMALL);
			CHECK_EQ(finish_reader(&reader), SMALL);
		} while (status_of(pair.receiver).receive_path != test_path());
	}
}

TEST_IN_C(DatagramPolling, ReadsOfAPlainSendersDatagramsAreTheKernels)
{
	struct pair pair = pair_open(NET_IPV4);
	struct sockaddr_in from;
	socklen_t size = 1;
	uint8_t bytes[SMALL];

	/* So many show that the program polls. */
	for (int i = 0; i < 20; i++)
		CHECK_FAILS(recv(pair.receiver, bytes, SMALL, MSG_DONTWAIT), EAGAIN);
	for (int i = 0; i < 3; i++)
		pair_send_plainly(&pair, SMALL);
	net_await(pair.receiver, POLLIN);
	CHECK_EQ(recvfrom(pair.receiver, bytes, 8, MSG_DONTWAIT, (struct sockaddr *)&from, &size),
		 8);
	CHECK_EQ(size, sizeof(from));
	net_await(pair.receiver, POLLIN);
	CHECK_EQ(recvfrom(pair.receiver, bytes, SMALL, MSG_DONTWAIT, (struct sockaddr *)&from,
			  &size),
		 SMALL);
	CHECK_EQ(ntohs(from.sin_port), net_port(pair.sender));
	net_await(pair.receiver, POLLIN);
	CHECK_FAILS(syscall(SYS_recvfrom, pair.receiver, 8L, SMALL, MSG_DONTWAIT, NULL, NULL),
		    EFAULT);
	CHECK_FAILS(recv(pair.receiver, bytes, SMALL, MSG_DONTWAIT), EAGAIN);
}

TEST_IN_C(DatagramThreads, ShutdownEndsABlockedReceive)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct reader reader;

	start_reader(&reader, &pair, BY_RECV);
	CHECK_FAILS(shutdown(pair.receiver, SHUT_RD), ENOTCONN);
	CHECK_EQ(finish_reader(&reader), 0);
	CHECK_EQ(net_readiness(pair.receiver), POLLIN | POLLOUT | POLLRDHUP);
}

TEST_IN_C(DatagramThreads, ABlockedReceiveOutlivesTheCloseOfItsDescriptor)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct reader reader;

	start_reader(&reader, &pair, BY_RECV);
	close(pair.receiver);
	pair_send(&pair, SMALL);
	CHECK_EQ(finish_reader(&reader), SMALL);
}

/* As ffmpeg ends its reader. */
TEST_IN_C(DatagramThreads, ABlockedReceiveCanBeCancelled)
{
	struct pair pair = pair_open(NET_IPV4);
	struct reader reader;
	void *result;

	for (int round = 0; round < 2; round++) {
		start_reader(&reader, &pair, BY_RECV);
		pthread_cancel(reader.thread);
		pthread_join(reader.thread, &result);
		CHECK(result == PTHREAD_CANCELED);
		pair_make_fast(&pair);
	}
}

static _Atomic int signals_seen;

static void count_signal(int number)
{
	(void)number;
	signals_seen++;
}

TEST_IN_C(DatagramThreads, ASignalInterruptsOrRestartsABlockedReceive)
{
	struct pair pair = pair_fast(NET_IPV4);
	struct reader reader;

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal }, NULL);
	start_reader(&reader, &pair, BY_RECV);
	pthread_kill(reader.thread, SIGUSR1);
	CHECK_EQ(finish_reader(&reader), -EINTR);

	sigaction(SIGUSR1,
		  &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART }, NULL);
	start_reader(&reader, &pair, BY_RECV);
	pthread_kill(reader.thread, SIGUSR1);
	AWAIT(signals_seen == 2);
	pair_send(&pair, SMALL);
	CHECK_EQ(finish_reader(&reader), SMALL);
}

static void *read_batch(void *argument)
{
	struct reader *reader = argument;
	struct mmsghdr messages[3] = { 0 };

	reader->result = recvmmsg(reader->pair->receiver, messages, 3, 0, NULL);
	return NULL;
}

TEST_IN_C(DatagramThreads, ASignalEndsABatchThatHasBegunEvenIfCallsRestart)
{
	sigaction(SIGUSR1,
		  &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART }, NULL);
	for (int is_fast = 0; is_fast < 2; is_fast++) {
		struct pair pair = is_fast ? pair_fast(NET_IPV4) : pair_open(NET_IPV4);
		struct reader reader = { .pair = &pair };

		pair_send(&pair, SMALL);
		AWAIT(net_count(pair.receiver, FIONREAD));
		CHECK_EQ(pthread_create(&reader.thread, NULL, read_batch, &reader), 0);
		AWAIT(!net_count(pair.receiver, FIONREAD));
		/* A signal that comes before the wait does not end it. */
		while (pthread_tryjoin_np(reader.thread, NULL)) {
			pthread_kill(reader.thread, SIGUSR1);
			usleep(1000);
		}
		CHECK_EQ(reader.result, 1);
	}
}

struct tally {
	int fd;
	_Atomic uint64_t count, sum;
};

static void *add_up(void *argument)
{
	struct tally *tally = argument;
	uint64_t number;

	while (MUST(recv(tally->fd, &number, sizeof(number), 0))) {
		tally->sum += number;
		tally->count++;
	}
	return NULL;
}

TEST_IN_C(DatagramThreads, SeveralReadersGetEachDatagramOnce)
{
	const struct pair pair = pair_open(NET_IPV4);
	struct tally tally = { .fd = pair.receiver };
	pthread_t threads[3];
	uint64_t sent = 0;

	MUST(connect(pair.sender, &pair.to.any, pair.to.size));
	for (int i = 0; i < 3; i++)
		CHECK_EQ(pthread_create(&threads[i], NULL, add_up, &tally), 0);
	while (sent < test_scaled(20000) || status_of(pair.sender).send_path != test_path()) {
		AWAIT(sent - tally.count < 64);
		sent++;
		CHECK_EQ(send(pair.sender, &sent, sizeof(sent), 0), sizeof(sent));
	}
	for (int i = 0; i < 3; i++)
		CHECK_EQ(send(pair.sender, "", 0, 0), 0);
	for (int i = 0; i < 3; i++)
		pthread_join(threads[i], NULL);
	CHECK_EQ(tally.count, sent);
	CHECK_EQ(tally.sum, sent * (sent + 1) / 2);
}

static void *open_in_turn(void *argument)
{
	static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
	struct pair pair;

	pthread_mutex_lock(&turn);
	pair = pair_fast(NET_IPV4);
	pthread_mutex_unlock(&turn);
	pthread_barrier_wait(argument);
	pthread_mutex_lock(&turn);
	pair_make_fast(&pair);
	pthread_mutex_unlock(&turn);
	/* The end of a thread may have the flows on this host set up again. */
	pthread_barrier_wait(argument);
	return NULL;
}

/* Beyond 32, threads share their queues on a device. */
TEST_IN_C(DatagramThreads, FortyThreadsEachHaveAFastFlow)
{
	pthread_barrier_t all_open;
	pthread_t threads[40];

	pthread_barrier_init(&all_open, NULL, 40);
	for (int i = 0; i < 40; i++)
		CHECK_EQ(pthread_create(&threads[i], NULL, open_in_turn, &all_open), 0);
	for (int i = 0; i < 40; i++)
		CHECK_EQ(pthread_join(threads[i], NULL), 0);
}

TEST_IN_C(DatagramWaits, ATimeoutOrNonBlockingModeEndsAnEmptyReceive)
{
	struct pair pair = pair_fast(NET_IPV4);
	const uint64_t start = time_now_ms();
	char byte;

	net_set_timeout(pair.receiver, SO_RCVTIMEO, 30000);
	CHECK_FAILS(read(pair.receiver, &byte, 1), EAGAIN);
	CHECK(time_now_ms() - start >= 20);
	net_set_timeout(pair.receiver, SO_RCVTIMEO, 0);
	net_set_blocking(pair.receiver, false);
	CHECK_FAILS(read(pair.receiver, &byte, 1), EAGAIN);
	pair_send_plainly(&pair, 1);
	CHECK_EQ(read(pair.receiver, &byte, 1), 1);
}

TEST_IN_C(DatagramWaits, AnEpollSetFollowsTheUpgradeAndKeepsItsEdges)
{
	struct pair pair = pair_open(NET_IPV4);
	const int level = epoll_on(pair.receiver, EPOLLIN);
	const int edge = epoll_on(pair.receiver, EPOLLIN | EPOLLET);

	pair_make_fast(&pair);
	CHECK_EQ(epoll_events(edge, 0), 0);
	for (int i = 0; i < 2; i++) {
		(i ? pair_send_plainly : pair_send)(&pair, SMALL);
		CHECK_EQ(epoll_events(edge, -1), EPOLLIN);
		CHECK_EQ(epoll_events(edge, 10), 0);
		CHECK_EQ(epoll_events(level, 0), EPOLLIN);
		CHECK_EQ(epoll_events(level, 0), EPOLLIN);
		pair_receive(&pair, SMALL);
		CHECK_EQ(epoll_events(level, 0), 0);
	}
	pair_send(&pair, SMALL);
	CHECK_EQ(epoll_events(edge, -1), EPOLLIN);
	pair_send(&pair, SMALL);
	CHECK_EQ(epoll_events(edge, -1), EPOLLIN);
}

TEST_IN_C(DatagramWaits, AnEntryInTheErrorQueueDoesNotEndALaterReceive)
{
	struct pair pair = pair_fast(NET_IPV4), closed = pair_open(NET_IPV4);
	char byte;

	net_set_option(pair.receiver, SOL_IP, IP_RECVERR, 1);
	pair_close(&closed);
	CHECK_EQ(sendto(pair.receiver, "x", 1, 0, &closed.to.any, closed.to.size), 1);
	CHECK_FAILS(recv(pair.receiver, &byte, 1, 0), ECONNREFUSED);
	net_set_timeout(pair.receiver, SO_RCVTIMEO, 20000);
	CHECK_FAILS(recv(pair.receiver, &byte, 1, 0), EAGAIN);
	CHECK_EQ(net_readiness(pair.receiver), POLLOUT | POLLERR);
	CHECK_EQ(recv(pair.receiver, &byte, 1, MSG_ERRQUEUE), 1);
	CHECK_EQ(net_readiness(pair.receiver), POLLOUT);
	pair_exchange_fast(&pair, SMALL);
}

TEST_IN_C(ShmDatagramCost, FastDatagramsMakeNoSystemCallOfTheirOwn)
{
	struct pair pair = pair_fast(NET_IPV4);
	uint64_t before;

	if (!test_has_shunt())
		return;
	call_count_start();
	before = call_count();
	for (int i = 0; i < 20000; i++)
		pair_exchange(&pair, SMALL);
	CHECK(call_count() - before < 2000);
}

/* Holds one end of a connection, and does as it is told: actor NUMBER FD. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "differential/chaos.h"

static size_t number;
static struct end own;

static struct answer transfer(const struct order *order)
{
	const bool sends = order->kind == ORDER_SEND;
	const struct traffic before = traffic_of(own.fd);
	struct answer answer = { 0 };

	while (answer.amount < order->amount) {
		const size_t left = order->amount - answer.amount;
		const size_t size = left < order->piece ? left : order->piece;
		ssize_t moved;

		if (order->polls)
			net_await(own.fd, sends ? POLLOUT : POLLIN);
		moved = sends ? end_try_send(&own, size, order->flags | MSG_NOSIGNAL)
			      : end_try_receive(&own, size, order->flags);
		if (moved <= 0) {
			answer.error = moved ? errno : 0;
			break;
		}
		answer.amount += (size_t)moved;
	}
	answer.fast = traffic_of(own.fd).fast_sent > before.fast_sent;
	return answer;
}

/* Returns 0 in a forked child. */
static pid_t share(const struct order *order)
{
	const enum peer_kind kind = order->kind == ORDER_SPAWN ? PEER_SHUNT : PEER_PLAIN;
	const pid_t child =
		order->kind == ORDER_FORK ? MUST(fork()) : actor_start(kind, order->amount, own.fd);

	if (child)
		MUST(kill(child, order->signal));
	else
		number = order->amount;
	return child;
}

static void obey(const struct order *order)
{
	const int listener = own.fd;
	struct answer answer = { 0 };

	switch (order->kind) {
	case ORDER_LISTEN:
		own.fd = net_listen(NET_IPV4);
		answer.amount = net_port(own.fd);
		break;
	case ORDER_ACCEPT:
		own.fd = net_accept(listener);
		close(listener);
		break;
	case ORDER_CONNECT:
		own.fd = net_connect(NET_IPV4, (uint16_t)order->amount);
		break;
	case ORDER_SEND:
	case ORDER_RECEIVE:
		answer = transfer(order);
		break;
	case ORDER_AWAIT:
		AWAIT((size_t)net_count(own.fd, FIONREAD) == end_unread(&own));
		break;
	case ORDER_FORK:
	case ORDER_SPAWN:
	case ORDER_SPAWN_PLAIN:
		answer.amount = (size_t)share(order);
		if (!answer.amount)
			return;
		break;
	case ORDER_CLOSE:
		end_close(&own);
		_exit(EXIT_SUCCESS);
	case ORDER_EXIT:
		exit(EXIT_SUCCESS);
	}
	MUST(write(ACTOR_FIRST_CHANNEL_FD + (int)number, &answer, sizeof(answer)));
}

int main(int argc, char **argv)
{
	struct sequence *sequences = mmap(NULL, 2 * sizeof(*sequences), PROT_READ | PROT_WRITE,
					  MAP_SHARED, ACTOR_SEQUENCES_FD, 0);
	struct order order;
	size_t side;

	CHECK(argc == 3 && sequences != MAP_FAILED);
	number = strtoul(argv[1], NULL, 10);
	side = number / ACTORS_PER_SIDE;
	own = (struct end){ (int)strtol(argv[2], NULL, 10), &sequences[!side], &sequences[side] };
	/* A child is gone as soon as it ends, even while this process is stopped. */
	signal(SIGCHLD, SIG_IGN);
	while (read(ACTOR_FIRST_CHANNEL_FD + (int)number, &order, sizeof(order)) > 0)
		obey(&order);
	return EXIT_SUCCESS;
}

/*
 * A libFuzzer target for a group's shared memory: a member reads a ring whose publisher changes any
 * word of it, and a publisher sends while its member changes any word of its page.
 */
#include <stdlib.h>
#include <unistd.h>

#include "base/sys.h"
#include "fuzz_input.h"
#include "transport/shm/publisher.h"

static struct {
	struct sink sink;
	struct wait_queue waiters;
	struct tx_channel_request request;
	struct tx_channel *tx;
	struct subscriber *subscriber;
	int sender, member;
	uint64_t delivered;
} run;

/* The buffer is exact, so that the sanitizer sees a copy that runs over. */
static bool deliver(struct sink *sink, const struct arrival *arrival,
		    const struct datagram *datagram, const struct overwrite_check *check)
{
	struct datagram rest = *datagram;
	uint8_t *bytes = malloc(rest.size + 1);

	(void)sink, (void)arrival;
	must(bytes && rest.size <= DATAGRAM_MAX_SIZE);
	datagram_take(&rest, bytes, rest.size);
	free(bytes);
	run.delivered++;
	return *check->oldest <= check->position;
}

static void overflowed(struct sink *sink, uint32_t count)
{
	(void)sink, (void)count;
}

static bool is_member(struct sink *sink, const struct arrival *arrival)
{
	return sink && arrival;
}

static void needs_attention(struct sink *sink)
{
	(void)sink;
}

static int open_socket(struct endpoint *local, uint64_t *cookie)
{
	const int fd = socket(AF_INET, SOCK_DGRAM, 0);
	const struct sockaddr_in any = { .sin_family = AF_INET };

	must(!bind(fd, (const struct sockaddr *)&any, sizeof(any)) &&
	     !endpoint_of_socket(local, fd, SYS_getsockname) &&
	     !sys_getsockopt(fd, SOL_SOCKET, SO_COOKIE, cookie, sizeof(*cookie)));
	return fd;
}

static struct publisher *publisher(void)
{
	return container_of(run.tx, struct publisher, tx);
}

static void tend(void)
{
	reactor_poll();
	publisher()->has_news = true;
	run.tx->ops->state(run.tx);
	reactor_poll();
	run.subscriber->ops->tend(run.subscriber, run.member, true);
}

static void send_one(size_t size, uint8_t flags)
{
	static uint8_t bytes[DATAGRAM_MAX_SIZE];
	const struct iovec part = { bytes, size };

	run.tx->ops->send(run.tx, &(struct datagram){ &part, 0, size, flags, 0, 0 }, 1);
}

/* On loopback, with no hops, and to a group that no socket has joined. */
static void meet(void)
{
	static const uint8_t group[] = { 239, 255, 0, 1 }, source[] = { 127, 0, 0, 1 };
	struct flow *flow = &run.request.flow;
	uint64_t cookie;

	run.sink = (struct sink){ .deliver = deliver,
				  .overflowed = overflowed,
				  .is_member = is_member,
				  .needs_attention = needs_attention,
				  .waiters = &run.waiters,
				  .capacity = 1 };
	wait_queue_init(&run.waiters);
	run.sender = open_socket(&flow->local, &run.request.cookie);
	run.member = open_socket(&flow->remote, &cookie);
	endpoint_set_address(&flow->local, source, sizeof(source));
	endpoint_set_address(&flow->remote, group, sizeof(group));
	run.request.fd = &run.sender;
	run.request.interface = 1;
	must(shm_publish(&run.request, &run.tx) == REASON_OFFERED);
	run.subscriber = shm_subscribe(&run.sink, cookie);
	must(run.subscriber->ops->follow(
		     run.subscriber, &(struct arrival){ .flow = { flow->remote, flow->local } }) ==
	     REASON_OFFERED);
	for (int turn = 0; turn < 100 && !publisher()->current; turn++)
		tend();
	must(publisher()->current);
	run.delivered = 0;
	send_one(1, 0);
	run.subscriber->ops->progress(run.subscriber);
	must(run.delivered == 1);
}

static void change_ring(struct input *input)
{
	struct group_ring *ring = &publisher()->current->ring;
	const uint16_t choice = take(input);
	const uint64_t change = (uint64_t)(int16_t)take(input) << (choice >> 8) % 64;
	const size_t back = sizeof(uint64_t) * (choice >> 2 & 63);

	if (choice % 4 == 0)
		ring->header->tail += change;
	else if (choice % 4 == 1)
		ring->header->oldest += change;
	else if (choice % 4 == 2)
		ring->header->phase = (uint32_t)change;
	else
		*(uint64_t *)(void *)(ring->data + ((ring->position - back) & (ring->size - 1))) +=
			change;
}

static void change_page(struct input *input)
{
	struct member_page *page = publisher()->pages[0];
	_Atomic uint32_t *const words[] = { &page->flags, &page->capacity, &page->member_slot,
					    &page->publisher_slot, &page->is_dismissed };
	_Atomic uint64_t *const long_words[] = { &page->accepted, &page->offered, &page->head };
	const uint16_t choice = take(input);
	const uint64_t change = (uint64_t)(int16_t)take(input) << (choice >> 8) % 64;

	if (choice % 8 < ARRAY_SIZE(words))
		*words[choice % 8] ^= (uint32_t)change;
	else
		*long_words[choice % 8 - ARRAY_SIZE(words)] += change;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, size };

	meet();
	while (input.size) {
		const uint16_t step = take(&input);

		if (step % 8 < 3)
			send_one(take(&input) % (DATAGRAM_MAX_SIZE + 1), (uint8_t)(step >> 8));
		else if (step % 8 == 3)
			run.subscriber->ops->progress(run.subscriber);
		else if (step % 8 == 4)
			run.subscriber->ops->arm(run.subscriber);
		else if (step % 8 == 5)
			tend();
		else if (publisher()->current)
			(step % 8 == 6 ? change_ring : change_page)(&input);
	}
	run.subscriber->ops->close(run.subscriber);
	run.tx->ops->close(run.tx);
	close(run.sender), close(run.member);
	return 0;
}

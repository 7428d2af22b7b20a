/* Polls the kernel's own epoll set, for the sake of the sockets in it that have a kernel_spin. */
#include "wait/epoll_item.h"

/*
 * The kernel polls a NIC's queue for epoll only in a call that may wait. It minds neither signals
 * nor the timeout meanwhile, and once it has polled in vain it stops until the next event.
 */
#define BUSY_POLL_TIME (250 * MICROSECOND)
#define SOCKETS_ASKED 8

void item_set_polled(struct epoll_item *item, uint64_t spin)
{
	struct epoll_set *set = item->set;
	const uint64_t before = load_relaxed(&set->pollable.kernel_spin);

	if (spin && !item->polled)
		store_relaxed(&set->polled_waits, 0);
	set->polled_count += (size_t)(spin != 0) - item->polled;
	item->polled = spin;
	spin = set->polled_count ? max_u64(spin, before) : 0;
	set->has_new_spin |= spin != before;
	store_relaxed(&set->pollable.kernel_spin, spin);
}

/* A socket learns its queue from its first packet. Loopback has none. */
static bool has_socket_on_nic(struct epoll_set *set)
{
	int left = SOCKETS_ASKED;
	bool found = false;

	lock_take(&set->lock);
	for (struct list *node = set->items.previous; node != &set->items && left-- && !found;
	     node = node->previous) {
		const struct epoll_item *item = container_of(node, struct epoll_item, set_node);

		found = item->polled &&
			sys_socket_option(item->target->fd, SOL_SOCKET, SO_INCOMING_NAPI_ID) > 0;
	}
	lock_drop(&set->lock);
	return found;
}

/* Parameters of the program's own stay, and are then for its real calls alone. */
static bool ask_for_busy_polling(int fd)
{
	struct epoll_busy_poll busy_poll = { 0 };

	if (sys_call(SYS_ioctl, fd, EPOLL_GET_BUSY_POLL, &busy_poll) || busy_poll.microseconds)
		return busy_poll.microseconds == BUSY_POLL_TIME / MICROSECOND;
	busy_poll.microseconds = BUSY_POLL_TIME / MICROSECOND;
	return !sys_call(SYS_ioctl, fd, EPOLL_SET_BUSY_POLL, &busy_poll);
}

static NOINLINE void look_for_nic_queue(struct epoll_set *set)
{
	const uint32_t waits = load_relaxed(&set->polled_waits) + 1;

	store_relaxed(&set->polled_waits, waits);
	if (waits > 1 && is_power_of_two(waits) && has_socket_on_nic(set))
		store_relaxed(&set->has_nic_queue, ask_for_busy_polling(set->pollable.fd));
}

static bool may_poll_nic_queue(const struct epoll_wait *wait)
{
	const struct waiter *waiter = &wait->waiter;

	return load_relaxed(&wait->set->knows_nic_queue) && waiter->spin.is_on &&
	       waiter->spin.end - waiter->spin.now > 2 * BUSY_POLL_TIME;
}

/* Needs the lock, which keeps the set on its number. */
static int ask_kernel(const struct epoll_wait *wait)
{
	struct epoll_set *set = wait->set;
	long count;

	if (unlikely(may_poll_nic_queue(wait))) {
		count = sys_call(SYS_epoll_pwait2, set->pollable.fd, wait->events, wait->room,
				 (&(struct timespec){ .tv_nsec = 1 }), NULL, SYS_SIGSET_SIZE);
		store_relaxed(&set->knows_nic_queue, count > 0);
		return count == -EINTR || count == -EPERM ? 0 : (int)count;
	}
	count = sys_call(SYS_epoll_pwait, set->pollable.fd, wait->events, wait->room, 0, NULL,
			 SYS_SIGSET_SIZE);
	if (count > 0 && load_relaxed(&set->has_nic_queue))
		store_relaxed(&set->knows_nic_queue, true);
	return (int)count;
}

static int look(struct waiter *waiter, enum look kind)
{
	struct epoll_wait *wait = container_of(waiter, struct epoll_wait, waiter);
	struct epoll_set *set = wait->set;
	int count;

	if (kind == LOOK_ARM)
		wait_watch(waiter, &wait->watch, &set->pollable.waiters);
	waiter->query.spin = load_relaxed(&set->pollable.kernel_spin);
	if (!waiter->spin.is_on)
		lock_take(&set->lock);
	else if (lock_is_held(&set->lock) || !lock_try(&set->lock))
		return 0;
	waiter->fds[0] = (struct pollfd){ .fd = set->pollable.fd, .events = POLLIN };
	count = ask_kernel(wait);
	lock_drop(&set->lock);
	return count;
}

int epoll_wait_polling(struct epoll_wait *wait)
{
	if (!load_relaxed(&wait->set->has_nic_queue))
		look_for_nic_queue(wait->set);
	wait->waiter.fd_count = 1;
	wait->waiter.is_plain = true;
	return epoll_wait_with(wait, look);
}

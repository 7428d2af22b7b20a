#include "wait/waiters.h"

#include <sys/select.h>

#include <atomic>

#include "preload/fortified.h"

namespace
{
std::atomic<uint64_t> calls_before_wait;

constexpr int MOST_EVENTS = 64;
constexpr size_t KERNEL_MASK_SIZE = 8;

/* One wait, laid out for any call. */
struct Wait {
	Wait(pollfd *list, size_t length, int milliseconds, const sigset_t *signals)
		: fds(list), count(length), timeout(milliseconds), mask(signals)
	{
		for (size_t i = 0; i < count; i++)
			fds[i].revents = 0;
	}

	Wait(const Wait &) = delete;
	Wait &operator=(const Wait &) = delete;

	~Wait()
	{
		if (set >= 0)
			close(set);
	}

	timespec *spec()
	{
		spec_value = { timeout / 1000, timeout % 1000 * 1000000L };
		return timeout < 0 ? nullptr : &spec_value;
	}

	timeval *val()
	{
		val_value = { timeout / 1000, timeout % 1000 * 1000L };
		return timeout < 0 ? nullptr : &val_value;
	}

	int fill_sets()
	{
		for (size_t i = 0; i < count; i++) {
			if (fds[i].events & POLLIN)
				FD_SET(fds[i].fd, &in);
			if (fds[i].events & POLLOUT)
				FD_SET(fds[i].fd, &out);
		}
		return FD_SETSIZE;
	}

	long from_sets(long result)
	{
		long bits = 0, ready = 0;

		if (result < 0)
			return result;
		for (size_t i = 0; i < count; i++) {
			const bool readable = FD_ISSET(fds[i].fd, &in);
			const bool writable = FD_ISSET(fds[i].fd, &out);

			fds[i].revents = (short)(readable * POLLIN | writable * POLLOUT);
			bits += readable + writable;
			ready += readable || writable;
		}
		EXPECT_EQ(result, bits);
		return ready;
	}

	int epoll()
	{
		calls_before_wait = UINT32_MAX;
		set = MUST(epoll_create(1));
		for (size_t i = 0; i < count; i++) {
			epoll_event event = { (uint16_t)fds[i].events, { &fds[i] } };

			MUST(epoll_ctl(set, EPOLL_CTL_ADD, fds[i].fd, &event));
		}
		calls_before_wait = call_count_own();
		return set;
	}

	long from_events(long result)
	{
		for (long i = 0; i < result; i++)
			static_cast<pollfd *>(events[i].data.ptr)->revents =
				(short)events[i].events;
		return result;
	}

	/* Waits for an epoll descriptor with another call, and then collects its events. */
	long nested(size_t outer)
	{
		pollfd inner = { epoll(), POLLIN, 0 };
		const long result = waiters()[outer].wait(&inner, 1, timeout, mask);

		if (result <= 0) {
			errno = (int)-result;
			return result;
		}
		EXPECT_EQ(inner.revents, POLLIN);
		return from_events(epoll_wait(set, events, MOST_EVENTS, 0));
	}

	pollfd *fds;
	size_t count;
	int timeout;
	const sigset_t *mask;
	timespec spec_value{};
	timeval val_value{};
	fd_set in{}, out{};
	epoll_event events[MOST_EVENTS]{};
	int set = -1;
	const struct {
		const sigset_t *signals;
		size_t size;
	} sized_mask = { mask, KERNEL_MASK_SIZE };
};

#define WAITER(name, takes_mask, call)                                    \
	{                                                                 \
#name,                                                                  \
	  [](pollfd *fds, size_t count, int timeout, const sigset_t *mask) {      \
		  Wait w(fds, count, timeout, mask);                              \
		  return outcome(call);                                           \
	  },                                                                      \
	  takes_mask \
	}

/* Places in the table. */
enum {
	POLL,
	SELECT,
	EPOLL_WAIT
};
} // namespace

uint64_t waiter_call_count()
{
	const uint64_t all = call_count_own();

	return all - std::min(all, calls_before_wait.load());
}

std::vector<Waiter> waiters(bool with_mask)
{
	// clang-format off
	const Waiter all[] = {
		WAITER(poll, false, poll(w.fds, w.count, w.timeout)),
		WAITER(select, false, w.from_sets(select(w.fill_sets(), &w.in, &w.out, nullptr, w.val()))),
		WAITER(epoll_wait, false, w.from_events(epoll_wait(w.epoll(), w.events, MOST_EVENTS, w.timeout))),
		WAITER(poll_chk, false, __poll_chk(w.fds, w.count, w.timeout, w.count * sizeof(pollfd))),
		WAITER(ppoll, true, ppoll(w.fds, w.count, w.spec(), w.mask)),
		WAITER(ppoll_chk, true, __ppoll_chk(w.fds, w.count, w.spec(), w.mask, w.count * sizeof(pollfd))),
		WAITER(pselect, true, w.from_sets(pselect(w.fill_sets(), &w.in, &w.out, nullptr, w.spec(), w.mask))),
		WAITER(epoll_pwait, true, w.from_events(epoll_pwait(w.epoll(), w.events, MOST_EVENTS, w.timeout, w.mask))),
		WAITER(epoll_pwait2, true, w.from_events(epoll_pwait2(w.epoll(), w.events, MOST_EVENTS, w.spec(), w.mask))),
		WAITER(syscall_ppoll, true, syscall(SYS_ppoll, w.fds, w.count, w.spec(), w.mask, KERNEL_MASK_SIZE)),
		WAITER(syscall_pselect, true, w.from_sets(syscall(SYS_pselect6, w.fill_sets(), &w.in, &w.out, nullptr, w.spec(), &w.sized_mask))),
		WAITER(syscall_epoll_pwait, true, w.from_events(syscall(SYS_epoll_pwait, w.epoll(), w.events, MOST_EVENTS, w.timeout, w.mask, KERNEL_MASK_SIZE))),
		WAITER(epoll_in_poll, false, w.nested(POLL)),
		WAITER(epoll_in_select, false, w.nested(SELECT)),
		WAITER(epoll_in_epoll, false, w.nested(EPOLL_WAIT)),
	};
	// clang-format on
	std::vector<Waiter> chosen;

	for (const Waiter &waiter : all)
		if (waiter.takes_mask || !with_mask)
			chosen.push_back(waiter);
	return chosen;
}

long Epoll::control(int operation, int member, uint32_t events) const
{
	epoll_event event = { events, {} };

	event.data.fd = member;
	return outcome(epoll_ctl(fd, operation, member, &event));
}

void Epoll::add(int member, uint32_t events) const
{
	ASSERT_EQ(control(EPOLL_CTL_ADD, member, events), 0);
}

Epoll::Events Epoll::wait(int timeout, int most) const
{
	std::vector<epoll_event> events((size_t)most);
	const size_t count = (size_t)MUST(epoll_wait(fd, events.data(), most, timeout));
	Events found;

	for (size_t i = 0; i < count; i++)
		found[events[i].data.fd] = events[i].events;
	EXPECT_EQ(found.size(), count) << "a descriptor was reported twice";
	return found;
}

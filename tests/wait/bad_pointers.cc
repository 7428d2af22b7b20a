/* The waiting calls give EFAULT for a bad pointer, and lose no event by it. */
#include <sys/mman.h>
#include <sys/select.h>

#include "wait/waiters.h"

namespace
{
class WaitFaults : public Fast
{
protected:
	void SetUp() override
	{
		Fast::SetUp();
		pages = static_cast<char *>(mmap(nullptr, 2 * size, PROT_READ | PROT_WRITE,
						 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
		MUST(mprotect(pages + size, size, PROT_NONE));
		end_deliver(&client, &server, 1);
	}

	/* An array of which only that many entries can be used. */
	template <class Entry> Entry *with_room_for(size_t count) const
	{
		return reinterpret_cast<Entry *>(pages + size) - count;
	}

	void make_read_only() const
	{
		MUST(mprotect(pages, size, PROT_READ));
	}

	const size_t size = (size_t)getpagesize();
	char *pages = nullptr;
	const timespec zero = {};
};

TEST_F(WaitFaults, Poll)
{
	pollfd *const entry = with_room_for<pollfd>(1);

	*entry = { server.fd, POLLIN, 0 };
	EXPECT_EQ(outcome(poll(entry, 2, 0)), -EFAULT);
	EXPECT_EQ(outcome(ppoll(entry, 1, &zero, with_room_for<sigset_t>(0))), -EFAULT);
	EXPECT_EQ(poll(entry, 1, 0), 1);
	make_read_only();
	EXPECT_EQ(outcome(poll(entry, 1, -1)), -EFAULT);
}

TEST_F(WaitFaults, Select)
{
	fd_set *const set = with_room_for<fd_set>(1);

	FD_SET(server.fd, set);
	EXPECT_EQ(outcome(select(server.fd + 1, set, set + 1, nullptr, nullptr)), -EFAULT);
	EXPECT_EQ(outcome(pselect(server.fd + 1, set, nullptr, nullptr, &zero,
				  with_room_for<sigset_t>(0))),
		  -EFAULT);
	EXPECT_EQ(select(server.fd + 1, set, nullptr, nullptr, nullptr), 1);
	make_read_only();
	EXPECT_EQ(outcome(select(server.fd + 1, set, nullptr, nullptr, nullptr)), -EFAULT);
}

TEST_F(WaitFaults, Epoll)
{
	epoll_event *const last = with_room_for<epoll_event>(1);
	const Epoll set;

	EXPECT_EQ(outcome(epoll_ctl(set.fd, EPOLL_CTL_ADD, server.fd, last + 1)), -EFAULT);
	set.add(server.fd, EPOLLIN | EPOLLONESHOT);
	set.add(client.fd, EPOLLOUT | EPOLLET);
	EXPECT_EQ(outcome(epoll_ctl(set.fd, EPOLL_CTL_MOD, server.fd, last + 1)), -EFAULT);
	EXPECT_EQ(outcome(epoll_pwait(set.fd, last, 1, 0, with_room_for<sigset_t>(0))), -EFAULT);
	EXPECT_EQ(outcome(epoll_pwait2(set.fd, last, 1, with_room_for<timespec>(0), nullptr)),
		  -EFAULT);
	EXPECT_EQ(outcome(epoll_wait(set.fd, last + 1, 2, 0)), -EFAULT);
	EXPECT_EQ(epoll_wait(set.fd, last, 2, 0), 1);

	const Epoll::Events rest = set.wait(0);

	EXPECT_EQ(rest.size(), 1U);
	EXPECT_EQ(rest.count(last->data.fd), 0U);
}
} // namespace

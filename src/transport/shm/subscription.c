/* A member's call to a publisher, and the mail that follows. */
#include "transport/shm/subscription.h"

#include <errno.h>
#include <sys/epoll.h>

#include "base/netlink.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/unix.h"

static struct subscription *subscription_of(struct session_client *client)
{
	return container_of(client, struct subscription, client);
}

static void give_up(struct subscription *subscription)
{
	subscription->is_gone = true;
	subscription->sink->needs_attention(subscription->sink);
}

static void woken(struct session_client *client)
{
	struct subscription *subscription = subscription_of(client);

	if (load_acquire(&subscription->page->is_dismissed))
		give_up(subscription);
	else
		wait_queue_wake(subscription->sink->waiters);
}

static void orphaned(struct session_client *client)
{
	give_up(subscription_of(client));
}

static void mailed(struct session_client *client, const struct mail *mail)
{
	struct subscription *subscription = subscription_of(client);
	struct generation_view *offered = &subscription->offered;
	const struct shm_mail *content = &mail->content;

	/* It may have been meant for an earlier user of the slot. */
	if (content->cookie != load_acquire(&subscription->page->offered))
		return;
	group_ring_unmap(&offered->ring);
	if (!content->block ||
	    !is_safe_memory(mail->fd, dgram_ring_memory_size(content->ring_size), false) ||
	    group_ring_map(&offered->ring, mail->fd, content->ring_size))
		return;
	offered->id = content->cookie;
	offered->mark = content->block;
	subscription->sink->needs_attention(subscription->sink);
}

void subscription_tell(const struct subscription *subscription, uint32_t flags)
{
	struct member_page *page = subscription->page;

	if (!page)
		return;
	atomic_fetch_or(&page->flags, flags);
	session_wake(subscription->session, load_relaxed(&page->publisher_slot));
}

static int attach(struct handshake *handshake, struct session *session, enum shm_side side,
		  int memory_fd, uint32_t size)
{
	struct subscription *subscription = container_of(handshake, struct subscription, handshake);
	struct member_page *page = member_page_map(memory_fd, handshake->own_cookie);

	(void)side, (void)size;
	if (!page)
		return -ENOMEM;
	subscription->session = session;
	subscription->client =
		(struct session_client){ .woken = woken, .orphaned = orphaned, .mailed = mailed };
	session_join(session, &subscription->client);
	store_relaxed(&page->member_slot, subscription->client.slot);
	subscription->page = page;
	subscription->sink->needs_attention(subscription->sink);
	return 0;
}

static const struct handshake_kind handshake_for_member = { member_page_size, attach,
							    SHM_MAX_RING };

/* Through the kernel too, whoever has the source's port may send from any of this host's addresses.
 */
static enum reason hear_greeting(struct subscription *subscription)
{
	struct handshake *handshake = &subscription->handshake;
	struct arrival *arrival = &subscription->arrival;
	struct group_greeting greeting;
	const long size = sys_call(SYS_recvfrom, handshake->connection, &greeting, sizeof(greeting),
				   MSG_DONTWAIT, NULL, NULL);
	struct ucred publisher = { 0 };
	struct port_user user;

	if (size != sizeof(greeting))
		return size == -EAGAIN ? REASON_OFFERED : REASON_NO_ANSWER;
	/* Without the second, a process here could speak for a sender on another host. */
	if ((arrival->interface && greeting.interface != arrival->interface) ||
	    !address_is_local(&arrival->flow.remote, greeting.interface) ||
	    greeting.interface <= 0 ||
	    owner_find_port_user(&user, arrival->flow.remote.port, greeting.cookie) ||
	    !owner_is_behind(&user.owner, handshake->connection))
		return REASON_PEER_UNVERIFIED;
	handshake->owner = user.owner;
	sys_getsockopt(handshake->connection, SOL_SOCKET, SO_PEERCRED, &publisher,
		       sizeof(publisher));
	subscription->sender =
		(struct sending_socket){ publisher.pid, greeting.fd, greeting.cookie };
	arrival->interface = greeting.interface;
	arrival->hop_limit = (uint8_t)greeting.hop_limit;
	subscription->is_admitted = true;
	return REASON_NONE;
}

static void hang_up(struct subscription *subscription)
{
	reactor_remove(&subscription->entry);
	ownfd_close(&subscription->handshake.connection);
}

static void advance(struct reactor_fd *entry, uint32_t events)
{
	struct subscription *subscription = container_of(entry, struct subscription, entry);
	enum reason reason = subscription->is_admitted ? REASON_NONE : hear_greeting(subscription);

	(void)events;
	if (!reason)
		reason = handshake_finish(&subscription->handshake);
	if (reason == REASON_OFFERED)
		return;
	hang_up(subscription);
	if (reason)
		give_up(subscription);
}

static enum reason call(struct subscription *subscription, uint64_t cookie)
{
	const struct flow *flow = &subscription->arrival.flow;
	const struct name name = name_of_publisher(&flow->local, &flow->remote);
	const struct group_greeting greeting = { .cookie = cookie };
	struct handshake *handshake = &subscription->handshake;
	const int fd = unix_socket();
	int error;

	if (fd >= 0 && unix_connect(fd, &name) < 0)
		return REASON_NO_ANSWER;
	error = ownfd_open(&handshake->connection, fd);
	if (!error)
		error = reactor_add(&subscription->entry);
	if (error)
		return reason_of_shortage(error);
	if (sys_call(SYS_sendto, handshake->connection, &greeting, sizeof(greeting),
		     MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0) < 0)
		return REASON_NO_ANSWER;
	return handshake_greet(handshake);
}

enum reason subscription_start(struct subscription *subscription, uint64_t cookie)
{
	enum reason reason;

	subscription->handshake = (struct handshake){ .kind = &handshake_for_member,
						      .connection = -1,
						      .own_cookie = cookie };
	subscription->entry =
		(struct reactor_fd){ &subscription->handshake.connection, EPOLLIN, advance };
	lock_take(&reactor_lock);
	reason = call(subscription, cookie);
	lock_drop(&reactor_lock);
	return reason;
}

void subscription_finish(struct subscription *subscription)
{
	lock_take(&reactor_lock);
	hang_up(subscription);
	subscription_tell(subscription, MEMBER_CLOSED);
	if (subscription->page) {
		session_leave(subscription->session, &subscription->client);
		member_page_unmap(subscription->page);
	}
	subscription->page = NULL;
	group_ring_unmap(&subscription->offered.ring);
	lock_drop(&reactor_lock);
}

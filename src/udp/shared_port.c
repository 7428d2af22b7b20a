/*
 * With SO_REUSEADDR or SO_REUSEPORT, a later bind or connect can take a flow from its receiver.
 * Senders find that out by themselves within a lease. So that they do at once, a receiver with fast
 * senders listens at a name, and the binder calls there and waits to be hung up on.
 */
#include <sys/epoll.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "base/unix.h"
#include "session/owner.h"
#include "udp/internal.h"

#define BACKLOG 64
#define NAP MILLISECOND

static struct name name_of_receiver(uint64_t cookie)
{
	struct name name = name_start("shunt/port");

	name_append(&name, &cookie, sizeof(cookie));
	return name;
}

static int take_caller(const struct dgram *dgram)
{
	return (int)sys_call(SYS_accept4, ownfd_number(&dgram->receiver.port.listener), NULL, NULL,
			     SOCK_CLOEXEC);
}

/* Returns whether there are senders on other hosts, which need more than that. */
static bool doubt_senders(struct dgram *dgram)
{
	bool has_others;

	lock_take(&dgram->sink_lock);
	queue_for_each(ring, &dgram->queue)
		ring->control->doubts++;
	has_others = clock_coarse() < dgram->receiver.fabric_until;
	lock_drop(&dgram->sink_lock);
	return has_others;
}

static void answer(struct reactor_fd *entry, uint32_t events)
{
	struct dgram *dgram = container_of(entry, struct dgram, receiver.port.entry);

	(void)events;
	if (doubt_senders(dgram)) {
		dgram_want_attention(dgram);
		return;
	}
	for (int turn = 0, caller; turn <= BACKLOG && (caller = take_caller(dgram)) >= 0; turn++) {
		doubt_senders(dgram);
		sys_close(caller);
	}
}

void shared_port_attend(struct dgram *dgram)
{
	struct rx_channel *fabric = dgram->receiver.rx_channels[CHANNEL_FABRIC];
	int caller;

	for (int turn = 0; turn <= BACKLOG && dgram->receiver.port.listens &&
			   !ownfd_open(&caller, take_caller(dgram));
	     turn++) {
		doubt_senders(dgram);
		if (fabric)
			fabric->ops->revoke(fabric);
		ownfd_close(&caller);
	}
}

void shared_port_close(struct dgram *dgram)
{
	struct shared_port *port = &dgram->receiver.port;

	if (!port->listens)
		return;
	lock_take(&reactor_lock);
	reactor_remove(&port->entry);
	ownfd_close(&port->listener);
	port->listens = false;
	lock_drop(&reactor_lock);
}

static int start_listening(struct dgram *dgram)
{
	struct shared_port *port = &dgram->receiver.port;
	const struct name name = name_of_receiver(dgram->options.cookie);
	int error = ownfd_open(&port->listener, unix_listen(&name, BACKLOG));

	if (error)
		return error;
	port->entry = (struct reactor_fd){ &port->listener, EPOLLIN | EPOLLET, answer };
	lock_take(&reactor_lock);
	error = reactor_add(&port->entry);
	lock_drop(&reactor_lock);
	if (error)
		ownfd_close(&port->listener);
	return error;
}

/* Needs the sink lock. */
static bool has_fast_senders(const struct dgram *dgram, uint64_t now)
{
	queue_for_each(ring, &dgram->queue)
		if (!ring->prefix_size && dgram_ring_is_open(ring))
			return true;
	return now < dgram->receiver.fabric_until || now < dgram->receiver.port.wanted_until;
}

bool shared_port_review(struct dgram *dgram, uint64_t now)
{
	struct shared_port *port = &dgram->receiver.port;
	const bool is_shared = options_share_port(&dgram->options);
	bool is_needed;

	lock_take(&dgram->sink_lock);
	is_needed = is_shared && !dgram->side[RX].blockers && has_fast_senders(dgram, now);
	port->is_exposed = is_shared && !(is_needed && port->listens);
	lock_drop(&dgram->sink_lock);
	if (!is_needed)
		shared_port_close(dgram);
	else if (!port->listens && !start_listening(dgram))
		port->listens = true;
	if (port->listens)
		port->is_exposed = false;
	return !is_needed || port->listens;
}

struct announcement {
	const struct endpoint *local;
	uint64_t deadline;
	void (*attend)(void);
};

static void tell_receiver(const struct port_user *user, void *context)
{
	const struct announcement *announcement = context;
	const struct name name = name_of_receiver(user->owner.cookie);
	int fd;

	/* Only a socket at the same address outranks one that is bound to an address. */
	if (user->flow.remote.port || endpoint_is_multicast(&user->flow.local) ||
	    (!endpoint_is_wildcard(&user->flow.local) &&
	     !endpoint_equal(&user->flow.local, announcement->local)))
		return;
	fd = unix_socket();
	if (fd < 0 || ownfd_open(&fd, unix_connect(fd, &name)))
		return;
	while (owner_is_behind(&user->owner, fd) && clock_now() < announcement->deadline) {
		struct pollfd answer = { .fd = ownfd_number(&fd), .events = POLLIN };
		struct timespec nap = clock_to_timespec(NAP);

		/* The receiver may be in this very process. */
		reactor_poll();
		announcement->attend();
		if (sys_call(SYS_ppoll, &answer, 1, &nap, NULL, SYS_SIGSET_SIZE) > 0)
			break;
	}
	ownfd_close(&fd);
}

void shared_port_announce(const struct endpoint *local, void (*attend)(void))
{
	owner_visit_port(local->port, tell_receiver,
			 &(struct announcement){ local, clock_now() + DATAGRAM_LEASE, attend });
}

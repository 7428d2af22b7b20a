/* What the files of the datagram layer share. */
#pragma once

#include "transport/table.h"
#include "udp/dgram.h"

/* How long a socket stays managed for a sender that may be about to come. */
#define MANAGED_GRACE SECOND
/* Less than the kernel charges a datagram for, beyond its payload. */
#define KERNEL_OVERHEAD 256

static inline int dgram_fd(const struct dgram *dgram)
{
	return dgram->pollable.fd;
}

static inline void dgram_want_upkeep(struct dgram *dgram)
{
	store_relaxed(&dgram->next_upkeep, 0);
}

/* For a handler, which cannot take the socket's locks. Even a reader that only waits will come. */
static inline void dgram_want_attention(struct dgram *dgram)
{
	dgram->receiver.needs_attention = true;
	dgram_want_upkeep(dgram);
	wait_queue_wake(&dgram->pollable.waiters);
}

static inline bool dgram_has_device(const struct dgram *dgram)
{
	return dgram->receiver.rx_channels[CHANNEL_FABRIC] ||
	       dgram->receiver.rx_channels[CHANNEL_GROUPS];
}

static inline void dgram_progress(const struct dgram *dgram)
{
	struct subscriber *subscriber = dgram->receiver.local.subscriber;

	if (subscriber)
		subscriber->ops->progress(subscriber);
	for (enum rx_channel_kind kind = CHANNEL_FABRIC; kind < CHANNEL_KINDS; kind++) {
		struct rx_channel *rx = dgram->receiver.rx_channels[kind];

		if (rx && rx->ops->progress)
			rx->ops->progress(rx);
	}
}

/* These two need a direction's lock, which keeps the options as they are. */
static inline struct policy dgram_policy(const struct dgram *dgram, enum role role,
					 const struct flow *flow)
{
	return config_policy(IPPROTO_UDP, role, flow, dgram->options.flow.remote.port != 0);
}

static inline bool dgram_group_policy(const struct dgram *dgram, enum role role,
				      const struct flow *flow, struct policy *policy)
{
	return config_group_policy(role, flow, dgram->options.flow.remote.port != 0, policy);
}

/* life.c */
/* With both locks: a rule for a group or a sender that it hears decides how the socket waits. */
void dgram_note_policy(struct dgram *dgram, const struct policy *policy);
/* As eligibility_choose(). */
enum reason dgram_choose_transport(const struct policy *policy, const struct endpoint *remote,
				   bool is_local, const struct transport **transport);

/* Why a group that reaches beyond this host, and has no rule for RDMA, stays on the kernel. */
static inline enum reason group_refusal(const struct policy *policy)
{
	return policy->path == ALLOW_KERNEL || policy->path == ALLOW_SHM ? REASON_RULE
									 : REASON_MULTICAST;
}

/* status.c: each with that direction's lock. `flow` and `policy` are for the log, or NULL. */
void dgram_set_path(struct dgram *dgram, enum direction direction, enum path path,
		    enum reason cause);
/* Fast datagrams can now come by that path. Whether they do is for the reads to show. */
void dgram_set_open_path(struct dgram *dgram, enum path path);
void dgram_set_reason(struct dgram *dgram, enum reason reason, const struct flow *flow,
		      const struct policy *policy);
/* The same for the end of a way in, which may be the socket's last. */
void dgram_lose_input(struct dgram *dgram, enum reason reason, const struct flow *flow);
/* The same for a cause that lies with the receiving socket itself, and so may fail its reads. */
void dgram_refuse(struct dgram *dgram, enum reason reason, const struct flow *flow,
		  const struct policy *policy);
/* For an option that stands in the way of one flow or group. Returns REASON_SOCKET_OPTION. */
enum reason dgram_blame(struct dgram *dgram, uint32_t option);
/* For a source that has not taken up a fast path: REASON_NO_ANSWER, unless it has gone. */
enum reason dgram_explain_silence(const struct dgram *dgram, const struct endpoint *source);
/* Brings the record's reason up to date. */
void dgram_publish(const struct dgram *dgram);
bool reason_fails(enum reason reason, const struct policy *policy);
bool reason_is_missed_path(enum reason reason, const struct policy *policy);
void dgram_count_kernel(struct dgram *dgram, enum direction direction, unsigned int calls,
			size_t size);
/* With both locks: gets the socket its record, which a shortage may put off. */
void dgram_list(struct dgram *dgram);

/* label.c. The first needs the send lock, the second the receive lock, and the third both. */
void label_note_destination(struct dgram *dgram, const struct endpoint *destination);
void label_note_membership(struct dgram *dgram, const struct endpoint *group, bool has_left);
void label_review(struct dgram *dgram);

/* sink.c */
void sink_init(struct dgram *dgram);
/* With the sink lock: the ring that deliver fills, made if need be. NULL in a shortage. */
struct dgram_ring *sink_own_ring(struct dgram *dgram);
/* With the receive lock. */
void sink_hear(struct dgram *dgram, const struct endpoint *source);
/*
 * The same lock: how many the kernel has delivered from that datagram's source since it last came
 * back to a fast path, as it now does if it `moves`.
 */
uint32_t sink_heard_since_move(struct dgram *dgram, const struct queued *queued, bool moves);
/* With both locks: makes sink->admits give that answer. Returns whether the addresses changed. */
bool sink_set_refusal(struct dgram *dgram, enum reason refusal);
/* With the receive lock: a sender that was let in may be no longer. */
void sink_filters_changed(struct dgram *dgram);
/* Has sink_hear() tell local_groups.c of that source from now on. */
void sink_watch_for(struct dgram *dgram, const struct endpoint *source);
/* Has the sources heard so far become candidates again. */
void sink_reconsider(struct dgram *dgram);

/* rx_channels.c, with both locks. */
enum reason rx_channel_open(struct dgram *dgram, enum rx_channel_kind kind);
void rx_channel_close(struct dgram *dgram, enum rx_channel_kind kind);
/* Refuses unicast senders for that reason, or for one that the options give, or no longer. */
void rx_channels_revoke(struct dgram *dgram, enum reason reason);
/* The kernel has brought enough unicast from there to be worth an rx channel. */
void rx_channels_consider(struct dgram *dgram, const struct endpoint *source, uint64_t now);
/* Asks them for the device's times, if the socket wants those. */
void rx_channels_follow_options(const struct dgram *dgram);
/* Opens and closes rx channels, frees spent rings, and decides whether the socket is managed. */
void rx_channels_review(struct dgram *dgram, uint64_t now);
void rx_channels_free_rings(struct dgram *dgram, bool all);

/* local_groups.c, with the receive lock. */
/* Before a read from the kernel, while there are samples left. */
void local_groups_sample(struct dgram *dgram);
/* Fills in what the kernel tells of its next datagram. It takes any pending error, and returns it.
 */
int dgram_peek_arrival(const struct dgram *dgram, struct arrival *arrival);
/* When the kernel's next datagram came, or 0 if that is not known. */
uint64_t dgram_kernel_time(struct dgram *dgram);
/* How many of the kernel's drops were copies of fast datagrams, at most. */
uint32_t local_groups_copies(const struct dgram *dgram);
/* The rest need both locks. */
/* For a new source. Returns whether a sample is to tell if it sends unicast. */
bool local_groups_consider(struct dgram *dgram, const struct endpoint *source);
void local_groups_review(struct dgram *dgram, uint64_t now);
void local_groups_attend(struct dgram *dgram);
/* As subscriber_ops.release. */
void local_groups_release(struct dgram *dgram, int fd, const struct membership *membership);
void local_groups_close(struct dgram *dgram);
/* In a forked child. */
void local_groups_forget(struct dgram *dgram);

/* shared_port.c, with both locks. The review returns false if fast senders have to go. */
bool shared_port_review(struct dgram *dgram, uint64_t now);
void shared_port_attend(struct dgram *dgram);
void shared_port_close(struct dgram *dgram);

/* copies.c, with the receive lock and a duplicate filter. */
/* Whether the other path has brought that datagram already. It sets chosen_hash. */
bool copies_is_second(struct dgram *dgram, const struct queued *next);
/* Enters a direct read's datagram in the filter, before that is consulted. */
void copies_note_deferred(struct dgram *dgram);
/* Whether no copy is to be given up on, and whatever the kernel has may go on waiting. */
bool copies_allow_direct_read(struct dgram *dgram);
/* Throws away the kernel's leading copies, one by one. Returns whether a datagram is left. */
bool copies_purge(struct dgram *dgram);
/* Does so in batches, or not yet. Returns false if the kernel still has to be asked. */
bool copies_settle(struct dgram *dgram, bool has_backlog);
/* Whether RDMA brings datagrams from every source that the kernel does. */
bool copies_explain_all(const struct dgram *dgram);
/* Whether the kernel has to be read, however much RDMA brings. */
bool copies_are_urgent(const struct dgram *dgram);
/* When copies_settle() will leave them no longer, on the coarse clock, or FOREVER. */
uint64_t copies_deadline(const struct dgram *dgram);

/* choose.c, with the receive lock. */
/* For a read of Shunt's own, which takes any pending error: keeps that for the program. */
long dgram_keep_error(struct dgram *dgram, long result);
/* An entry of the kernel socket's SO_MEMINFO, or `unknown`. */
uint32_t dgram_kernel_memory(int fd, int entry, uint32_t unknown);
/* Takes in the kernel's count of drops. */
void dgram_note_drops(struct dgram *dgram, uint32_t count);
void dgram_ask_for_drops(struct dgram *dgram);
enum choice dgram_choose(struct dgram *dgram);

/*
 * requeue.c, with both locks: closes the rings of this host's senders, and moves what it can of the
 * queue to the kernel socket. Unless that `is_needed`, it takes no risk with order or a firewall.
 * Call it before local_groups_release(), while the filter still keeps later datagrams out.
 */
void dgram_requeue(struct dgram *dgram, int fd, bool is_needed);
/*
 * Before rings are closed. One that still waits for the kernel's earlier datagrams is moved behind
 * them, since they could not be told from its sender's next ones.
 */
void dgram_keep_order(struct dgram *dgram);

/* carry.c, with both locks: for what is still queued at a fork or hand-off, and for the next
 * holder. */
void carry_leave(struct dgram *dgram, int socket, bool has_successor);
/* At an exit or exec. */
void carry_let_go(struct dgram *dgram);
void carry_collect(struct dgram *dgram);

/* tap.c, while tap_is_on() and with that direction's lock. */
struct route;
void dgram_tap_fast_send(struct dgram *dgram, const struct route *route,
			 const struct datagram *datagram);
/* For the rest of a send, which the kernel takes over. */
void dgram_tap_segments(struct dgram *dgram, const struct route *route, const struct datagram *rest,
			size_t segment);
void dgram_tap_kernel_send(struct dgram *dgram, const struct mmsghdr *entry, int flags);
/* After UDP_CORK was set. */
void dgram_tap_failed_send(struct dgram *dgram);
void dgram_tap_uncork(struct dgram *dgram);
/* `copy` is what the program got of `size` bytes. `segment` is 0 unless they are a batch. */
void dgram_tap_fast_read(struct dgram *dgram, const struct arrival *arrival, enum path path,
			 const struct datagram *copy, size_t size, size_t segment);
/* For a datagram that has only now been taken from the device. */
void dgram_tap_direct_read(struct dgram *dgram, const struct arrival *arrival,
			   const struct iovec *part, size_t size);
void dgram_tap_kernel_read(struct dgram *dgram, const struct msghdr *message, size_t size);

/* poll.c */
uint32_t dgram_poll(struct pollable *pollable, struct poll_query *query);

/* describe.c: a received datagram's source and control messages, as the kernel would give them. */
/* False if the name's memory is bad, as for message_set_name(). */
bool describe_source(const struct dgram *dgram, struct msghdr *message,
		     const struct arrival *arrival);
void describe_arrival(const struct dgram *dgram, struct msghdr *message,
		      const struct dgram_ring_prefix *prefix,
		      const struct dgram_ring_record *record, uint32_t drops, bool is_batch);
/* The reverse: takes what a message that the kernel has filled tells. `datagram` may be NULL. */
void arrival_read(struct arrival *arrival, struct datagram *datagram, struct msghdr *message);
/* Adds the fast paths' drops to the count in a message that the kernel has filled. */
void describe_drops(struct dgram *dgram, struct msghdr *message, size_t room);

/* groups.c and group_joins.c, with both locks. */
bool option_is_membership(int level, int name);
void groups_note_option(struct dgram *dgram, int level, int name, const void *value,
			socklen_t size);
/* Finds the groups that another holder of the socket has joined or left. */
void groups_discover(struct dgram *dgram);
/* Logs that the groups without a mirror cannot be heard, once for each reason. */
void groups_report_silence(const struct dgram *dgram, enum reason reason);
/* Whether the socket is a member of the group that such a datagram came to. */
bool groups_include(struct dgram *dgram, const struct arrival *arrival);
/* To senders that omit the kernel's copy. The flag does so for holders that have yet to. */
void groups_show_presence(struct dgram *dgram);
void groups_flag(struct dgram *dgram, int fd);
void groups_review(struct dgram *dgram, uint64_t now);
/* The rx channel is gone, and with it every group's place in it. */
void groups_forget_joins(struct dgram *dgram);
/* In a forked child. */
void groups_forget(struct dgram *dgram);
void groups_free(struct dgram *dgram);
/* For a datagram of which the kernel has not said where it was sent to. */
struct dgram_ring_prefix groups_guess_prefix(const struct dgram *dgram);
/* Acts on the on_fallback of each group's rule. */
void groups_refuse(struct dgram *dgram, enum reason reason);
bool groups_are_joined(const struct dgram *dgram);
/* With the receive lock: when an upkeep has groups to join, or FOREVER. */
uint64_t groups_next_attempt(const struct dgram *dgram);
/* With the sink lock: the membership that lets a datagram in, or NULL. */
const struct membership *groups_admit(const struct groups *groups, const struct arrival *arrival);

/*
 * The receive completion queues of one device. The connections of a home share them, so that one
 * poll serves many. Application threads poll them: directly, or through the reactor in a wait.
 */
#pragma once

#include "base/list.h"
#include "reactor/reactor.h"
#include "transport/rdma/device/device_clock.h"

/* The wr_id of a receive is its client. */
struct cq_client {
	/* Runs under the queue's lock, which comes after reactor_lock and before the client's own.
	 */
	void (*received)(struct cq_client *client, const struct ibv_wc *entries, int count);
	/* During that call: when the device received the entry, or 0. */
	_Atomic uint64_t device_time;
};

/* Stays a shared_cq for good, so that polling through a stale pointer is harmless. */
struct shared_cq;

struct completions {
	struct ibv_context *context;
	const struct device_clock *clock;
	struct ibv_comp_channel *channel;
	struct reactor_fd reactor_fd;
	struct list queues;
	uint32_t queue_count, max_entries;
};

/* A non-blocking completion channel whose descriptor is one of Shunt's own. */
int channel_open(struct ibv_context *context, struct ibv_comp_channel **channel);
void channel_close(struct ibv_comp_channel *channel);

/* These are for the worker. */
int completions_open(struct completions *set, struct ibv_context *context,
		     const struct device_clock *clock, uint32_t max_entries);
void completions_close(struct completions *set);
/* A queue with room for that many more entries, which rules out an overrun. NULL sets errno. */
struct shared_cq *shared_cq_reserve(struct completions *set, uint32_t entries, uint32_t home);
/* Gives the room back once the client's QP is gone. The client is not called after this. */
void shared_cq_release(struct shared_cq *queue, uint32_t entries);
/* In its place, for a QP that lives on: the client must stay where it is, and hears no more. */
void shared_cq_ignore(struct shared_cq *queue, struct cq_client *client);
struct ibv_cq *shared_cq_handle(const struct shared_cq *queue);
bool shared_cq_has_clock(const struct shared_cq *queue);

/* Has its clients told the device's time from now on, which makes each poll dearer. */
void shared_cq_want_times(struct shared_cq *queue);
/* As poller_is_crowded(). */
bool shared_cq_is_crowded(struct shared_cq *queue, struct crowding *crowding, uint32_t home);

/* Delivers what has arrived, unless another thread is doing so. */
void shared_cq_poll(struct shared_cq *queue);
/* On return, all that had arrived before the call has been delivered. */
void shared_cq_drain(struct shared_cq *queue);

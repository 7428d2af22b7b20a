/* One of the application's reads on a UDP socket, as udp_receive.c and udp_plain.c share it. */
#pragma once

#include <errno.h>
#include <limits.h>

#include "base/thread.h"
#include "base/user_memory.h"
#include "calls/udp.h"

/* The call is to start again, after the signal handlers that it put off. */
#define UDP_RESTART (UDP_KERNEL - 1)
/* A program that finds nothing this often in a row polls by reading. */
#define POLLING_READS 4

struct receive_call {
	int fd, flags;
	int batch_flags; /* MSG_WAITFORONE or 0 */
	struct mmsghdr *messages;
	unsigned int count;
	struct timespec *timeout;
	bool trusted;	    /* the message's header and vector are in good memory */
	bool continues;	    /* the application's call has got a datagram already */
	bool drained;	    /* a further look would find nothing */
	bool holds_lock;    /* until note_kernel_call() */
	bool peeks_first;   /* for the tap */
	unsigned int named; /* so many of a real batch have room for their source */
	struct pin pin;
	struct polled_rest rest;
};

/* False for a message that the kernel refuses before it looks for a datagram. */
static ALWAYS_INLINE bool is_valid(const struct receive_call *call, struct mmsghdr *entry)
{
	const struct msghdr *message = &entry->msg_hdr;

	if (!call->trusted && unlikely(!user_can_write(entry, sizeof(*entry))))
		return false;
	if (unlikely(message->msg_iovlen > IOV_MAX ||
		     (!call->trusted &&
		      !user_can_read(message->msg_iov,
				     message->msg_iovlen * sizeof(struct iovec))) ||
		     (message->msg_name && message->msg_namelen > INT_MAX)))
		return false;
	for (size_t i = 0; i < message->msg_iovlen; i++)
		if (unlikely(message->msg_iov[i].iov_len > SSIZE_MAX))
			return false;
	return true;
}

static inline int pass_to_kernel(struct udp *udp, struct receive_call *call)
{
	call->pin = pollable_pin(&udp->dgram.pollable, POLLIN | PIN_TRANSFER);
	pins_entrust(&call->pin, 1);
	call->peeks_first = tap_is_on() && dgram_tap_needs_destination(&udp->dgram) &&
			    !(call->flags & MSG_PEEK);
	return UDP_KERNEL;
}

/* A socket with a timeout is never restarted, whatever the handler's flags. */
static inline int failure_of_wait(int result, uint64_t timeout)
{
	if (result == -EINTR)
		return this_thread.interrupted || timeout != FOREVER ? -EINTR : UDP_RESTART;
	return result ? result : -EAGAIN;
}

static inline void count_empty_reads(struct udp *udp, int result)
{
	if (likely(pollable_wait_is_known(&udp->dgram.pollable)))
		return;
	if (result != -EAGAIN)
		udp->empty_reads = 0;
	else if (++udp->empty_reads >= POLLING_READS)
		pollable_note_wait(&udp->dgram.pollable);
}

/* Only with an upkeep, so that a socket with a single exchange is asked nothing. */
static inline void note_blocking_read(struct udp *udp, int flags)
{
	struct dgram *dgram = &udp->dgram;

	if (!pollable_wait_is_known(&dgram->pollable) && !(flags & MSG_DONTWAIT) &&
	    !udp_blocking(udp).nonblocking)
		pollable_note_wait(&dgram->pollable);
}

/* udp_plain.c. After pass_to_kernel(): makes the real call, or leaves that to the wrapper. */
int udp_receive_plainly(struct udp *udp, struct receive_call *call);
void udp_receive_unseen(struct udp *udp, struct receive_call *call);
/* Polls the kernel in place of a blocking call. False if the call is to go on in the usual way. */
bool udp_receive_polling(struct udp *udp, struct receive_call *call, int *result);

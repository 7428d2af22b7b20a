/* The measured socket: messages of one size, through the calls that any program makes. */
#pragma once

#include <endian.h>
#include <errno.h>
#include <string.h>

#include "worker.h"

/* A UDP client takes a ping for lost after this long. */
#define LOSS_MILLISECONDS 200

/* A reader that polls reads the clock once in so many turns. */
#define TURNS_PER_CLOCK 4096

/* A message starts with a header: its kind in the low byte, and its number above. */
enum kind {
	KIND_NONE, /* no message came */
	KIND_DATA, /* in a stream, the only one that is not echoed */
	KIND_PING,
	KIND_BEGIN, /* the warm-up is over */
	KIND_END
};

struct talk {
	int fd;
	int epoll;   /* to wait in before each read, or -1 */
	int timeout; /* milliseconds, or -1 */
	bool is_udp;
	bool is_in_place, copies; /* the second does the same work in its own buffers */
	int receive_flags;	  /* MSG_DONTWAIT has it poll, and never sleep */
	size_t size;
	uint8_t *outgoing, *incoming;
	struct outcome *outcome;
};

static inline uint64_t header_make(enum kind kind, uint64_t number)
{
	return number << 8 | kind;
}

static inline enum kind header_kind(uint64_t header)
{
	return (enum kind)(header & 0xff);
}

static inline uint64_t header_number(uint64_t header)
{
	return header >> 8;
}

/* Whether a socket that has this reason may still become fast by itself, and soon. */
static inline bool reason_may_pass(enum reason reason)
{
	return !reason_is_fallback(reason) || reason_is_passing(reason);
}

/* With no socket yet. */
struct talk talk_make(struct worker *worker);
int talk_dial(const struct orders *orders, enum protocol protocol);
/* Binds to the server's address, and notes the port in the outcome. */
int talk_bind(struct worker *worker, enum protocol protocol);
int talk_accept(const struct orders *orders, int listener);
/* Returns false when the timeout passes. */
bool talk_await(const struct talk *talk);
/* For a reader that polls: the same. `since` starts as 0. */
bool talk_may_go_on(const struct talk *talk, uint64_t *since);
_Noreturn void talk_fail(ssize_t result, const char *action);

/* Makes the idle sockets and an epoll set that has them. A client gives -1 for the listener. */
int idle_set_make(struct worker *worker, int listener);
void idle_set_add(int epoll, int fd);

void visits_make(struct worker *worker, struct talk *talk);
void visits_serve(struct worker *worker, struct talk *talk, int listener);

void in_place_send(const struct talk *talk, uint64_t header);
uint64_t in_place_receive(const struct talk *talk);

static ALWAYS_INLINE void talk_send(const struct talk *talk, uint64_t header)
{
	size_t done = 0;

	if (talk->is_in_place) {
		in_place_send(talk, header);
		return;
	}
	header = htole64(header);
	memcpy(talk->outgoing, &header, sizeof(header));
	do {
		const ssize_t count =
			send(talk->fd, talk->outgoing + done, talk->size - done, MSG_NOSIGNAL);

		if (likely(count >= 0))
			done += (size_t)count;
		else if (errno == ENOBUFS && talk->is_udp)
			return; /* the receiver's count will show it */
		else if (errno != EINTR)
			talk_fail(count, "send");
	} while (unlikely(done < talk->size));
}

/* Returns the header, which is 0 when the timeout passes. */
static ALWAYS_INLINE uint64_t talk_receive(const struct talk *talk)
{
	uint64_t header, turns = 0, since = 0;
	size_t done = 0;

	if (talk->is_in_place)
		return in_place_receive(talk);
	do {
		ssize_t count;

		if (talk->epoll >= 0 && !talk_await(talk))
			return 0;
		count = recv(talk->fd, talk->incoming + done, talk->size - done,
			     talk->receive_flags);
		if (likely(count > 0))
			done += (size_t)count;
		else if (count && errno == EAGAIN &&
			 (!talk->receive_flags ||
			  (!(++turns % TURNS_PER_CLOCK) && !talk_may_go_on(talk, &since))))
			return 0;
		else if (!count || (errno != EINTR && errno != EAGAIN))
			talk_fail(count, "receive");
		if (unlikely(done < talk->size) && done && talk->is_udp)
			worker_fail("a datagram arrived cut short");
	} while (unlikely(done < talk->size));
	memcpy(&header, talk->incoming, sizeof(header));
	return le64toh(header);
}

/*
 * Messages that are made and read in the ring. The sender writes every byte and the receiver reads
 * from every cache line: otherwise the payload would never cross from one CPU to the other.
 */
#include <poll.h>

#include "talk.h"

/* The most that Shunt handles in place at once. */
#define MAX_PIECE (64 * KIB)
#define READ_STRIDE 64

static void count_piece(const struct talk *talk, size_t size, bool was_in_place)
{
	talk->outcome->handled_bytes += size;
	talk->outcome->in_place_bytes += was_in_place ? size : 0;
}

/* A reservation never waits for room, so the first refusal is followed by a wait. */
static void *reserve(const struct talk *talk, size_t size)
{
	struct pollfd writable = { talk->fd, POLLOUT, 0 };
	void *room = shunt_reserve(talk->fd, talk->outgoing, size);

	if (likely(room != talk->outgoing))
		return room;
	poll(&writable, 1, -1);
	return shunt_reserve(talk->fd, talk->outgoing, size);
}

static void commit(const struct talk *talk, void *room, size_t size)
{
	const ssize_t count = shunt_commit(talk->fd, room, talk->outgoing, size, MSG_NOSIGNAL);
	const size_t done = count > 0 ? (size_t)count : 0;

	if (unlikely(count < 0) && errno != EINTR)
		talk_fail(count, "send");
	if (unlikely(done < size) && bytes_send(talk->fd, talk->outgoing + done, size - done))
		talk_fail(-1, "send");
}

void in_place_send(const struct talk *talk, uint64_t header)
{
	header = htole64(header);
	for (size_t done = 0; done < talk->size; done += MAX_PIECE) {
		const size_t size = min_size(talk->size - done, MAX_PIECE);
		void *room = talk->copies ? talk->outgoing : reserve(talk, size);

		memset(room, 'x', size);
		if (!done)
			memcpy(room, &header, sizeof(header));
		commit(talk, room, size);
		count_piece(talk, size, room != talk->outgoing);
	}
}

static void read_lines(const volatile uint8_t *bytes, size_t size)
{
	for (size_t at = 0; at < size; at += READ_STRIDE)
		(void)bytes[at];
	(void)bytes[size - 1];
}

uint64_t in_place_receive(const struct talk *talk)
{
	uint64_t header = 0;

	for (size_t done = 0; done < talk->size;) {
		const size_t piece = min_size(talk->size - done, MAX_PIECE);
		const void *data = talk->incoming;
		const ssize_t count =
			talk->copies ? recv(talk->fd, talk->incoming, piece, 0)
				     : shunt_receive(talk->fd, &data, talk->incoming, piece, 0);
		const size_t size = (size_t)count;

		if (unlikely(count <= 0)) {
			if (!count || errno != EINTR)
				talk_fail(count, "receive");
			continue;
		}
		if (likely(!done && size >= sizeof(header)))
			memcpy(&header, data, sizeof(header));
		else if (done < sizeof(header))
			memcpy((char *)&header + done, data, min_size(size, sizeof(header) - done));
		read_lines(data, size);
		if (!talk->copies && unlikely(shunt_release(talk->fd, data)))
			talk_fail(-1, "release a message");
		count_piece(talk, size, data != talk->incoming);
		done += size;
	}
	return le64toh(header);
}

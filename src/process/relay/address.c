/*
 * A stand-in carries the real socket's addresses, for a borrower that runs Shunt. Locks are the one
 * place on a socket where its holders can leave notes: each piece is the offset of a lock in a
 * range of its own, below those of socket/holders.h.
 */
#include "process/relay/internal.h"

#define PIECE_SIZE 3
/* With a spare bit, since locks that touch are merged. */
#define RANGE_BITS (8 * PIECE_SIZE + 1)
#define PIECES ((sizeof(struct sockaddr_in6) + PIECE_SIZE - 1) / PIECE_SIZE)

union pieces {
	struct sockaddr_in6 address;
	uint8_t bytes[PIECES][PIECE_SIZE];
};

static uint64_t range_of(bool remote, size_t piece)
{
	return (uint64_t)(1 + piece + (remote ? PIECES : 0)) << RANGE_BITS;
}

static void note_address(int stand_in, int real, bool remote)
{
	union pieces pieces = { .bytes = { { 0 } } };
	socklen_t size = sizeof(pieces.address);

	if (sys_call(remote ? SYS_getpeername : SYS_getsockname, real, &pieces, &size))
		return;
	for (size_t i = 0; i < PIECES; i++) {
		const uint8_t *bytes = pieces.bytes[i];
		const uint64_t value =
			bytes[0] | (uint64_t)bytes[1] << 8 | (uint64_t)bytes[2] << 16;

		claim_place(stand_in, (struct claim){ range_of(remote, i) + value, 1 });
	}
}

void relay_note_addresses(int stand_in, int real)
{
	note_address(stand_in, real, false);
	note_address(stand_in, real, true);
}

bool relay_is_stand_in(int fd)
{
	return socket_find_lock(fd, range_of(false, 0) - 1, 1U << RANGE_BITS) >= range_of(false, 0);
}

socklen_t relay_real_address(int stand_in, bool remote, struct sockaddr_in6 *address)
{
	union pieces pieces;

	for (size_t i = 0; i < PIECES; i++) {
		const uint64_t range = range_of(remote, i);
		const uint64_t byte = socket_find_lock(stand_in, range - 1, 1U << RANGE_BITS);

		if (byte < range)
			return 0;
		for (size_t k = 0; k < PIECE_SIZE; k++)
			pieces.bytes[i][k] = (uint8_t)(byte >> 8 * k);
	}
	*address = pieces.address;
	return address->sin6_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(*address);
}

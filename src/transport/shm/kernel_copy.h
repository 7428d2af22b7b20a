/*
 * The kernel's copies of a group's fast datagrams, and the socket filter with which a fast member
 * drops exactly those.
 *
 * They leave from a socket of Shunt's own, which has the sender's address and port. Connecting a
 * socket gives it a random flow hash, which its packets bear within this host, where a filter can
 * read it. That is their mark. It shows neither on the wire nor to a program, and nothing that the
 * program's own socket sends has it.
 */
#pragma once

#include "base/send_room.h"
#include "transport/datagram.h"

struct kernel_copy {
	int fd;
	uint32_t mark;
	bool has_source; /* it need not be told which address to send from */
	uint8_t traffic_class;
	struct send_room room;
};

int kernel_copy_open(struct kernel_copy *copy, const struct tx_channel_request *request);
/* Takes over the options of the program's socket that shape a packet and may change. */
void kernel_copy_follow(const struct kernel_copy *copy, const struct tx_channel_request *request);
/* How many of the datagrams it has room for. With none, the program's own socket is to wait. */
size_t kernel_copy_reserve(struct kernel_copy *copy, const struct tx_channel_request *request,
			   const struct datagram *datagrams, size_t count);
/* Returns how many the kernel took. */
size_t kernel_copy_send(struct kernel_copy *copy, const struct tx_channel_request *request,
			const struct datagram *datagrams, size_t count);

struct marked_flow {
	const struct arrival *arrival;
	uint32_t mark;
};

/* Replaces the socket's filter, or with none removes it. */
int kernel_copy_filter(int fd, const struct marked_flow *flows, size_t count);

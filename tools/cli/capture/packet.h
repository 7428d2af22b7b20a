/* Puts Ethernet, IP and TCP or UDP headers before bytes that never had any. */
#pragma once

#include "capture/format.h"

#define PACKET_MAX_HEADERS 96
#define PACKET_MAX_SIZE (PACKET_MAX_HEADERS + CAPTURE_MAX_PAYLOAD)

struct packet {
	int protocol;
	const struct endpoint *source, *destination;
	uint32_t sequence, acknowledgement;
	uint8_t tcp_flags; /* TH_* */
	const uint8_t *payload;
	/* How much of the payload is there, and how much there was. */
	size_t size, length;
};

/* Returns the size of the headers, which the payload follows. */
size_t packet_build(const struct packet *packet, uint8_t bytes[PACKET_MAX_SIZE]);

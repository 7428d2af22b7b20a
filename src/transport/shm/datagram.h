/*
 * Datagrams between two processes on one host. A sender asks the kernel which socket its datagrams
 * reach, and connects to an abstract Unix address named after that socket's cookie. It names its
 * flow, the receiver gives its verdict, and the usual handshake follows, which yields a ring.
 */
#pragma once

#include "base/name.h"
#include "ring/dgram_ring.h"
#include "session/handshake.h"
#include "transport/transport.h"

/*
 * What a sender writes first. It is answered with a uint32_t of enum shm_verdict, and if admitted
 * with the receiver's liveness word.
 */
struct shm_claim {
	struct endpoint source, destination;
	uint32_t hop_limit;
};

enum shm_verdict {
	SHM_ADMITTED,
	SHM_NOT_YET,
	SHM_REFUSED,
	SHM_UNVERIFIED,
	SHM_CROWDED
};

static inline struct name name_of_rx(uint64_t cookie)
{
	struct name name = name_start("shunt/udp");

	name_append(&name, &cookie, sizeof(cookie));
	return name;
}

enum reason shm_listen(const struct rx_channel_request *request, struct rx_channel **rx);
enum reason shm_look_up(const struct tx_channel_request *request, struct tx_channel **tx);
void shm_renew_leases(void);

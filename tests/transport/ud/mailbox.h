/* What stands in for a UDP socket at the two ends of the transport. Both are in one guest. */
#pragma once

#include "harness/harness.h"
#include "transport/rdma/pair.h"
#include "transport/rdma/ud/ud.h"

#define MAILBOX_SIZE 8192
/* The bytes of the datagram with number N are the pattern of MAILBOX_SEED + N. */
#define MAILBOX_SEED 7
#define SOURCE_PORT 4000

struct letter {
	struct arrival arrival;
	size_t size;
	uint32_t flags;
	uint8_t *bytes;
};

struct mailbox {
	struct sink sink;
	struct wait_queue waiters;
	struct rx_channel *rx;
	/* What admits says, for every flow or for those from only_port if that is set. */
	_Atomic uint8_t verdict;
	uint16_t only_port;
	_Atomic bool lags; /* it has no room for a sender at full speed */
	_Atomic size_t count, lost, questions;
	/* The count when a sender last turned to the kernel. */
	_Atomic size_t count_at_bypass;
	size_t taken;
	struct letter letters[MAILBOX_SIZE];
};

/* This guest's address, any address, and a group, on a port that is this case's own. */
struct endpoint endpoint_here(enum net_family family);
struct endpoint endpoint_any(enum net_family family);
struct endpoint endpoint_group(uint8_t number);
int interface_here(void);

struct mailbox *mailbox_new(void);
/* Returns what the rx channel's state becomes. */
enum reason mailbox_try_listen(struct mailbox *mailbox, struct rx_channel_request request);
struct mailbox *mailbox_listen(struct endpoint local);
struct mailbox *mailbox_join(struct endpoint group);
struct membership membership_of(struct endpoint group);
/* Waits for the next datagram, which must be the one of that number and size. */
const struct letter *mailbox_expect(struct mailbox *mailbox, uint64_t number, size_t size);

struct tx_channel_request request_to(struct endpoint destination, uint16_t source_port);
struct tx_channel *tx_channel_start(struct tx_channel_request request);
/* Waits until it works or has ended, and returns its state. */
enum reason tx_channel_settle(struct tx_channel *tx);
enum reason tx_channel_await_end(struct tx_channel *tx);
struct tx_channel *tx_channel_open(struct endpoint destination);
/* Sends a datagram whose bytes follow from its number. False if the tx channel does not take it. */
bool tx_channel_try_send(struct tx_channel *tx, uint64_t number, size_t size, uint32_t flags);
/* The same, waiting out the lapses that a busy machine causes. */
void tx_channel_send(struct tx_channel *tx, uint64_t number, size_t size, uint32_t flags);

/* The main thread's, which is the first to have a home. */
static inline struct ud_share *own_share(void)
{
	return ud_share_of(1);
}

static inline struct ud_port *own_port(void)
{
	return container_of(own_share()->ports.next, struct ud_port, node);
}

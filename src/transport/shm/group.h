/*
 * Multicast on one host: docs/udp.md explains the protocol.
 *
 * A publisher listens at a name made of its flow. A member to which the kernel has brought one of
 * its datagrams calls there, and the usual handshake yields a page that only these two share. Rings
 * come by mail, each with the mark of its kernel copies. A ring and its mark are a generation,
 * which the publisher begins only once all its members filter that mark out.
 */
#pragma once

#include "base/name.h"
#include "base/sys.h"
#include "ring/group_ring.h"
#include "session/handshake.h"
#include "transport/transport.h"

#define PUBLISHER_PREFIX "shunt/group"
#define MEMBER_PAGE_SIZE ((size_t)4096)
/* A publisher that omits the kernel's copy has looked for newcomers within this time. */
#define PUBLISHER_LOOK_INTERVAL MILLISECOND

/*
 * So that members do not add to the cost of each send, a publisher reads their flags at most this
 * often. A member that sets one lets that time pass before it relies on it.
 */
#define MEMBER_FLAGS_INTERVAL MICROSECOND

/* What a member writes first, and what the publisher answers if it admits it. */
struct group_greeting {
	uint64_t cookie;       /* of its UDP socket */
	int32_t fd, interface; /* the publisher's, as are the rest */
	uint64_t hop_limit;
};

enum member_flag {
	MEMBER_ARMED = 1 << 0,	 /* wake it for the next datagram */
	MEMBER_LEAVING = 1 << 1, /* it has no filter any more, so send no further marked copy */
	MEMBER_CLOSED = 1 << 2
};

struct member_page {
	alignas(CACHE_LINE) _Atomic uint32_t flags;
	/* The member's: its SO_RCVBUF, which is 0 until it is ready for an offer. */
	_Atomic uint32_t capacity, member_slot;
	_Atomic uint64_t accepted; /* a generation's id */
	/* The publisher's. */
	_Atomic uint64_t offered;
	_Atomic uint32_t publisher_slot, is_dismissed;

	/* How far the member has read: see member_head(). */
	alignas(CACHE_LINE) _Atomic uint64_t head;
};

static inline uint64_t member_head(uint64_t generation, uint64_t position)
{
	return position + (generation << 48);
}

/* At one offset in every page, the flags of a few members would push each other out of the cache.
 */
static inline struct member_page *member_page_map(int memory_fd, uint64_t member_cookie)
{
	struct member_page *places = sys_map(MEMBER_PAGE_SIZE, memory_fd);

	return places ? &places[member_cookie % (MEMBER_PAGE_SIZE / sizeof(*places))] : NULL;
}

static inline void member_page_unmap(struct member_page *page)
{
	sys_unmap((char *)page - (uintptr_t)page % MEMBER_PAGE_SIZE, MEMBER_PAGE_SIZE);
}

static inline size_t member_page_size(uint32_t ring_size)
{
	(void)ring_size;
	return MEMBER_PAGE_SIZE;
}

static inline struct name name_of_group(const char *prefix, const struct endpoint *group)
{
	struct name name = name_start(prefix);

	name_append(&name, group, sizeof(*group));
	return name;
}

static inline struct name name_of_publisher(const struct endpoint *group,
					    const struct endpoint *source)
{
	struct name name = name_of_group(PUBLISHER_PREFIX, group);

	name_append(&name, source, sizeof(*source));
	return name;
}

enum reason shm_publish(const struct tx_channel_request *request, struct tx_channel **tx);
struct subscriber *shm_subscribe(struct sink *sink, uint64_t cookie);

/* presence.c */
struct presence *shm_show_presence(const struct endpoint *group, uint64_t cookie);
void shm_end_presence(struct presence *presence);
/* Whether every socket that shows its presence in the group is known, by its cookie. */
bool presence_is_covered(const struct tx_channel_request *request,
			 bool (*is_known)(uint64_t, void *), void *context);

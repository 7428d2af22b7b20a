/*
 * What the kernel says of a UDP socket: its addresses, and the options that matter to a fast path.
 */
#pragma once

#include <netinet/udp.h>

#include "base/direction.h"
#include "base/endpoint.h"
#include "socket/stamping.h"
#include "stats/socket_option.h"

/* Newer than some libc's headers. */
#define OPTION_SO_RCVMARK 75
#define OPTION_SO_RCVPRIORITY 82
#define OPTION_IPV6_FLOWINFO 11
#define OPTION_IPV6_FLOWINFO_SEND 33
/* IPV6_PREFER_SRC_PUBTMP_DEFAULT and IPV6_PREFER_SRC_HOME. */
#define USUAL_SOURCE_CHOICE 0x500

enum option_effect {
	KEEPS_RX = 1 << 0, /* on the kernel, unless the option has its neutral value */
	KEEPS_TX = 1 << 1,
	SHAPES_TX = 1 << 2, /* tx channels are made afresh when it changes */
	BY_SIZE = 1 << 3,   /* its value is how many bytes the kernel has for it */
};

/* X(name, level, option, neutral value, effects) */
#define DGRAM_OPTIONS(X)                                                                  \
	X(RCVBUF, SOL_SOCKET, SO_RCVBUF, 0, 0)                                            \
	X(REUSEADDR, SOL_SOCKET, SO_REUSEADDR, 0, 0)                                      \
	X(REUSEPORT, SOL_SOCKET, SO_REUSEPORT, 0, 0)                                      \
	X(RXQ_OVFL, SOL_SOCKET, SO_RXQ_OVFL, 0, 0)                                        \
	X(SELECT_ERRORS, SOL_SOCKET, SO_SELECT_ERR_QUEUE, 0, 0)                           \
	X(RECVERR, SOL_IP, IP_RECVERR, 0, 0)                                              \
	X(RECVERR6, SOL_IPV6, IPV6_RECVERR, 0, 0)                                         \
	X(PKTINFO, SOL_IP, IP_PKTINFO, 0, 0)                                              \
	X(PKTINFO6, SOL_IPV6, IPV6_RECVPKTINFO, 0, 0)                                     \
	X(V6ONLY, SOL_IPV6, IPV6_V6ONLY, 0, SHAPES_TX)                                    \
	X(TOS, SOL_IP, IP_TOS, 0, SHAPES_TX)                                              \
	X(TCLASS, SOL_IPV6, IPV6_TCLASS, 0, SHAPES_TX)                                    \
	X(HOPS, SOL_IP, IP_TTL, 0, SHAPES_TX)                                             \
	X(HOPS6, SOL_IPV6, IPV6_UNICAST_HOPS, 0, SHAPES_TX)                               \
	X(MTU_DISCOVER, SOL_IP, IP_MTU_DISCOVER, 0, SHAPES_TX)                            \
	X(MTU_DISCOVER6, SOL_IPV6, IPV6_MTU_DISCOVER, 0, SHAPES_TX)                       \
	X(DONTFRAG, SOL_IPV6, IPV6_DONTFRAG, 0, SHAPES_TX)                                \
	X(GROUP_SOURCE, SOL_IP, IP_MULTICAST_IF, 0, SHAPES_TX)                            \
	X(GROUP_INTERFACE6, SOL_IPV6, IPV6_MULTICAST_IF, 0, SHAPES_TX)                    \
	X(GROUP_LOOP, SOL_IP, IP_MULTICAST_LOOP, 0, SHAPES_TX)                            \
	X(GROUP_LOOP6, SOL_IPV6, IPV6_MULTICAST_LOOP, 0, SHAPES_TX)                       \
	X(GROUP_HOPS, SOL_IP, IP_MULTICAST_TTL, 0, SHAPES_TX)                             \
	X(GROUP_HOPS6, SOL_IPV6, IPV6_MULTICAST_HOPS, 0, SHAPES_TX)                       \
	X(DEVICE, SOL_SOCKET, SO_BINDTOIFINDEX, 0, SHAPES_TX)                             \
	X(FILTER, SOL_SOCKET, SO_GET_FILTER, 0, KEEPS_RX | BY_SIZE)                       \
	X(LOCK_FILTER, SOL_SOCKET, SO_LOCK_FILTER, 0, KEEPS_RX)                           \
	X(PEEK_OFF, SOL_SOCKET, SO_PEEK_OFF, -1, KEEPS_RX)                                \
	X(RCVMARK, SOL_SOCKET, OPTION_SO_RCVMARK, 0, KEEPS_RX)                            \
	X(RCVPRIORITY, SOL_SOCKET, OPTION_SO_RCVPRIORITY, 0, KEEPS_RX)                    \
	X(GRO, SOL_UDP, UDP_GRO, 0, 0)                                                    \
	X(ENCAP, SOL_UDP, UDP_ENCAP, 0, KEEPS_RX)                                         \
	X(RECVTTL, SOL_IP, IP_RECVTTL, 0, 0)                                              \
	X(RECVTOS, SOL_IP, IP_RECVTOS, 0, 0)                                              \
	X(RECVORIGDSTADDR, SOL_IP, IP_RECVORIGDSTADDR, 0, KEEPS_RX)                       \
	X(RECVFRAGSIZE, SOL_IP, IP_RECVFRAGSIZE, 0, KEEPS_RX)                             \
	X(CHECKSUM, SOL_IP, IP_CHECKSUM, 0, KEEPS_RX)                                     \
	X(PASSSEC, SOL_IP, IP_PASSSEC, 0, KEEPS_RX)                                       \
	X(RECVHOPLIMIT, SOL_IPV6, IPV6_RECVHOPLIMIT, 0, 0)                                \
	X(OLD_HOPLIMIT, SOL_IPV6, IPV6_2292HOPLIMIT, 0, KEEPS_RX)                         \
	X(OLD_PKTINFO, SOL_IPV6, IPV6_2292PKTINFO, 0, KEEPS_RX)                           \
	X(RECVTCLASS, SOL_IPV6, IPV6_RECVTCLASS, 0, 0)                                    \
	X(FLOWINFO, SOL_IPV6, OPTION_IPV6_FLOWINFO, 0, KEEPS_RX)                          \
	X(RECVORIGDSTADDR6, SOL_IPV6, IPV6_RECVORIGDSTADDR, 0, KEEPS_RX)                  \
	X(RECVFRAGSIZE6, SOL_IPV6, IPV6_RECVFRAGSIZE, 0, KEEPS_RX)                        \
	X(RECVPATHMTU, SOL_IPV6, IPV6_RECVPATHMTU, 0, KEEPS_RX)                           \
	X(CORK, SOL_UDP, UDP_CORK, 0, KEEPS_TX)                                           \
	X(SEGMENT, SOL_UDP, UDP_SEGMENT, 0, 0)                                            \
	X(NO_CHECKSUM, SOL_SOCKET, SO_NO_CHECK, 0, SHAPES_TX)                             \
	X(NO_CHECKSUM6, SOL_UDP, UDP_NO_CHECK6_TX, 0, KEEPS_TX)                           \
	X(WIFI_STATUS, SOL_SOCKET, SO_WIFI_STATUS, 0, KEEPS_TX)                           \
	X(MARK, SOL_SOCKET, SO_MARK, 0, KEEPS_TX)                                         \
	X(DONTROUTE, SOL_SOCKET, SO_DONTROUTE, 0, KEEPS_TX)                               \
	X(PACING, SOL_SOCKET, SO_MAX_PACING_RATE, -1, KEEPS_TX)                           \
	X(HEADER_OPTIONS, SOL_IP, IP_OPTIONS, 0, KEEPS_TX | BY_SIZE)                      \
	X(UNICAST_IF, SOL_IP, IP_UNICAST_IF, 0, KEEPS_TX)                                 \
	X(UNICAST_IF6, SOL_IPV6, IPV6_UNICAST_IF, 0, KEEPS_TX)                            \
	X(FLOWINFO_SEND, SOL_IPV6, OPTION_IPV6_FLOWINFO_SEND, 0, KEEPS_TX)                \
	X(HOPOPTS, SOL_IPV6, IPV6_HOPOPTS, 0, KEEPS_TX | BY_SIZE)                         \
	X(DSTOPTS, SOL_IPV6, IPV6_DSTOPTS, 0, KEEPS_TX | BY_SIZE)                         \
	X(SOURCE_CHOICE6, SOL_IPV6, IPV6_ADDR_PREFERENCES, USUAL_SOURCE_CHOICE, KEEPS_TX) \
	X(RTHDRDSTOPTS, SOL_IPV6, IPV6_RTHDRDSTOPTS, 0, KEEPS_TX | BY_SIZE)               \
	X(RTHDR, SOL_IPV6, IPV6_RTHDR, 0, KEEPS_TX | BY_SIZE)

enum dgram_option {
#define X(name, ...) DGRAM_##name,
	DGRAM_OPTIONS(X)
#undef X
	DGRAM_OPTION_COUNT
};

struct dgram_options {
	bool ipv6;	/* the socket's family */
	bool may_reuse; /* SO_REUSEADDR or SO_REUSEPORT has been set, or may have been */
	bool wants_times, wants_control;
	bool has_own_filter;  /* the socket's filter is Shunt's, and so none of the program's */
	bool has_plain_sends; /* each makes one datagram, and no timestamp */
	/* IP_RECVERR in either form. Readers of the error queue hold no lock. */
	_Atomic bool queues_errors;
	struct stamping stamping;
	/* The remote port is 0 unless it is connected, and the local one until it is bound. */
	struct flow flow;
	uint32_t keeps[2]; /* the id of an option that keeps that direction on the kernel, or 0 */
	uint64_t cookie;
	int value[DGRAM_OPTION_COUNT];
};

/* Each returns whether tx channels made under the old values are now wrong. */
bool options_read(struct dgram_options *options, int fd);
bool options_read_addresses(struct dgram_options *options, int fd);
/* After that option was set. */
bool options_update(struct dgram_options *options, int fd, int level, int name);

/* Whether setting it can change anything above. */
bool option_matters(int level, int name);
/*
 * Whether it is known to make no difference to a datagram on a fast path. One that neither matters
 * nor is harmless, such as an IPsec policy or an option of a later kernel, keeps the socket off
 * them.
 */
bool option_is_harmless(int level, int name);

/* Whether a later bind could take its unicast datagrams. */
bool options_share_port(const struct dgram_options *options);
/* Why it cannot take fast unicast datagrams, or REASON_NONE. */
enum reason options_refuse_unicast(const struct dgram_options *options);
/* For any option that was set, even on a socket whose options have not been read. */
void options_note(struct dgram_options *options, int fd, int level, int name);

/* Which path a socket is on, and why when that is the kernel. */
#pragma once

#include "base/compiler.h"

enum path {
	PATH_KERNEL,
	PATH_SHM,
	PATH_RDMA,
	PATH_COUNT
};

/* X(constant, name, what happened, what to do about it). Add new ones at the end. */
#define REASONS(X)                                                                                 \
	X(NONE, "none", "the socket is on a fast path", "")                                        \
	X(YOUNG, "young", "too little traffic so far",                                             \
	  "lower upgrade.after_calls, or use the latency profile")                                 \
	X(OFFERED, "offered", "an upgrade is on offer to the peer", "")                            \
	X(SWITCHING, "switching", "both ends agreed; each direction switches at its next use", "") \
	X(NO_ANSWER, "no_answer", "the peer did not answer the offer",                             \
	  "see shunt stat for the peer's end, which may be young; if it is not listed while "      \
	  "open, run it under Shunt")                                                              \
	X(NOT_ESTABLISHED, "not_established", "the connection is not established", "")             \
	X(BAD_CONFIG, "bad_config", "the settings have a mistake", "see the message on stderr")    \
	X(RULE, "rule", "the settings keep this socket off the path that would serve it",          \
	  "change the path option or the rule")                                                    \
	X(DISABLED, "disabled", "an operator disabled the fast paths", "run shunt enable PID")     \
	X(TOO_MANY_OFFERS, "too_many_offers", "too many offers are pending",                       \
	  "raise upgrade.max_offers")                                                              \
	X(NO_MEMORY, "no_memory", "memory or address space ran out", "raise ulimit -v and -f")     \
	X(NO_DESCRIPTORS, "no_descriptors", "descriptors ran out", "raise ulimit -n")              \
	X(PEER_UNVERIFIED, "peer_unverified",                                                      \
	  "whoever answered could not be shown to own the other end", "")                          \
	X(VERSION, "version", "the peer runs an incompatible version of Shunt",                    \
	  "run the same version at both ends")                                                     \
	X(PROTOCOL, "protocol", "the peer broke the protocol", "")                                 \
	X(PEER_LEFT, "peer_left", "the peer closed its end, or took it off the fast path", "")     \
	X(READER_AWAY, "reader_away", "the ring stayed full while the peer was not reading",       \
	  "raise ring_size or stream.stall")                                                       \
	X(SHARED, "shared", "another process holds the socket too, or its epoll set",              \
	  "close it in the processes that do not use it")                                          \
	X(HANDED_OFF, "handed_off", "the socket was passed to another program", "")                \
	X(STDIO, "stdio", "the socket is used through stdio", "")                                  \
	X(KERNEL_CALL, "kernel_call", "a recent call is one that only the kernel can serve", "")   \
	X(SOCKET_OPTION, "socket_option", "a socket option needs the kernel's data path",          \
	  "have the program leave it unset, if it can do without")                                 \
	X(URGENT_DATA, "urgent_data", "the connection carries urgent data", "")                    \
	X(SHUTDOWN, "shutdown", "the connection is shut down", "")                                 \
	X(REQUESTED, "requested", "the program called shunt_seal", "")                             \
	X(SANDBOX, "sandbox", "a sandbox forbids system calls that the fast paths need",           \
	  "allow them, or for an inherited filter set sandbox.trust_inherited")                    \
	X(IO_URING, "io_uring", "the process uses io_uring, which Shunt cannot see into", "")      \
	X(NOT_RDMA_PEER, "not_rdma_peer",                                                          \
	  "only RDMA could reach the peer, which is outside rdma.peers",                           \
	  "add its subnet to rdma.peers at both ends, if both have an RDMA device")                \
	X(NO_RDMA_LIBRARY, "no_rdma_library", "rdma-core is not installed or was not built in",    \
	  "install libibverbs, its providers and librdmacm")                                       \
	X(NO_DEVICE, "no_device", "no usable RDMA device", "run shunt doctor")                     \
	X(OTHER_DEVICE, "other_device", "the address is on a device other than rdma.device",       \
	  "change rdma.device")                                                                    \
	X(NO_ROUTE, "no_route", "the RDMA device has no way to the peer",                          \
	  "check ip route get ADDRESS, and ip neighbour")                                          \
	X(NO_THREAD, "no_thread", "the thread that RDMA needs could not start", "raise ulimit -u") \
	X(NO_LOCKED_MEMORY, "no_locked_memory", "the rings could not be locked in memory",         \
	  "raise ulimit -l, or lower ring_size")                                                   \
	X(NO_QUEUE_PAIRS, "no_queue_pairs", "no further RDMA queues could be made",                \
	  "raise rdma.max_links or ulimit -l")                                                     \
	X(PEER_SHORTAGE, "peer_shortage", "the peer ran short of memory or queues",                \
	  "run shunt stat on the peer")                                                            \
	X(RENDEZVOUS_BUSY, "rendezvous_busy", "the RDMA ports for this connection were taken", "") \
	X(KEY_MISMATCH, "key_mismatch", "the two ends do not hold the same key",                   \
	  "give both the same rdma.key_file")                                                      \
	X(NO_CRYPTO_LIBRARY, "no_crypto_library", "rdma.key_file is set but libsodium is missing", \
	  "install libsodium")                                                                     \
	X(LINK_FAILED, "link_failed", "the RDMA link to the peer failed a short while ago",        \
	  "run shunt stat --fabric; on a slow or lossy fabric raise rdma.timeout")                 \
	X(DEVICE_LOST, "device_lost",                                                              \
	  "the RDMA device went away, went down or changed its address", "run shunt doctor")       \
	X(IDLE, "idle", "the connection was idle and gave up its RDMA resources",                  \
	  "raise ulimit -l or rdma.max_links")                                                     \
	X(PEER_SEALED, "peer_sealed", "the peer moved the connection to the kernel for now",       \
	  "see the reason at the other end")                                                       \
	X(CREDENTIALS, "credentials",                                                              \
	  "the process changed its user or group, which RDMA has to follow", "")                   \
	X(NO_UD, "no_ud", "an iWARP device has no datagram service", "")                           \
	X(JOIN_FAILED, "join_failed",                                                              \
	  "the fabric refused the multicast group, or did not answer in time",                     \
	  "use an IPv4 group, or raise rdma.timeout")                                              \
	X(MULTICAST, "multicast",                                                                  \
	  "the group reaches beyond this host, and its first matching rule, if any, is not for "   \
	  "RDMA",                                                                                  \
	  "give the group a rule with its address and path = \"rdma\", ahead of any other")        \
	X(PORT_SHARED, "port_shared", "Shunt cannot tell apart the sockets that share this port",  \
	  "give each sender a port of its own, and a SO_REUSEPORT group no program")               \
	X(TOO_MANY_PEERS, "too_many_peers",                                                        \
	  "the UDP socket has too many fast senders or destinations", "")                          \
	X(LINK_LOCAL, "link_local", "the address is link-local", "use an address of wider scope")  \
	X(NO_ENTROPY, "no_entropy", "the kernel has not seeded its random source since it booted", \
	  "wait, or give the machine a source such as virtio-rng")                                 \
	X(UNSEEN_CALLS, "unseen_calls", "the process makes system calls that pass no wrapper", "") \
	X(SANITIZER, "sanitizer", "a sanitizer could not check the program on this path", "")      \
	X(UNKNOWN_WAIT, "unknown_wait", "Shunt has not yet seen how the program waits for input",  \
	  "")                                                                                      \
	X(RESIZING, "resizing",                                                                    \
	  "the ring was closed for a moment, to grow or to give back idle pages", "")              \
	X(OTHER_NAMESPACE, "other_namespace",                                                      \
	  "the way to the peer leads through another network namespace of this host",              \
	  "run both ends in one network namespace; for another host, in the RDMA device's")        \
	X(NO_TCP_DIAG, "no_tcp_diag",                                                              \
	  "the kernel lacks tcp_diag, which tells who owns the other end",                         \
	  "run modprobe tcp_diag, or use a kernel with CONFIG_INET_DIAG")                          \
	X(NO_UDP_DIAG, "no_udp_diag",                                                              \
	  "the kernel lacks udp_diag, which tells which socket a flow reaches",                    \
	  "run modprobe udp_diag, or use a kernel with CONFIG_INET_UDP_DIAG")                      \
	X(NO_TCP_COUNTS, "no_tcp_counts",                                                          \
	  "the kernel's TCP_INFO lacks the byte counts of Linux 4.19", "use Linux 5.3 or later")   \
	X(NO_WRITE_SEAL, "no_write_seal",                                                          \
	  "the kernel lacks F_SEAL_FUTURE_WRITE of Linux 5.1, which guards a group's ring",        \
	  "use Linux 5.3 or later")                                                                \
	X(NO_COPY_MARK, "no_copy_mark",                                                            \
	  "the kernel's copies of the group's datagrams could not be marked for members to drop",  \
	  "")                                                                                      \
	X(BROADCAST, "broadcast", "the destination is a broadcast or anycast address", "")         \
	X(NO_RECEIVER, "no_receiver", "no socket on this host is bound to the destination",        \
	  "start the receiver")                                                                    \
	X(NO_FAST_SENDER, "no_fast_sender",                                                        \
	  "it is ready for fast datagrams, but its senders have been using the kernel",            \
	  "see each sender's own reason, or if it has none, run it under Shunt with the same "     \
	  "rules")                                                                                 \
	X(MIRROR_FIRST, "mirror_first",                                                            \
	  "RDMA brings the group's datagrams, but the kernel's copies have been arriving first",   \
	  "")

enum reason {
#define X(constant, name, cause, remedy) REASON_##constant,
	REASONS(X)
#undef X
	REASON_COUNT
};

const char *path_name(enum path path);
const char *reason_name(enum reason reason);
const char *reason_cause(enum reason reason);
const char *reason_remedy(enum reason reason);
/* False for the steps on the way to a fast path, and for the ordinary ways to leave one. */
bool reason_is_fallback(enum reason reason);
/* These pass by themselves, so they are logged but fail no call. */
bool reason_is_passing(enum reason reason);

/* The reason for a failed attempt to get a descriptor, memory or random bytes. */
enum reason reason_of_shortage(int negative_errno);

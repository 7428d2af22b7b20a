/*
 * The one table of options. A row yields the field in `config`, the SHUNT_* variable, the checks,
 * the help, the sample file and the reference page; after an edit, run `make update-docs`.
 *
 *	X(group, name, kind, members of struct option_spec...)
 *
 * option.h lists the kinds and the members.
 */
#pragma once

/* These are the fields of struct policy, which a rule may set too. */
#define POLICY_OPTIONS(X)                                                                         \
	X(policy, path, CHOICE, .initial = "auto", CHOICES("auto", "kernel", "shm", "rdma"),      \
	  .help = "The fast path that a socket may take. auto is shared memory on one host and "  \
		  "RDMA between hosts; shm and rdma allow only that one; kernel allows neither.") \
	X(policy, spin, TIME, .initial = "50us", .latency = "forever", .throughput = "200us",     \
	  .efficient = "0", .max = 3600 * SECOND, .word = "forever", .word_value = FOREVER,       \
	  .help = "The longest that a waiting thread polls before it sleeps. In a rule, or "      \
		  "with the latency profile, it holds for sockets on the kernel too.")            \
	X(policy, ring_size, SIZE, .initial = "auto", .throughput = "2M", .min = 4 * KIB,         \
	  .max = 64 * MIB, .power_of_two = true, .word = "auto",                                  \
	  .help = "The buffer for each direction of a connection. With auto or 0 the transport "  \
		  "chooses.")                                                                     \
	X(policy, on_fallback, CHOICE, .initial = "nothing", CHOICES("nothing", "log", "fail"),   \
	  .help = "What happens when a socket cannot take a fast path: nothing, a line in the "   \
		  "log whatever log.level is, or an error for the program.")                      \
	X(policy, record, FLAG, .initial = "false",                                               \
	  .help = "Record a socket's traffic from its first byte in capture.directory, for "      \
		  "shunt capture to read.")

#define UPGRADE_OPTIONS(X)                                                                       \
	X(upgrade, after_calls, NUMBER, .initial = "8", .latency = "0", .max = 1000000000,       \
	  .help = "Offer an upgrade after this many reads and writes on a connection. With 0 "   \
		  "the offer is made as soon as it connects. Otherwise it comes later while "    \
		  "most connections end too soon to repay it, and at once while all do.")        \
	X(upgrade, after_bytes, SIZE, .initial = "256K", .throughput = "64K", .max = 1024 * GIB, \
	  .help = "Offer an upgrade after this much traffic, if that comes first.")              \
	X(upgrade, max_offers, NUMBER, .initial = "64", .min = 1, .max = 65536,                  \
	  .help = "The most offers to new peers that a process keeps pending. Each holds a "     \
		  "descriptor.")

#define STREAM_OPTIONS(X)                                                                          \
	X(stream, stall, TIME, .initial = "1ms", .latency = "200us", .throughput = "2ms",          \
	  .max = 60 * SECOND,                                                                      \
	  .help = "How long a send waits for the reader to free a quarter of a full ring, before " \
		  "it goes on through the kernel, whose buffers are larger.")

#define WAIT_OPTIONS(X)                                                                       \
	X(wait, kernel_interval, TIME, .initial = "50us", .max = SECOND,                      \
	  .help = "The longest that a busy poll or epoll loop leaves its kernel descriptors " \
		  "unchecked.")

#define CONTROL_OPTIONS(X)                                                                      \
	X(control, thread, FLAG, .initial = "false", .latency = "true",                         \
	  .help = "Leave upgrades, page faults and the watch on peers to a thread of Shunt's, " \
		  "so that they delay no send or receive.")                                     \
	X(control, cpu, INDEX, .initial = "auto", .max = 1023,                                  \
	  .help = "The CPU for that thread. With auto it may run wherever the program could "   \
		  "when it started.")

#define SANDBOX_OPTIONS(X)                                                                         \
	X(sandbox, trust_inherited, FLAG, .initial = "false",                                      \
	  .help = "Use the fast paths under a seccomp filter from before the program started, "    \
		  "such as systemd's SystemCallFilter. Shunt cannot read it, so the program dies " \
		  "if it kills for a call that Shunt makes. A container's own filter is always "   \
		  "trusted.")

#define MEMORY_OPTIONS(X)                                                                       \
	X(memory, prefault, FLAG, .initial = "false",                                           \
	  .help = "Fault in a ring's pages when it is made, instead of at their first use, "    \
		  "and keep them while it is idle.")                                            \
	X(memory, huge_pages, FLAG, .initial = "false",                                         \
	  .help = "Ask for transparent huge pages. Only a ring of 2M or more can get them.")    \
	X(memory, numa_node, INDEX, .initial = "auto", .max = 1023,                             \
	  .help = "The NUMA node preferred for rings. With auto a page comes from the node of " \
		  "the thread that first touches it.")

#define RDMA_OPTIONS(X)                                                                           \
	X(rdma, peers, SUBNETS, .example = "10.1.0.0/16",                                         \
	  .help = "The subnets toward which RDMA is tried. Without a key, every user of those "   \
		  "hosts is trusted.")                                                            \
	X(rdma, key_file, FILE, .example = "/etc/shunt.key",                                      \
	  .help = "A key from shunt keygen, which both ends must prove. If rdma.peers is empty, " \
		  "RDMA is then tried toward directly connected subnets.")                        \
	X(rdma, device, TEXT, .example = "mlx5_0",                                                \
	  .help = "Use only this device. Otherwise each connection uses the one that has its "    \
		  "local address.")                                                               \
	X(rdma, max_links, NUMBER, .initial = "4096", .min = 1, .max = 1000000,                   \
	  .help = "The most RDMA connections in one process. Idle ones give way to new ones.")    \
	X(rdma, inline_size, SIZE, .initial = "128", .max = KIB,                                  \
	  .help = "A send up to this size travels inside its work request. The device may "       \
		  "allow less, or grant more. With 0 none does.")                                 \
	X(rdma, send_depth, NUMBER, .initial = "auto", .word = "auto", .min = 16, .max = 4096,    \
	  .power_of_two = true,                                                                   \
	  .help = "Work requests in flight on one connection. Further sends are merged. With "    \
		  "auto it is 256, or less with many connections or little locked memory.")       \
	X(rdma, receive_depth, NUMBER, .initial = "auto", .word = "auto", .min = 8, .max = 4096,  \
	  .power_of_two = true,                                                                   \
	  .help = "Messages that can wait for their reader at one work request each. Further "    \
		  "ones are merged. With auto it is 512, or less as for rdma.send_depth.")        \
	X(rdma, datagram_depth, NUMBER, .initial = "1024", .min = 16, .max = 32768,               \
	  .help = "UDP packets that can wait in a device until the process moves them to their "  \
		  "sockets. Each locks a buffer of the link's MTU.")                              \
	X(rdma, timeout, TIME, .initial = "auto", .word = "auto", .min = 10 * MILLISECOND,        \
	  .max = 600 * SECOND,                                                                    \
	  .help = "How long the peer's device may stay silent before the connection goes "        \
		  "back to the kernel. With auto it is 750ms, or the time that this end's "       \
		  "device needs to send a packet four times.")                                    \
	X(rdma, ack_timeout, NUMBER, .initial = "15", .min = 1, .max = 31,                        \
	  .help = "The device sends a packet again after 4.096us times 2 to this power.")         \
	X(rdma, retries, NUMBER, .initial = "7", .max = 7,                                        \
	  .help = "How often the device sends a packet again before it gives up.")                \
	X(rdma, dscp, INDEX, .initial = "auto", .max = 63,                                        \
	  .help = "The DSCP of RDMA packets, for sockets with no IP_TOS or IPV6_TCLASS of "       \
		  "their own. With auto the system chooses.")                                     \
	X(rdma, ecn, FLAG, .initial = "false", .help = "Mark RDMA packets as ECN-capable.")       \
	X(rdma, service_level, INDEX, .initial = "auto", .max = 15,                               \
	  .help = "The InfiniBand service level, or on RoCE the VLAN priority. With auto it "     \
		  "comes from the route.")                                                        \
	X(rdma, thread_cpu, INDEX, .initial = "auto", .max = 1023,                                \
	  .help = "The CPU for the thread that handles RDMA connection events. With auto it "     \
		  "may run wherever the thread that started it may.")

#define CAPTURE_OPTIONS(X)                                                                     \
	X(capture, directory, FILE, .example = "/var/lib/shunt",                               \
	  .help = "The folder for the files of sockets that are recorded. The program's user " \
		  "must be able to write there.")

#define LOG_OPTIONS(X)                                                                       \
	X(log, level, CHOICE, .initial = "off", CHOICES("off", "error", "info", "debug"),    \
	  .help = "How much to log. info gives a line for each upgrade and fallback.")       \
	X(log, file, FILE, .example = "/var/log/shunt/%p.log",                               \
	  .help = "The file that lines are appended to, in place of stderr. %p in its name " \
		  "stands for the process id.")

/* X(name of the group, its rows) */
#define OPTION_GROUPS(X)            \
	X(upgrade, UPGRADE_OPTIONS) \
	X(stream, STREAM_OPTIONS)   \
	X(wait, WAIT_OPTIONS)       \
	X(control, CONTROL_OPTIONS) \
	X(sandbox, SANDBOX_OPTIONS) \
	X(memory, MEMORY_OPTIONS)   \
	X(rdma, RDMA_OPTIONS)       \
	X(capture, CAPTURE_OPTIONS) \
	X(log, LOG_OPTIONS)

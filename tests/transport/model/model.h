/*
 * A model of a named NIC: a libibverbs.so.1 that lies over the lab's real one, and imposes what
 * that device's provider and driver do. SHUNT_TEST_DEVICE names the profile. No card has run
 * against it.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>

/* Its PTP clock is ahead of the system's by this, as TAI is. */
#define MODEL_PTP_OFFSET UINT64_C(37000000000)
#define MODEL_KILOHERTZ 156250

enum model_clock {
	CLOCK_FREE_RUNNING = 1 << 0,
	CLOCK_REAL_TIME = 1 << 1
};

struct model_profile {
	const char *name;
	bool iwarp, lacks_rc, lacks_multicast;
	uint32_t vendor, part;
	uint8_t speed, width; /* as in struct ibv_port_attr */
	/* Returns the bytes that the queues pin, or 0 to refuse. It may raise the inline size. */
	size_t (*size_qp)(struct ibv_qp_cap *cap, enum ibv_qp_type type, bool names_operations);
	size_t (*size_cq)(uint32_t *entries);
	bool has_thread_domains, has_extended_qps;
	/* The QPs of a context that get a doorbell each without a thread domain; 0 for all. */
	uint32_t own_doorbells;
	uint8_t least_ack_timeout;
	unsigned int clocks; /* enum model_clock */
	bool ignores_fence_on_write, garbles_source_qp;
	/* What a UD completion has in place of the service level, or 0. */
	uint8_t packet_type;
};

/* What this process has asked of the device. */
struct model_counts {
	_Atomic uint64_t posts, requests, reads, fences, signals, inlined;
	_Atomic uint64_t shared_doorbell_posts, overtaken_writes;
	_Atomic uint64_t cq_entries_asked, cq_entries_made;
	_Atomic uint32_t service_levels; /* a bit for that of each address handle */
};

/* Cases find it under this name with dlsym(). */
struct model {
	const struct model_profile *profile;
	struct model_counts counts;
};

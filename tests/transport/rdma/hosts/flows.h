#pragma once

#include <netinet/in.h>

#include "transport/rdma/hosts/hosts.h"

#define GROUP "239.192.7.7"

/* Writes a rule that sends GROUP over RDMA alone. Returns the variable that names the file. */
const char *flow_rule_for_group(void);

/* Datagrams from guest b to guest a. */
struct flow_end {
	int fd;
	struct sockaddr_in to;
	uint64_t number;
};

/* Skips the case on iWARP. */
struct flow_end flow_open(const char *destination);
/* Moves one, and returns whether it went over RDMA at both ends. */
bool flow_step(struct flow_end *flow, size_t size);
void flow_make_fast(struct flow_end *flow);

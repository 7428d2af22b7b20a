#include "transport/rdma/hosts/flows.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <unistd.h>

#define PORT 5200
#define SETTINGS_FILE "/run/shunt-group.conf"
#define UPGRADE_LIMIT_MS 15000

const char *flow_rule_for_group(void)
{
	FILE *file = fopen(SETTINGS_FILE, "we");

	CHECK(file);
	fputs("rules = ({ address = \"" GROUP "\"; path = \"rdma\"; mirror = false; });\n", file);
	CHECK_EQ(fclose(file), 0);
	return "SHUNT_CONFIG=" SETTINGS_FILE;
}

struct flow_end flow_open(const char *destination)
{
	static uint16_t port = PORT;
	struct sockaddr_in any = { .sin_family = AF_INET, .sin_port = htons(port++) };
	struct flow_end flow = { net_socket(NET_IPV4, SOCK_DGRAM), any, 0 };

	if (fabric_is_iwarp())
		case_skip("iWARP has no UD");
	flow.to.sin_addr.s_addr = inet_addr(destination);
	net_set_timeout(flow.fd, SO_RCVTIMEO, 5000000);
	if (is_server)
		MUST(bind(flow.fd, (const struct sockaddr *)&any, sizeof(any)));
	hosts_meet();
	return flow;
}

bool flow_step(struct flow_end *flow, size_t size)
{
	const struct shunt_status before = status_of(flow->fd);
	uint8_t bytes[2048];
	bool is_fast;

	if (is_server) {
		CHECK_EQ(recv(flow->fd, bytes, sizeof(bytes), 0), size);
		pattern_check(bytes, size, flow->number, 0);
		is_fast = status_of(flow->fd).fast_bytes_received != before.fast_bytes_received;
	} else {
		pattern_fill(bytes, size, flow->number, 0);
		CHECK_EQ(sendto(flow->fd, bytes, size, 0, (const struct sockaddr *)&flow->to,
				sizeof(flow->to)),
			 size);
		is_fast = status_of(flow->fd).fast_bytes_sent != before.fast_bytes_sent;
	}
	flow->number++;
	return hosts_trade(is_fast) && is_fast;
}

void flow_make_fast(struct flow_end *flow)
{
	const uint64_t deadline = time_now_ms() + UPGRADE_LIMIT_MS;

	while (!flow_step(flow, 64)) {
		if (time_now_ms() > deadline)
			CASE_FAIL("not fast: %s", status_of(flow->fd).reason);
		usleep(5000);
	}
}

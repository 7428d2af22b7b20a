/* The faults that a case can cause in its own guest, and their repair. */
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../tools/cli/conformance/qp_fault.h"
#include "transport/rdma/hosts/hosts.h"

static const char *driver(void)
{
	return fabric_is_iwarp() ? "siw" : "rxe";
}

void device_add(void)
{
	shell("rdma link add %s0 type %s netdev eth0 && chmod a+rw /dev/infiniband/*", driver(),
	      driver());
}

void device_remove_start(void)
{
	shell_start("rdma link delete %s0", driver());
}

/* This guest then asks for the other's address, and so tells it of the new one. */
void address_change_start(void)
{
	shell_start("read -r old </sys/class/net/eth0/address && ip link set eth0 address "
		    "$(printf 52:54:00:00:00:%%02x $((0x${old##*:} ^ 0x10))) && "
		    "ip neighbour flush dev eth0");
}

void queue_pairs_fail(void)
{
	CHECK(qp_fault_all());
}

const char *fabric_packets(void)
{
	return fabric_is_iwarp() ? IWARP_PACKETS : ROCE_PACKETS;
}

/* A file marks that there are rules, since nft takes a while under emulation. */
void packets_rule_start(const char *rule)
{
	shell_start("nft 'add table inet shunt_test; add chain inet shunt_test in "
		    "{ type filter hook input priority 0; }; add rule inet shunt_test in %s %s' && "
		    ": >/run/shunt-rules",
		    fabric_packets(), rule);
}

void packets_heal(void)
{
	if (!access("/run/shunt-rules", F_OK))
		shell("rm /run/shunt-rules; nft delete table inet shunt_test");
}

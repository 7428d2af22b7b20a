/* What RDMA needs of a host: devices, live ports with addresses, access, libraries and memory. */
#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "abilities.h"
#include "base/sys.h"
#include "build-config.h"
#include "cli.h"
#include "config/address.h"
#include "device.h"
#include "doctor.h"
#include "stats/reason.h"

#ifdef HAVE_RDMA
#include "session/proof.h"

#define NODES_FOLDER "/dev/infiniband"
#define VERBS_FOLDER "/sys/class/infiniband_verbs"
/* Below this, only a few connections fit. */
#define SMALL_MEMLOCK MIB
#define AMPLE_MEMLOCK (256 * MIB)
#define MAX_GIDS_SHOWN 4
#define VENDOR_AMAZON 0x1d0f

/* A fault is a problem only for someone who wants RDMA. */
static enum verdict fault;

static bool check_libraries(void)
{
	const char *why = abilities_load_libraries();

	if (why) {
		finding(fault, "rdma-core", "%s", why);
		fix("install rdma-core (Debian: libibverbs1, ibverbs-providers and librdmacm1)");
		return false;
	}
	finding(VERDICT_OK, "rdma-core", "libibverbs and librdmacm are installed");
	return true;
}

static bool check_node(const char *subject, const char *name, const char *module)
{
	char *path = cli_format(NODES_FOLDER "/%s", name);
	const int fd = open(path, O_RDWR | O_CLOEXEC), error = errno;

	if (fd >= 0) {
		close(fd);
	} else {
		finding(fault, subject, "cannot open %s: %s", path, strerror(error));
		if (error == EACCES)
			fix("chmod 666 %s, as rdma-core's udev rules do", path);
		else
			fix("modprobe %s; give a container the devices in " NODES_FOLDER, module);
	}
	free(path);
	return fd >= 0;
}

static bool check_verbs_node(const char *subject, const struct port *port)
{
	struct listing nodes = listing_read(VERBS_FOLDER);
	char device[ATTRIBUTE_SIZE];
	const char *name = "uverbs";
	bool opens;

	for (size_t i = 0; i < nodes.count; i++)
		if (strcmp(attribute_read(device, VERBS_FOLDER "/%s/ibdev",
					  nodes.entries[i]->d_name),
			   port->device) == 0)
			name = nodes.entries[i]->d_name;
	opens = check_node(subject, name, "ib_uverbs");
	listing_free(&nodes);
	return opens;
}

static bool query_port(const char *subject, const struct port *port, struct abilities *abilities)
{
	const int error = abilities_find(abilities, port);

	if (error == ENODEV) {
		finding(fault, subject, "libibverbs has no provider for this device");
		fix("install the providers (Debian: ibverbs-providers)");
	} else if (error) {
		finding(fault, subject, "cannot open the device: %s", strerror(error));
		fix("see dmesg, and check that rdma-core suits this driver");
	}
	return !error;
}

static bool check_abilities(const char *subject, const struct abilities *abilities)
{
	if (!abilities->has_rc) {
		finding(fault, subject, "%s has no RC queue pairs, so TCP stays on the kernel",
			abilities->device.vendor_id == VENDOR_AMAZON ? "EFA" : "the device");
		return false;
	}
	if (!abilities->has_ud)
		finding(VERDICT_NOTE, subject, "no UD queue pairs, so UDP stays on the kernel");
	else if (!abilities->can_attach)
		finding(VERDICT_NOTE, subject,
			"it cannot join a multicast group, so groups stay on the kernel");
	return true;
}

static bool check_state(const char *subject, const struct port *port,
			const struct ibv_port_attr *attributes)
{
	const bool ethernet = attributes->link_layer == IBV_LINK_LAYER_ETHERNET;
	char text[ATTRIBUTE_SIZE];

	if (attributes->state == IBV_PORT_ACTIVE) {
		finding(VERDICT_OK, subject, "active, %s%s%s, %s",
			ethernet ? "Ethernet" : "InfiniBand", *port->interface ? " on " : "",
			port->interface, attribute_read(text, PORT_FOLDER "/rate", PORT_OF(port)));
		return true;
	}
	finding(VERDICT_NOTE, subject, "the port is not active (state %s)",
		attribute_read(text, PORT_FOLDER "/state", PORT_OF(port)));
	if (!ethernet && attributes->state != IBV_PORT_DOWN)
		fix("run a subnet manager, such as opensm, on this fabric");
	else
		fix("check the cable, and run ip link set %s up",
		    *port->interface ? port->interface : "INTERFACE");
	return false;
}

static bool is_link_local(const struct subnet *address)
{
	return address->base.address[0] == 0xfe && (address->base.address[1] & 0xc0) == 0x80;
}

static bool has_ip_address(const char *interface)
{
	struct ifaddrs *list = NULL;
	bool found = false;

	getifaddrs(&list);
	for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
		struct subnet address = { .bits = 128 };

		found |= entry->ifa_addr && strcmp(entry->ifa_name, interface) == 0 &&
			 endpoint_from_sockaddr(&address.base, entry->ifa_addr,
						sizeof(struct sockaddr_in6)) &&
			 !is_link_local(&address);
	}
	freeifaddrs(list);
	return found;
}

/* On RoCE each IP address of the interface, and of the VLANs and bonds above it, is a GID. */
static bool check_gids(const char *subject, const struct port *port, int table_length)
{
	struct message list = { 0 }, unused = { 0 };
	char text[ATTRIBUTE_SIZE];
	size_t count = 0, routable = 0;

	for (int i = 0; i < table_length; i++) {
		struct subnet gid;

		attribute_read(text, PORT_FOLDER "/gids/%d", PORT_OF(port), i);
		if (!subnet_parse(&gid, text, &unused) || !text[strspn(text, "0:")] ||
		    strcmp(text, "fe80:0000:0000:0000:0000:0000:0000:0000") == 0)
			continue;
		attribute_read(text, PORT_FOLDER "/gid_attrs/types/%d", PORT_OF(port), i);
		routable += !is_link_local(&gid) && strstr(text, "RoCE");
		if (count++ >= MAX_GIDS_SHOWN)
			continue;
		message_add(&list, "%s", count > 1 ? ", " : "");
		subnet_format(&gid, &list);
		if (*text)
			message_add(&list, " (%s)", text);
	}
	if (count > MAX_GIDS_SHOWN)
		message_add(&list, " and %zu more", count - MAX_GIDS_SHOWN);
	if (routable || has_ip_address(port->interface)) {
		finding(VERDICT_OK, subject, "GIDs: %s", list.text);
		return true;
	}
	finding(VERDICT_NOTE, subject, "no IP address, by which Shunt finds a port; GIDs: %s",
		list.text);
	fix("ip address add ADDRESS/BITS dev %s",
	    *port->interface ? port->interface : "INTERFACE, after modprobe ib_ipoib on InfiniBand");
	return false;
}

static void check_mtu(const char *subject, const struct port *port,
		      const struct ibv_port_attr *attributes)
{
	const unsigned int active = 128U << attributes->active_mtu;
	const unsigned int most = 128U << attributes->max_mtu;

	if (active >= most || attributes->link_layer != IBV_LINK_LAYER_ETHERNET) {
		finding(VERDICT_OK, subject, "MTU %u", active);
		return;
	}
	finding(VERDICT_NOTE, subject, "MTU %u, of a possible %u; large sends take more packets",
		active, most);
	fix("ip link set %s mtu 4200, on both hosts, if the switches allow it", port->interface);
}

static bool check_port(const struct port *port)
{
	char *subject = cli_format("%s/%u", PORT_OF(port));
	struct abilities abilities;
	const bool usable = check_verbs_node(subject, port) &&
			    query_port(subject, port, &abilities) &&
			    check_abilities(subject, &abilities) &&
			    check_state(subject, port, &abilities.port) &&
			    check_gids(subject, port, abilities.port.gid_tbl_len);

	if (usable)
		check_mtu(subject, port, &abilities.port);
	free(subject);
	return usable;
}

static bool may_lock_freely(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };
	char map[ATTRIBUTE_SIZE];

	/* The capability counts only in the first user namespace, which maps every id. */
	return !sys_call(SYS_capget, &header, sets) &&
	       sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK) &&
	       (!*attribute_read(map, "/proc/self/uid_map") || strstr(map, " 4294967295"));
}

static bool check_memlock(void)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY || may_lock_freely()) {
		finding(VERDICT_OK, "memlock", "no limit%s",
			limit.rlim_cur == RLIM_INFINITY ? ""
							: " while the process has CAP_IPC_LOCK");
		return true;
	}
	if (limit.rlim_cur >= AMPLE_MEMLOCK) {
		finding(VERDICT_OK, "memlock", "%" PRIu64 " MiB", limit.rlim_cur / MIB);
		return true;
	}
	finding(limit.rlim_cur < SMALL_MEMLOCK ? fault : VERDICT_NOTE, "memlock",
		"%" PRIu64 " KiB; RDMA connections that do not fit stay on the kernel",
		limit.rlim_cur / KIB);
	fix("raise ulimit -l: memlock in /etc/security/limits.conf, or LimitMEMLOCK= in a unit");
	return limit.rlim_cur >= SMALL_MEMLOCK;
}

static bool check_peers(const struct config *values)
{
	enum reason reason;

	config = *values;
	reason = proof_prepare();
	if (reason) {
		finding(VERDICT_PROBLEM, "key", "%s", reason_cause(reason));
		fix("%s%s", reason_remedy(reason),
		    reason == REASON_NO_CRYPTO_LIBRARY ? " (Debian: libsodium23)" : "");
		return false;
	}
	if (!config_enables_rdma(values)) {
		finding(VERDICT_NOTE, "peers", "RDMA is not enabled");
		fix("set rdma.peers to the peers' subnets, or rdma.key_file, on both hosts");
	} else if (!values->rdma.key_file) {
		finding(VERDICT_NOTE, "peers",
			"without a key, every user on rdma.peers is trusted");
		fix("on shared hosts, run shunt keygen FILE and set rdma.key_file");
	} else {
		finding(VERDICT_OK, "peers", "those %s that prove the key",
			values->rdma.peers.count ? "in rdma.peers"
						 : "on directly connected subnets");
	}
	return true;
}

static bool check_ports(const struct port *ports, size_t count)
{
	const char *chosen = cli_settings.values.rdma.device;
	bool ready, has_device = false, has_usable_port = false;

	if (!check_libraries())
		return false;
	ready = check_node("permissions", "rdma_cm", "rdma_ucm");
	for (size_t i = 0; i < count; i++) {
		if (!chosen || strcmp(chosen, ports[i].device) == 0) {
			has_device = true;
			has_usable_port |= check_port(&ports[i]);
		}
	}
	if (has_usable_port && ready) {
		finding(VERDICT_OK, "permissions", "this user can open the devices");
	} else if (!has_device) {
		finding(fault, "devices", "rdma.device is %s, which this host does not have",
			chosen);
		fix("name one of those that rdma link lists, such as %s, or none", ports[0].device);
	} else if (!has_usable_port) {
		finding(fault, "devices", "no port is usable, for the reasons above");
	}
	ready &= check_memlock();
	if (cli_settings.values.valid)
		ready &= check_peers(&cli_settings.values);
	return ready && has_usable_port;
}

bool doctor_check_rdma(void)
{
	struct port *ports;
	const size_t count = ports_find(&ports);
	const bool wanted = config_enables_rdma(&cli_settings.values);
	bool ready;

	fault = wanted ? VERDICT_PROBLEM : VERDICT_NOTE;
	if (!count) {
		finding(fault, "devices", "this host has no RDMA device");
		fix("load the NIC's RDMA driver; to try it without one: rdma link add rxe0 type "
		    "rxe netdev eth0");
	}
	ready = count && check_ports(ports, count);
	free(ports);
	return ready;
}
#else
bool doctor_check_rdma(void)
{
	finding(config_enables_rdma(&cli_settings.values) ? VERDICT_PROBLEM : VERDICT_NOTE,
		"devices", "this build has no RDMA");
	fix("build it again without --without-rdma");
	return false;
}
#endif

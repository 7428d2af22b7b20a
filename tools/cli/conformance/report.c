#include "report.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <inttypes.h>
#include <libgen.h>
#include <link.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include "../abilities.h"
#include "../cli.h"
#include "../output.h"
#include "build-config.h"
#include "config/value.h"

#define FORMAT_VERSION 1
/* More than any port has. */
#define FACTS_PER_PORT 24

static __attribute__((format(printf, 5, 6))) void
add(struct host *host, size_t port, bool is_number, const char *name, const char *format, ...)
{
	struct fact *fact = &host->facts[host->fact_count++];
	va_list arguments;

	*fact = (struct fact){ .port = (uint8_t)port, .is_number = is_number };
	snprintf(fact->name, sizeof(fact->name), "%s", name);
	va_start(arguments, format);
	vsnprintf(fact->value, sizeof(fact->value), format, arguments);
	va_end(arguments);
}

static void add_text(struct host *host, size_t port, const char *name, const char *text)
{
	add(host, port, false, name, "%s", text);
}

static void add_number(struct host *host, size_t port, const char *name, uint64_t number)
{
	add(host, port, true, name, "%" PRIu64, number);
}

/* The last part of the name that a link leads to. */
static void add_target(struct host *host, size_t port, const char *name, const char *path)
{
	char *target = realpath(path, NULL);

	add_text(host, port, name, target ? basename(target) : "");
	free(target);
}

static void add_limits(struct host *host, size_t number, const struct port *port)
{
#ifdef HAVE_RDMA
	struct abilities abilities;

	if (abilities_find(&abilities, port))
		return;
	add_number(host, number, "vendor_id", abilities.device.vendor_id);
	add_number(host, number, "part_id", abilities.device.vendor_part_id);
	add_number(host, number, "mtu", 128U << abilities.port.active_mtu);
	add_number(host, number, "max_qp", (uint64_t)abilities.device.max_qp);
	add_number(host, number, "max_qp_wr", (uint64_t)abilities.device.max_qp_wr);
	add_number(host, number, "max_cqe", (uint64_t)abilities.device.max_cqe);
	add_number(host, number, "max_mr", (uint64_t)abilities.device.max_mr);
	add_number(host, number, "max_mcast_grp", (uint64_t)abilities.device.max_mcast_grp);
	add_number(host, number, "local_ca_ack_delay", abilities.device.local_ca_ack_delay);
	add_text(host, number, "rc", abilities.has_rc ? "yes" : "no");
	add_text(host, number, "ud", abilities.has_ud ? "yes" : "no");
	add_text(host, number, "multicast", abilities.can_attach ? "yes" : "no");
	host->abilities |= (abilities.has_ud ? ABILITY_UD : 0) |
			   (abilities.can_attach ? ABILITY_MULTICAST : 0);
#else
	(void)host, (void)number, (void)port;
#endif
}

static void add_port(struct host *host, size_t number, const struct port *port)
{
	static const char *const of_port[] = { "state", "link_layer", "rate" };
	char text[ATTRIBUTE_SIZE];
	char *driver = cli_format(DEVICES_FOLDER "/%s/device/driver", port->device);

	add_text(host, number, "device", port->device);
	add_number(host, number, "port", port->number);
	add_target(host, number, "driver", driver);
	free(driver);
	add_text(host, number, "firmware",
		 attribute_read(text, DEVICES_FOLDER "/%s/fw_ver", port->device));
	add_text(host, number, "board",
		 attribute_read(text, DEVICES_FOLDER "/%s/board_id", port->device));
	for (size_t i = 0; i < ARRAY_SIZE(of_port); i++)
		add_text(host, number, of_port[i],
			 attribute_read(text, PORT_FOLDER "/%s", PORT_OF(port), of_port[i]));
	add_limits(host, number, port);
}

/* A setting that is text may name a file or a network. */
static void add_settings(struct host *host)
{
	for (size_t i = 0; i < config_options.count; i++) {
		const struct option_spec *option = &config_options.rows[i];
		struct message buffer;

		if (!strncmp(option->name, "rdma.", 5) && option->kind != OPTION_FILE &&
		    option->kind != OPTION_SUBNETS && value_count(option, &cli_settings.values))
			add_text(host, 0, option->name,
				 value_item(option, &cli_settings.values, 0, &buffer));
	}
	add_text(host, 0, "key", cli_settings.values.rdma.key_file ? "set" : "none");
}

void host_describe(struct host *host)
{
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
	struct rlimit memlock = { 0 };
	struct link_map *map = NULL;
	struct utsname system;
	struct port *ports;
	const size_t count = ports_find(&ports);

	uname(&system);
	getrlimit(RLIMIT_MEMLOCK, &memlock);
	add_text(host, 0, "shunt", PACKAGE_VERSION);
	add(host, 0, false, "kernel", "%s %s", system.release, system.machine);
	add_text(host, 0, "glibc", gnu_get_libc_version());
	if (verbs && !dlinfo(verbs, RTLD_DI_LINKMAP, &map))
		add_target(host, 0, "libibverbs", map->l_name);
	if (memlock.rlim_cur == RLIM_INFINITY)
		add_text(host, 0, "memlock", "");
	else
		add_number(host, 0, "memlock", memlock.rlim_cur);
	add_settings(host);
	for (size_t i = 0, number = 1; i < count && host->fact_count + FACTS_PER_PORT <= MAX_FACTS;
	     i++)
		if (!cli_settings.values.rdma.device ||
		    !strcmp(cli_settings.values.rdma.device, ports[i].device))
			add_port(host, number++, &ports[i]);
	free(ports);
}

void host_tidy(struct host *host)
{
	host->fact_count = (uint8_t)min_u64(host->fact_count, MAX_FACTS);
	for (struct fact *fact = host->facts; fact < host->facts + host->fact_count; fact++)
		fact->name[sizeof(fact->name) - 1] = fact->value[sizeof(fact->value) - 1] = '\0';
}

/* An empty text is null. */
static void print_facts(const struct host *host, size_t port, const char *indent)
{
	const char *separator = "";

	for (const struct fact *fact = host->facts; fact < host->facts + host->fact_count; fact++) {
		if (fact->port != port)
			continue;
		printf("%s\n%s", separator, indent);
		print_json_string(fact->name);
		fputs(": ", stdout);
		if (fact->is_number)
			printf("%llu", strtoull(fact->value, NULL, 10));
		else if (*fact->value)
			print_json_string(fact->value);
		else
			fputs("null", stdout);
		separator = ",";
	}
	fputs(port ? "" : separator, stdout);
}

static void print_host(const char *role, const struct host *host)
{
	const size_t ports = host->fact_count ? host->facts[host->fact_count - 1].port : 0;

	printf("  \"%s\": {", role);
	print_facts(host, 0, "    ");
	fputs("\n    \"ports\": [", stdout);
	for (size_t port = 1; port <= ports; port++) {
		fputs(port > 1 ? ", {" : "{", stdout);
		print_facts(host, port, "      ");
		fputs("\n    }", stdout);
	}
	fputs("]\n  },\n", stdout);
}

void report_print(const struct report *report)
{
	static const char *const verdicts[] = { "pass", "fail", "unsupported", "fail" };

	printf("{\n  \"format\": %d,\n", FORMAT_VERSION);
	print_host("client", &report->client);
	print_host("listener", &report->listener);
	fputs("  \"checks\": [", stdout);
	for (size_t i = 0; i < report->check_count; i++) {
		const struct verdict_line *line = &report->checks[i];

		printf("%s\n    {\"name\": \"%s\", \"verdict\": \"%s\", \"detail\": ", i ? "," : "",
		       line->name, verdicts[line->outcome.result]);
		print_json_string(line->outcome.text);
		putchar('}');
	}
	fputs("\n  ]\n}\n", stdout);
}

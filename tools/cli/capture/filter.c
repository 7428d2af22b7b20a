/* libpcap is opened by name, since one binary serves systems on which its soname differs. */
#include "filter.h"

#include <dlfcn.h>
#include <sys/time.h>

#include "../cli.h"

#define DLT_EN10MB 1
#define PCAP_NETMASK_UNKNOWN UINT32_MAX
#define ANY_SIZE 262144

struct bpf_program {
	unsigned int count;
	void *instructions;
};

struct pcap_pkthdr {
	struct timeval time;
	uint32_t size, length;
};

struct filter {
	struct bpf_program program;
	int (*run)(const struct bpf_program *program, const struct pcap_pkthdr *header,
		   const uint8_t *packet);
};

static void *find(const char *name)
{
	static const char *const sonames[] = { "libpcap.so.0.8", "libpcap.so.1" };
	void *library = NULL, *function;

	for (size_t i = 0; !library && i < ARRAY_SIZE(sonames); i++)
		library = dlopen(sonames[i], RTLD_NOW);
	function = library ? dlsym(library, name) : NULL;
	if (!function)
		cli_fail(EXIT_PROBLEM, "--filter needs libpcap: %s", dlerror());
	return function;
}

struct filter *filter_compile(const char *expression)
{
	static struct filter filter;
	void *(*open_dead)(int link_type, int snap_length);
	int (*compile)(void *pcap, struct bpf_program *program, const char *text, int optimises,
		       uint32_t netmask);
	const char *(*last_error)(void *pcap);
	void (*close_dead)(void *pcap);
	void *pcap;

	*(void **)&open_dead = find("pcap_open_dead");
	*(void **)&compile = find("pcap_compile");
	*(void **)&last_error = find("pcap_geterr");
	*(void **)&close_dead = find("pcap_close");
	*(void **)&filter.run = find("pcap_offline_filter");
	pcap = open_dead(DLT_EN10MB, ANY_SIZE);
	if (!pcap)
		cli_fail(EXIT_PROBLEM, "out of memory");
	if (compile(pcap, &filter.program, expression, true, PCAP_NETMASK_UNKNOWN))
		cli_usage_error("--filter: %s", last_error(pcap));
	close_dead(pcap);
	return &filter;
}

bool filter_accepts(const struct filter *filter, const uint8_t *packet, size_t size, size_t length)
{
	const struct pcap_pkthdr header = { .size = (uint32_t)size, .length = (uint32_t)length };

	return filter->run(&filter->program, &header, packet);
}

#include <inttypes.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/sys.h"
#include "harness/harness.h"

const volatile long kernel_call_zero;

long kernel_call6(long number, long a, long b, long c, long d, long e, long f)
{
	return sys_call6(number, a, b, c, d, e, f);
}

struct shunt_status status_of(int fd)
{
	struct shunt_status status;

	MUST(shunt_query(fd, &status));
	return status;
}

bool status_is_fast(int fd)
{
	const struct shunt_status status = status_of(fd);

	return status.send_path == test_path() && status.receive_path == test_path();
}

void status_check_reason(int fd, const char *reason)
{
	const struct shunt_status status = status_of(fd);
	const char *expected = test_has_shunt() ? reason : "not_loaded";

	/* In the polled run Shunt is loaded, and has reasons of its own. */
	if (strcmp(status.reason, expected) != 0 && test_has_shunt() == !!shunt_is_loaded())
		CASE_FAIL("the reason is '%s', not '%s'", status.reason, expected);
	CHECK_EQ(status.send_path, SHUNT_PATH_KERNEL);
	CHECK_EQ(status.receive_path, SHUNT_PATH_KERNEL);
}

void status_check_reason_is_not(int fd, const char *reason)
{
	struct shunt_status status;

	if (!shunt_query(fd, &status) && strcmp(status.reason, reason) == 0)
		CASE_FAIL("the reason is '%s'", reason);
}

struct traffic traffic_of(int fd)
{
	struct shunt_status status;
	struct tcp_info info = { 0 };

	/* A socket that Shunt does not serve has no fast bytes, which is what this leaves. */
	shunt_query(fd, &status);
	CHECK_EQ(sys_call6(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, (long)&info,
			   (long)&(socklen_t){ sizeof(info) }, 0),
		 0);
	return (struct traffic){
		.kernel_sent =
			info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes,
		.kernel_received = info.tcpi_bytes_received,
		.fast_sent = status.fast_bytes_sent,
		.fast_received = status.fast_bytes_received,
	};
}

static void check_split(int fd, uint64_t kernel, uint64_t fast)
{
	const uint64_t right = test_has_shunt() ? fast : kernel;
	const uint64_t wrong = test_has_shunt() ? kernel : fast;

	if (wrong || !right)
		CASE_FAIL("wrong path: %" PRIu64 " bytes on the kernel and %" PRIu64
			  " fast; the reason is now '%s'",
			  kernel, fast, status_of(fd).reason);
}

void traffic_check_sent(int fd, const struct traffic *before, uint64_t size)
{
	const struct traffic now = traffic_of(fd);
	const uint64_t kernel = now.kernel_sent - before->kernel_sent;
	const uint64_t fast = now.fast_sent - before->fast_sent;

	check_split(fd, kernel, fast);
	CHECK_EQ(kernel + fast, size);
}

void traffic_check_path(int fd, const struct traffic *before)
{
	const struct traffic now = traffic_of(fd);

	check_split(fd,
		    now.kernel_sent - before->kernel_sent + now.kernel_received -
			    before->kernel_received,
		    now.fast_sent - before->fast_sent + now.fast_received - before->fast_received);
}

/* Visits each page that exists, once for each file although both ends may map it. */
static void visit_ring_pages(void (*visit)(const char *page, size_t size, void *context),
			     void *context)
{
	const size_t page = (size_t)getpagesize();
	FILE *maps = fopen("/proc/self/maps", "re");
	unsigned long inodes[256];
	size_t count = 0;
	char line[512];

	CHECK(maps);
	while (fgets(line, sizeof(line), maps)) {
		char *start, *end, inode[32];
		size_t known = 0;

		if (!strstr(line, "memfd:shunt-link"))
			continue;
		CHECK_EQ(sscanf(line, "%p-%p %*s %*s %*s %31s", (void **)&start, (void **)&end,
				inode),
			 3);
		CHECK(count < sizeof(inodes) / sizeof(inodes[0]));
		inodes[count] = strtoul(inode, NULL, 10);
		while (inodes[known] != inodes[count])
			known++;
		if (known < count)
			continue;
		count++;
		for (; start < end; start += page) {
			unsigned char exists = 0;

			MUST(mincore(start, page, &exists));
			if (exists & 1)
				visit(start, page, context);
		}
	}
	fclose(maps);
}

static void add_page(const char *page, size_t size, void *total)
{
	(void)page;
	*(size_t *)total += size;
}

size_t rings_resident(void)
{
	size_t total = 0;

	visit_ring_pages(add_page, &total);
	return total;
}

static void search_page(const char *page, size_t size, void *context)
{
	const char **text = context;

	if (*text && memmem(page, size, *text, strlen(*text)))
		*text = NULL;
}

bool rings_contain(const char *text)
{
	visit_ring_pages(search_page, (void *)&text);
	return !text;
}

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/harness.h"

enum shunt_path test_path(void)
{
	const char *name = getenv("SHUNT_TEST_PATH");

	if (!name || !strcmp(name, "kernel"))
		return SHUNT_PATH_KERNEL;
	if (!strcmp(name, "shm"))
		return SHUNT_PATH_SHM;
	if (!strcmp(name, "rdma"))
		return SHUNT_PATH_RDMA;
	CASE_FAIL("SHUNT_TEST_PATH is '%s', not kernel, shm or rdma", name);
}

bool test_has_shunt(void)
{
	return test_path() != SHUNT_PATH_KERNEL;
}

bool test_has_soft_iwarp(void)
{
	return !access("/sys/module/siw", F_OK);
}

size_t test_scaled(size_t amount)
{
	const unsigned long slowdown = test_number("SHUNT_TEST_SLOWDOWN", 1);

	return slowdown ? (amount + slowdown - 1) / slowdown + !amount : amount;
}

unsigned long test_number(const char *variable, unsigned long fallback)
{
	const char *text = getenv(variable);
	const int saved_errno = errno;
	unsigned long number;
	char *end;

	if (!text || !*text)
		return fallback;
	errno = 0;
	number = strtoul(text, &end, 10);
	if (*end || errno || *text == '-')
		CASE_FAIL("%s is '%s', not a number", variable, text);
	errno = saved_errno;
	return number;
}

const char *test_file(const char *name)
{
	static char path[PATH_MAX];
	const int length = MUST(readlink("/proc/self/exe", path, sizeof(path) - 1));
	char *tail;

	path[length] = '\0';
	tail = strrchr(path, '/');
	CHECK(tail);
	snprintf(tail, sizeof(path) - (size_t)(tail - path), "/%s", name);
	return path;
}

bool test_is_sanitized(void)
{
	return dlsym(RTLD_DEFAULT, "__sanitizer_print_stack_trace") != NULL;
}

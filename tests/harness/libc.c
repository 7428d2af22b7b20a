#include <gnu/libc-version.h>
#include <link.h>
#include <stdlib.h>

#include "harness/harness.h"

void *libc_require(const char *function)
{
	void *const found = dlsym(RTLD_DEFAULT, function);

	CHECK(found || !test_has_shunt());
	if (!found)
		case_skip("this glibc lacks the function");
	return found;
}

static int check_object(struct dl_phdr_info *object, size_t size, void *count)
{
	static const char *const names[] = { "ld-linux", "libc.so",    "libm.so",      "libdl.so",
					     "librt.so", "libutil.so", "libpthread.so" };
	const char *folder = getenv("SHUNT_TEST_LIBC_FOLDER"), *path = object->dlpi_name;

	(void)size;
	CHECK(folder);
	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++) {
		if (strncmp(basename(path), names[i], strlen(names[i])) != 0)
			continue;
		if (strncmp(path, folder, strlen(folder)) != 0)
			CASE_FAIL("%s is not from %s", path, folder);
		*(int *)count += i < 2;
	}
	return 0;
}

void libc_check(void)
{
	const char *version = getenv("SHUNT_TEST_LIBC");
	int loader_and_libc = 0;

	if (!version)
		return;
	if (strcmp(gnu_get_libc_version(), version) != 0)
		CASE_FAIL("this is glibc %s, not %s", gnu_get_libc_version(), version);
	dl_iterate_phdr(check_object, &loader_and_libc);
	CHECK_EQ(loader_and_libc, 2);
}

#include "config/libconfig.h"

#include <dlfcn.h>
#include <string.h>

/* Newest first, with the offset of error_text in config_t, which release 1.7 moved. */
static const struct {
	const char *soname;
	size_t error_offset;
} releases[] = { { "libconfig.so.15", 48 }, { "libconfig.so.11", 48 }, { "libconfig.so.9", 32 } };

/*
 * In a namespace of its own, it sees neither the application's symbols (config_init is a common
 * name) nor its allocator, and the application does not see it.
 */
bool libconfig_open(struct libconfig *library)
{
	void *handle = NULL;

	for (size_t i = 0; !handle && i < ARRAY_SIZE(releases); i++) {
		handle = dlmopen(LM_ID_NEWLM, releases[i].soname, RTLD_LAZY | RTLD_LOCAL);
		library->error_offset = releases[i].error_offset;
	}
	library->handle = handle;
	if (!handle)
		return false;
	*(void **)&library->init = dlsym(handle, "config_init");
	*(void **)&library->read_string = dlsym(handle, "config_read_string");
	*(void **)&library->destroy = dlsym(handle, "config_destroy");
	*(void **)&library->get_elem = dlsym(handle, "config_setting_get_elem");
	*(void **)&library->get_string = dlsym(handle, "config_setting_get_string");
	return library->init && library->read_string && library->destroy && library->get_elem &&
	       library->get_string;
}

void libconfig_close(struct libconfig *library)
{
	if (library->handle)
		dlclose(library->handle);
}

struct libconfig_error libconfig_last_error(const struct libconfig *library,
					    const union libconfig_tree *tree)
{
	struct libconfig_error error;

	memcpy(&error, tree->bytes + library->error_offset, sizeof(error));
	return error;
}

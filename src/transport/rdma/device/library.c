#include "transport/rdma/device/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/at_fork.h"
#include "base/fd_thread.h"
#include "base/lines.h"
#include "base/log.h"
#include "base/sys.h"
#include "transport/rdma/device/detours.h"

#define VERBS_LIBRARY "libibverbs.so.1"
#define CM_LIBRARY "librdmacm.so.1"

struct loading {
	bool succeeded;
	const char *error;
};

struct verbs_calls verbs;
struct cm_calls cm;

/* libibverbs stays loaded for good: its providers point into it. */
static void *verbs_handle, *cm_handle;
static bool verbs_shared, cm_shared;

static bool is_loaded(const char *name)
{
	void *handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);

	if (handle)
		dlclose(handle);
	return handle != NULL;
}

static bool find_call(void *handle, const char *name, void *slot)
{
	void *address = dlsym(handle, name);

	memcpy(slot, &address, sizeof(address));
	return address != NULL;
}

/* Before Linux 5.12 a fork would otherwise take pinned queue pages away from the parent. */
static void prepare_for_fork(void *handle)
{
	/* From rdma-core 35 on. It gives IBV_FORK_DISABLED, which is 0, if the call is needed. */
	int (*status)(void);
	__typeof__(ibv_fork_init) *initialize;

	if (find_call(handle, "ibv_is_fork_initialized", &status) && status())
		return;
	if (find_call(handle, "ibv_fork_init", &initialize))
		initialize();
}

static bool load_verbs(void)
{
	void *handle;
	bool found;

	verbs_shared = is_loaded(VERBS_LIBRARY);
	handle = dlopen(VERBS_LIBRARY, RTLD_NOW);
	found = handle != NULL;
#define X(name) found = found && find_call(handle, "ibv_" #name, &verbs.name);
	VERBS_CALLS(X)
#undef X
	if (found) {
		prepare_for_fork(handle);
		verbs_handle = handle;
	}
	return found;
}

static bool load_cm(void)
{
	bool found;

	cm_shared = !library_unload();
	cm_handle = dlopen(CM_LIBRARY, RTLD_NOW);
	found = cm_handle != NULL;
#define X(name) found = found && find_call(cm_handle, "rdma_" #name, &cm.name);
	CM_CALLS(X)
#undef X
	return found;
}

static void load(void *argument)
{
	struct loading *loading = argument;

	loading->succeeded = (verbs_handle || load_verbs()) && load_cm();
	loading->error = dlerror();
}

bool library_load(void)
{
	struct loading loading;

	fd_thread_run(load, &loading);
	if (loading.succeeded)
		detours_install();
	else
		log_info("cannot load rdma-core: %s", loading.error);
	return loading.succeeded;
}

/* Even asking for a library that is not loaded opens its file. */
static void unload(void *gone)
{
	if (cm_handle)
		dlclose(cm_handle);
	cm_handle = NULL;
	*(bool *)gone = !is_loaded(CM_LIBRARY);
}

bool library_unload(void)
{
	bool gone;

	fd_thread_run(unload, &gone);
	return gone;
}

bool library_is_shared(void)
{
	return cm_shared;
}

static void unmap_if_device(const char *line, void *unused)
{
	uintptr_t start, end;
	char *rest;

	(void)unused;
	if (!strstr(line, " /dev/infiniband/uverbs"))
		return;
	start = strtoul(line, &rest, 16);
	end = strtoul(rest + 1, NULL, 16);
	sys_call(SYS_munmap, start, end - start);
}

static void reset_in_child(void)
{
	/* An application that uses verbs itself may own some of the mappings. */
	if (cm_handle && !verbs_shared)
		lines_visit("/proc/self/maps", unmap_if_device, NULL);
}
AT_FORK(reset_in_child);

#include "tracee.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "../cli.h"

/* The library's data is far smaller, and anything can have its name. */
#define MAX_DATA_SIZE (4 * MIB)

static int search(struct tracee *tracee, uint64_t start, uint64_t end)
{
	const size_t room = min_u64(end - start, MAX_DATA_SIZE);
	uint8_t *data = cli_allocate(room, 1);
	const ssize_t size = pread(tracee->fd, data, room, (off_t)start);
	int error = -EPROTO;

	for (size_t at = 0; error && (ssize_t)(at + sizeof(struct capture_switch)) <= size;
	     at += alignof(struct capture_switch)) {
		struct capture_switch copy;

		memcpy(&copy, data + at, sizeof(copy));
		tracee->address = (off_t)(start + at);
		if (!memcmp(copy.magic, CAPTURE_SWITCH_MAGIC, sizeof(copy.magic)) &&
		    copy.version == CAPTURE_SWITCH_VERSION)
			error = 0;
	}
	free(data);
	return error;
}

static int error_of_open(void)
{
	return errno == ENOENT ? -ESRCH : errno == EPERM ? -EACCES : -errno;
}

int tracee_open(struct tracee *tracee, int pid)
{
	char path[32], *line = NULL;
	int error = -ENODATA;
	size_t size = 0;
	FILE *maps;

	/* Before the map, so that an exec in between leaves this descriptor with no memory. */
	snprintf(path, sizeof(path), "/proc/%d/mem", pid);
	tracee->fd = open(path, O_RDWR | O_CLOEXEC);
	if (tracee->fd < 0)
		return error_of_open();
	snprintf(path, sizeof(path), "/proc/%d/maps", pid);
	maps = fopen(path, "re");
	if (!maps)
		error = error_of_open();
	while (maps && error && getline(&line, &size, maps) > 0) {
		char *rest;
		const uint64_t start = strtoull(line, &rest, 16),
			       end = strtoull(rest + 1, &rest, 16);

		if (!strncmp(rest, " rw-p", strlen(" rw-p")) && strstr(rest, "/" LIBRARY_NAME))
			error = search(tracee, start, end);
	}
	free(line);
	if (maps)
		fclose(maps);
	if (error)
		tracee_close(tracee);
	return error;
}

bool tracee_read(const struct tracee *tracee, struct capture_switch *copy)
{
	return pread(tracee->fd, copy, sizeof(*copy), tracee->address) == sizeof(*copy);
}

bool tracee_switch_on(const struct tracee *tracee, const struct capture_request *request)
{
	return pwrite(tracee->fd, request, sizeof(*request),
		      tracee->address + (off_t)offsetof(struct capture_switch, request)) > 0 &&
	       pwrite(tracee->fd, &(bool){ true }, sizeof(bool),
		      tracee->address + (off_t)offsetof(struct capture_switch, is_live)) > 0;
}

void tracee_close(struct tracee *tracee)
{
	if (tracee->fd >= 0)
		close(tracee->fd);
	tracee->fd = -1;
}

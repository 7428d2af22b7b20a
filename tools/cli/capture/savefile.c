#include "savefile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cli.h"

#define BUFFER_SIZE (512 * KIB)

volatile sig_atomic_t savefile_is_ending, savefile_has_stalled;

static bool is_stdout(const struct savefile *file)
{
	return !strcmp(file->name, "-");
}

static void fail(struct savefile *file, const char *cause)
{
	cli_warn("cannot write %s: %s", is_stdout(file) ? "the output" : file->path, cause);
	file->has_ended = file->has_failed = true;
}

/* The number goes before the suffix, by which Wireshark knows the file. */
static char *numbered(const char *name, uint32_t number)
{
	const char *base = basename(name), *dot = strrchr(base, '.');
	const char *suffix = dot && dot != base ? dot : strchr(base, '\0');

	return cli_format("%.*s-%05u%s", (int)(suffix - name), name, number, suffix);
}

/* A series goes on after the files of an earlier run. */
static int create_next(struct savefile *file)
{
	int fd;

	do {
		free(file->path);
		file->path = numbered(file->name, ++file->number);
		fd = open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	} while (fd < 0 && errno == EEXIST);
	return fd;
}

static int create_only(struct savefile *file)
{
	struct stat status;
	int fd;

	file->path = cli_format("%s", file->name);
	if (is_stdout(file))
		return STDOUT_FILENO;
	/* Not emptied, since another user may have the old file open. */
	if (!lstat(file->path, &status) && S_ISREG(status.st_mode) && unlink(file->path))
		return -1;
	fd = open(file->path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
	if (fd >= 0 && !fstat(fd, &status) && S_ISREG(status.st_mode) && fchmod(fd, 0600)) {
		close(fd);
		return errno = EPERM, -1;
	}
	return fd;
}

static void close_file(struct savefile *file, bool syncs)
{
	savefile_flush(file);
	if (file->fd < 0)
		return;
	if (((syncs && fsync(file->fd)) || (!is_stdout(file) && close(file->fd))) &&
	    !file->has_ended)
		fail(file, strerror(errno));
	file->fd = -1;
}

static void drop_oldest(struct savefile *file)
{
	*APPEND(file->earlier, file->earlier_count) = cli_format("%s", file->path);
	if (file->earlier_count <= file->keep)
		return;
	unlink(file->earlier[0]);
	free(file->earlier[0]);
	memmove(file->earlier, file->earlier + 1, --file->earlier_count * sizeof(*file->earlier));
}

void savefile_next(struct savefile *file)
{
	if (file->buffer)
		close_file(file, false);
	else
		file->buffer = cli_allocate(1, BUFFER_SIZE);
	file->size = 0;
	if (file->has_ended)
		return;
	file->fd = file->is_series ? create_next(file) : create_only(file);
	if (file->fd < 0)
		fail(file, strerror(errno));
	else if (file->keep)
		drop_oldest(file);
}

uint8_t *savefile_add(struct savefile *file, size_t size)
{
	if (file->buffered + size > BUFFER_SIZE)
		savefile_flush(file);
	file->buffered += size;
	file->size += size;
	return file->buffer + file->buffered - size;
}

static void cut_to_whole_blocks(const struct savefile *file, size_t written)
{
	const off_t end = lseek(file->fd, 0, SEEK_CUR);
	size_t whole = 0;

	for (uint32_t length; whole < written; whole += length) {
		memcpy(&length, file->buffer + whole + sizeof(uint32_t), sizeof(length));
		if (whole + length > written)
			break;
	}
	if (end >= 0 && whole < written && ftruncate(file->fd, end - (off_t)(written - whole)))
		cli_warn("%s ends within a packet", file->path);
}

void savefile_flush(struct savefile *file)
{
	for (size_t done = 0; done < file->buffered && !file->has_ended;) {
		ssize_t size;

		savefile_has_stalled = false;
		if (savefile_is_ending)
			alarm(SAVEFILE_PATIENCE_SECONDS);
		size = write(file->fd, file->buffer + done, file->buffered - done);
		if (size >= 0) {
			done += (size_t)size;
		} else if (errno == EPIPE) {
			file->has_ended = true;
		} else if (errno != EINTR || savefile_has_stalled) {
			fail(file, errno == EINTR ? "its reader takes nothing" : strerror(errno));
			cut_to_whole_blocks(file, done);
		}
	}
	file->buffered = 0;
}

void savefile_close(struct savefile *file, bool syncs)
{
	close_file(file, syncs);
	while (file->earlier_count)
		free(file->earlier[--file->earlier_count]);
	free(file->earlier);
	free(file->path);
	free(file->buffer);
}

#include "savefile.h"

#include <dirent.h>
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

/* The number goes before it, since Wireshark knows the file by it. */
static const char *suffix_of(const char *name)
{
	const char *base = basename(name), *dot = strrchr(base, '.');

	return dot && dot != base ? dot : strchr(base, '\0');
}

/* From malloc. */
static char *folder_of(const char *name)
{
	return cli_format("%.*s.", (int)(basename(name) - name), name);
}

/* So that a series goes on after the files of an earlier run, of which the first may be gone. */
static uint32_t highest_number(const char *name)
{
	const char *base = basename(name), *suffix = suffix_of(name);
	const size_t stem = (size_t)(suffix - base);
	char *path = folder_of(name), *rest;
	DIR *folder = opendir(path);
	uint64_t highest = 0;

	for (const struct dirent *entry; folder && (entry = readdir(folder));) {
		if (!strncmp(entry->d_name, base, stem) && entry->d_name[stem] == '-') {
			const uint64_t number = strtoull(entry->d_name + stem + 1, &rest, 10);

			if (number < INT32_MAX && !strcmp(rest, suffix))
				highest = max_u64(highest, number);
		}
	}
	if (folder)
		closedir(folder);
	free(path);
	return (uint32_t)highest;
}

static int create_next(struct savefile *file)
{
	const char *suffix = suffix_of(file->name);
	int fd;

	if (!file->number)
		file->number = highest_number(file->name);
	do {
		free(file->path);
		file->path = cli_format("%.*s-%05u%s", (int)(suffix - file->name), file->name,
					++file->number, suffix);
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
	if (file->is_sole_copy)
		return open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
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

/* Its name must outlast a power failure too. */
static int sync_file(const struct savefile *file)
{
	char *path = folder_of(file->path);
	const int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	const int error = fsync(file->fd) || (folder >= 0 && fsync(folder)) ? errno : 0;

	if (folder >= 0)
		close(folder);
	free(path);
	return error;
}

static void close_file(struct savefile *file)
{
	int error;

	savefile_flush(file);
	if (file->fd < 0)
		return;
	error = file->is_sole_copy ? sync_file(file) : 0;
	if (!is_stdout(file) && close(file->fd))
		error = errno;
	if (error && !file->has_ended)
		fail(file, strerror(error));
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
		close_file(file);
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

void savefile_close(struct savefile *file)
{
	close_file(file);
	while (file->earlier_count)
		free(file->earlier[--file->earlier_count]);
	free(file->earlier);
	free(file->path);
	free(file->buffer);
}

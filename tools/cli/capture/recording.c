#include "recording.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cli.h"
#include "base/clock.h"
#include "reader.h"

struct segment {
	char *path;
	dev_t device;
	ino_t inode;
	uint64_t writer;
	uint32_t lane, number;
	uint64_t first_time, tail;
	const char *problem;
	bool is_in_use, is_converted;
	bool is_continued; /* its writer still runs */
};

/* A lane's files, of which one at a time is in memory. */
struct series {
	struct lane_reader reader;
	struct segment *next, *end, *loaded;
	struct capture_header header;
	uint8_t *buffer;
	bool is_cut_short;
};

static bool is_in_use(int fd)
{
	struct flock lock = { .l_type = F_WRLCK };

	return !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

/* A process may end between making a file and filling its header in. */
static bool is_blank(const struct capture_header *header)
{
	return !header->magic && !header->version && !header->tail;
}

static void look_into(struct segment *segment, int fd)
{
	struct {
		struct capture_header header;
		struct capture_record first;
	} start = { 0 };
	ssize_t size = pread(fd, &start, sizeof(start), 0);

	/* A writer locks its file before it fills the header in. */
	segment->is_in_use = is_blank(&start.header) || is_in_use(fd);
	if (size >= 0 && !segment->is_in_use)
		size = pread(fd, &start, sizeof(start), 0);
	if (size < 0) {
		segment->problem = strerror(errno);
		return;
	}
	segment->problem =
		is_blank(&start.header) ? NULL : header_check(&start.header, CAPTURE_MAX_FILE);
	segment->writer = start.header.writer;
	segment->lane = start.header.lane;
	segment->number = start.header.use.number;
	segment->tail = start.header.tail;
	segment->first_time = start.first.time;
}

static void add_file(struct recording *recording, char *path)
{
	struct segment *segment = APPEND(recording->segments, recording->count);
	const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	struct stat status = { 0 };

	segment->path = path;
	if (fd < 0 || fstat(fd, &status))
		segment->problem = strerror(errno);
	else if (!S_ISREG(status.st_mode))
		segment->problem = "it is no regular file";
	else
		look_into(segment, fd);
	segment->device = status.st_dev;
	segment->inode = status.st_ino;
	if (fd >= 0)
		close(fd);
}

static int has_suffix(const struct dirent *entry)
{
	const char *dot = strrchr(entry->d_name, '.');

	return dot && !strcmp(dot, CAPTURE_SUFFIX);
}

void recording_add(struct recording *recording, const char *path)
{
	struct dirent **entries = NULL;
	const int count = scandir(path, &entries, has_suffix, versionsort);

	if (count < 0 && errno != ENOTDIR)
		cli_fail(EXIT_PROBLEM, "cannot read %s: %s", path, strerror(errno));
	if (count < 0)
		add_file(recording, cli_format("%s", path));
	for (int i = 0; i < count; i++) {
		add_file(recording, cli_format("%s/%s", path, entries[i]->d_name));
		free(entries[i]);
	}
	free(entries);
}

bool recording_has(const struct recording *recording, const char *path)
{
	struct stat status;
	bool found = false;

	if (stat(path, &status))
		return false;
	for (size_t i = 0; i < recording->count; i++)
		found |= recording->segments[i].device == status.st_dev &&
			 recording->segments[i].inode == status.st_ino;
	return found;
}

static int compare_numbers(uint64_t a, uint64_t b)
{
	return (a > b) - (a < b);
}

static int compare_lanes(const struct segment *a, const struct segment *b)
{
	return a->writer != b->writer ? compare_numbers(a->writer, b->writer)
				      : compare_numbers(a->lane, b->lane);
}

/* Those that hold no records come last. */
static int compare_segments(const void *first, const void *second)
{
	const struct segment *a = first, *b = second;
	const int order = compare_numbers(a->problem || !a->number, b->problem || !b->number);

	if (order || compare_lanes(a, b))
		return order ? order : compare_lanes(a, b);
	/* Of two copies of a file, the later has more. */
	return a->number != b->number ? compare_numbers(a->number, b->number)
				      : compare_numbers(b->tail, a->tail);
}

/* Not mapped, since a file that shrinks would then raise SIGBUS. */
static const char *read_segment(struct series *series, const struct segment *segment)
{
	struct capture_header *header = &series->header;
	const int fd = open(segment->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	ssize_t size = fd < 0 ? -1 : read(fd, header, sizeof(*header));
	const char *problem = size < 0 ? strerror(errno)
			      : size < (ssize_t)sizeof(*header)
				      ? "it is cut short"
				      : header_check(header, CAPTURE_MAX_FILE);
	const size_t tail = problem ? 0 : min_u64(header->tail, header->size);

	series->buffer = cli_allocate(tail + 1, 1);
	size = problem ? 0 : read(fd, series->buffer, tail);
	if (size < 0)
		problem = strerror(errno);
	series->reader.data = series->buffer;
	series->reader.size = tail + 1;
	series->reader.head = 0;
	series->reader.tail = problem ? 0 : (uint64_t)size;
	series->reader.is_damaged = false;
	series->is_cut_short = series->reader.tail != header->tail;
	if (fd >= 0)
		close(fd);
	return problem;
}

static void finish_segment(struct converter *converter, struct series *series)
{
	const struct lane_reader *reader = &series->reader;
	struct segment *segment = series->loaded;

	segment->is_converted = !series->is_cut_short && !reader->is_damaged;
	if (!segment->is_converted)
		convert_warn(converter, "%s: it is %s after %zu bytes, and the rest is left out",
			     segment->path, series->is_cut_short ? "cut short" : "damaged",
			     (size_t)reader->head + sizeof(series->header));
	convert_note_loss(
		converter, reader->process,
		(struct capture_loss){ series->header.missed_calls, series->header.missed_bytes });
}

static bool load(struct converter *converter, struct lane_reader *reader)
{
	struct series *series = container_of(reader, struct series, reader);
	const char *problem;

	if (series->loaded)
		finish_segment(converter, series);
	free(series->buffer);
	series->buffer = NULL;
	series->loaded = NULL;
	if (series->next == series->end) {
		if (reader->process && !series->end[-1].is_continued) {
			convert_drop_process(converter, reader->process);
			reader->process = NULL;
		}
		return false;
	}
	problem = read_segment(series, series->next);
	if (problem) {
		convert_warn(converter, "%s: %s", series->next->path, problem);
	} else {
		series->loaded = series->next;
		if (!reader->process)
			reader->process = convert_hold_process(converter, &series->header,
							       series->header.pid);
		if (series->header.use.blind_reason[0])
			convert_note_blindness(converter, reader->process,
					       series->header.use.blind_reason,
					       CAPTURE_REASON_SIZE);
	}
	series->next++;
	return true;
}

/* Leaves each lane's usable files side by side at the start, and returns how many there are. */
static size_t sort_out(struct recording *recording, struct converter *converter)
{
	struct segment *segments = recording->segments;
	const struct segment *last = NULL;
	bool is_held_up = false;
	size_t kept = 0;

	if (recording->count)
		qsort(segments, recording->count, sizeof(*segments), compare_segments);
	for (size_t i = 0; i < recording->count; i++) {
		const struct segment segment = segments[i];
		const bool follows = last && !compare_lanes(last, &segment);

		if (segment.problem)
			convert_warn(converter, "%s: %s", segment.path, segment.problem);
		if (segment.problem || !segment.number) {
			segments[i].is_converted = !segment.problem && !segment.is_in_use;
			continue;
		}
		/* The same file may be named twice, or have been copied. */
		if (follows && last->number == segment.number)
			continue;
		is_held_up =
			(follows && is_held_up) || (segment.is_in_use && recording->only_finished);
		if (follows && segment.number - last->number > 1)
			convert_warn(converter, "missed: %u files before %s",
				     segment.number - last->number - 1, segment.path);
		last = &segments[i];
		if (is_held_up && kept && !compare_lanes(&segments[kept - 1], &segment))
			segments[kept - 1].is_continued = true;
		if (is_held_up)
			continue;
		segments[i] = segments[kept];
		segments[kept] = segment;
		segments[kept].is_continued = segment.is_in_use;
		last = &segments[kept++];
	}
	return kept;
}

void recording_convert(struct recording *recording, struct converter *converter)
{
	const size_t count = sort_out(recording, converter);
	struct series *lanes = cli_allocate(count + 1, sizeof(*lanes));
	struct lane_reader **readers = cli_allocate(count + 1, sizeof(struct lane_reader *));
	size_t lane_count = 0;

	for (struct segment *segment = recording->segments, *const end = segment + count;
	     segment < end; segment++) {
		if (!lane_count || compare_lanes(segment - 1, segment)) {
			lanes[lane_count] =
				(struct series){ .reader = { .time = segment->first_time,
							     .load = load },
						 .next = segment };
			readers[lane_count] = &lanes[lane_count].reader;
			lane_count++;
		}
		lanes[lane_count - 1].end = segment + 1;
	}
	readers_merge(converter, readers, lane_count, FOREVER);
	convert_finish(converter);
	/* Those that still run, and any that the output has not lasted for. */
	for (size_t i = 0; i < lane_count; i++) {
		if (lanes[i].reader.process)
			convert_drop_process(converter, lanes[i].reader.process);
		free(lanes[i].buffer);
	}
	free(readers);
	free(lanes);
}

bool recording_delete(const struct recording *recording)
{
	bool is_done = true;

	for (size_t i = 0; i < recording->count; i++) {
		const struct segment *segment = &recording->segments[i];

		if (segment->is_converted && unlink(segment->path) && errno != ENOENT) {
			cli_warn("cannot delete %s: %s", segment->path, strerror(errno));
			is_done = false;
		}
	}
	return is_done;
}

void recording_free(struct recording *recording)
{
	for (size_t i = 0; i < recording->count; i++)
		free(recording->segments[i].path);
	free(recording->segments);
}

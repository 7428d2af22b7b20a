/*
 * Files in capture.directory. They are written through a mapping, so the kernel has each record the
 * moment that it is made, whatever becomes of the process.
 */
#include <inttypes.h>
#include <stdio.h>
#include <sys/resource.h>

#include "base/kernel_compat.h"
#include "base/libc_compat.h"
#include "base/log.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/user_memory.h"
#include "capture/lane.h"
#include "config/config.h"
#include "reactor/control.h"
#include "stats/stats.h"

/* Each file has twice the size of the last, so that a short-lived process takes little room. */
#define FIRST_FILE ((size_t)16 * KIB)
/* After each step, the control thread is asked to have so much ready. */
#define STEP ((size_t)512 * KIB)
#define LEAD (3 * STEP)

/* Its size is kept here, since the file may have been cut short. */
struct segment {
	struct capture_header *header;
	size_t size;	  /* of the whole file */
	size_t populated; /* how far its pages have been faulted in */
};

static struct recording_lane {
	struct lane lane;
	struct segment current, spare, retired;
	uint32_t used_count;
	struct control_job job;
} lanes[LANE_COUNT];

static void unmap(struct segment segment)
{
	if (segment.header)
		sys_unmap(segment.header, segment.size);
}

/* Past the limit the kernel would raise SIGXFSZ. */
static int allocate(int fd, size_t least, size_t *size)
{
	struct rlimit limit = { .rlim_cur = RLIM_INFINITY };
	int error;

	sys_call(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit);
	*size = min_u64(*size, limit.rlim_cur) & -SMALLEST_PAGE;
	if (*size < least)
		return -EFBIG;
	error = (int)sys_call(SYS_fallocate, fd, 0, 0, *size);
	return error == -EOPNOTSUPP ? (int)sys_call(SYS_ftruncate, fd, *size) : error;
}

static int fill(struct segment *segment, int fd, size_t lane, size_t least)
{
	struct capture_header header;
	long result;

	/* First, since a file with a header and no lock is finished, and may be deleted. */
	lane_claim(fd);
	result = allocate(fd, least, &segment->size);
	if (result)
		return (int)result;
	lane_describe(&header, segment->size - sizeof(header), lane);
	result = sys_call(SYS_pwrite64, fd, &header, sizeof(header), 0);
	if (result < 0)
		return (int)result;
	segment->header = sys_map(segment->size, fd);
	return segment->header ? 0 : -ENOMEM;
}

static int create_in(int folder, struct segment *segment, size_t lane, size_t least)
{
	static _Atomic uint32_t file_count;
	char name[64];
	int fd, error;

	/* The names of a folder sort by age. */
	snprintf(name, sizeof(name), "%" PRIu64 "-%d-%08x-%u" CAPTURE_SUFFIX, clock_wall() / SECOND,
		 sys_getpid(), (uint32_t)lane_writer(), ++file_count);
	error = (int)sys_call(SYS_openat, folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
			      0600);
	if (error < 0)
		return error;
	error = ownfd_open(&fd, error);
	if (!error)
		error = fill(segment, ownfd_number(&fd), lane, least);
	ownfd_close(&fd);
	if (error)
		sys_call(SYS_unlinkat, folder, name, 0);
	return error;
}

/* With any lock or none. A whole path would not fit on a signal handler's stack. */
static int create(struct segment *segment, size_t lane, size_t least, size_t size)
{
	int folder, error;

	*segment = (struct segment){ .size = max_u64(size, least) };
	if (ownfd_is_short())
		return -EMFILE;
	error = ownfd_open(&folder, (int)sys_call(SYS_openat, AT_FDCWD, config.capture.directory,
						  O_PATH | O_DIRECTORY | O_CLOEXEC));
	if (!error)
		error = create_in(ownfd_number(&folder), segment, lane, least);
	ownfd_close(&folder);
	return error;
}

static size_t next_size(const struct segment *last)
{
	return min_size(max_u64(2 * last->size, FIRST_FILE), CAPTURE_MAX_FILE);
}

static size_t position_of(const struct recording_lane *recording)
{
	return sizeof(struct capture_header) + recording->lane.tail;
}

/* Harmless even if the writer has unmapped it meanwhile. */
static void populate(struct segment *segment, size_t end)
{
	end = min_size(end & -SMALLEST_PAGE, segment->size);
	if (!segment->header || end <= segment->populated)
		return;
	sys_call(SYS_madvise, (char *)segment->header + segment->populated,
		 end - segment->populated, MADV_POPULATE_WRITE);
	segment->populated = end;
}

/* Spares the program's threads the page faults and the calls for the next file. */
static bool work_ahead(struct control_job *job)
{
	struct recording_lane *recording = container_of(job, struct recording_lane, job);
	struct segment current, spare, retired;
	size_t end;
	bool is_new;

	lock_take(&recording->lane.lock);
	current = recording->current;
	spare = recording->spare;
	retired = recording->retired;
	recording->retired = (struct segment){ 0 };
	end = position_of(recording) + LEAD;
	lock_drop(&recording->lane.lock);
	populate(&current, end);
	is_new = end > current.size && !spare.header &&
		 !create(&spare, (size_t)(recording - lanes), FIRST_FILE, next_size(&current));
	populate(&spare, end - min_size(end, current.size));
	lock_take(&recording->lane.lock);
	if (recording->current.header == current.header)
		recording->current.populated = current.populated;
	if (is_new || recording->spare.header == spare.header)
		recording->spare = spare;
	lock_drop(&recording->lane.lock);
	unmap(retired);
	return false;
}

/* Whatever log.level is, since the operator counts on the recording. */
static void report(int error)
{
	static _Atomic int reported;

	if (atomic_exchange(&reported, error) != error && error)
		log_alert("traffic goes unrecorded: capture.directory %s: %s",
			  config.capture.directory, strerrordesc_np(-error));
}

static int create_now(struct recording_lane *recording, struct segment *next, size_t least)
{
	const size_t lane = (size_t)(recording - lanes);
	const uint64_t now = clock_coarse();
	int error;

	if (now < recording->lane.retry_time)
		return -EAGAIN;
	error = create(next, lane, least, next_size(&recording->current));
	if (error == -ENOSPC || error == -EDQUOT)
		error = create(next, lane, least, FIRST_FILE);
	if (error)
		recording->lane.retry_time = now + LANE_PAUSE;
	report(error);
	return error;
}

static bool begin_next_file(struct recording_lane *recording, size_t room)
{
	const size_t least =
		(sizeof(struct capture_header) + room + SMALLEST_PAGE - 1) & -SMALLEST_PAGE;
	struct capture_use use = { .number = recording->used_count + 1 };
	struct segment next = recording->spare;

	memcpy(use.blind_reason, capture_switch.blind_reason, sizeof(use.blind_reason));
	if (next.header && next.size >= least)
		recording->spare = (struct segment){ 0 };
	else if (create_now(recording, &next, least))
		return false;
	if (!user_copy(&next.header->use, &use, sizeof(use))) {
		unmap(next);
		recording->lane.retry_time = clock_coarse() + LANE_PAUSE;
		report(-EIO);
		return false;
	}
	recording->used_count++;
	lane_move(&recording->lane, next.header);
	unmap(recording->retired);
	recording->retired = recording->current;
	recording->current = next;
	return true;
}

static bool make_room(struct lane *lane, size_t room)
{
	struct recording_lane *recording = container_of(lane, struct recording_lane, lane);

	if ((position_of(recording) + room > recording->current.size ||
	     !user_can_write(lane->next, room)) &&
	    !begin_next_file(recording, room))
		return false;
	lane->room = min_size(recording->current.size - position_of(recording), STEP);
	recording->job.run = work_ahead;
	if (!control_defers(&recording->job, true)) {
		unmap(recording->retired);
		recording->retired = (struct segment){ 0 };
	}
	return true;
}

void recording_append(size_t lane, const struct capture_record *record,
		      const struct datagram *payload)
{
	bool is_missed;

	lock_take(&lanes[lane].lane.lock);
	is_missed = !lane_append(&lanes[lane].lane, make_room, record, payload);
	lock_drop(&lanes[lane].lane.lock);
	if (unlikely(is_missed))
		stats_count_unrecorded();
}

void recording_forget(bool unmaps)
{
	for (struct recording_lane *recording = lanes;
	     load_relaxed(&capture_switch.records) && recording < lanes + LANE_COUNT; recording++) {
		if (unmaps) {
			unmap(recording->current);
			unmap(recording->spare);
			unmap(recording->retired);
		}
		/* The control thread's list has its own way out of a fork. */
		*recording = (struct recording_lane){ .job = recording->job };
	}
}

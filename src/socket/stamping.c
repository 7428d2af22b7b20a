#include "socket/stamping.h"

#include <string.h>

#include "base/clock.h"
#include "base/sys.h"

_Static_assert(sizeof(struct timespec) == 16 && sizeof(struct timeval) == 16,
	       "the old and new forms differ only in their names");

bool stamping_is_option(int level, int name)
{
	return level == SOL_SOCKET && (name == SO_TIMESTAMP_OLD || name == SO_TIMESTAMPNS_OLD ||
				       name == SO_TIMESTAMPING_OLD || name == SO_TIMESTAMP_NEW ||
				       name == SO_TIMESTAMPNS_NEW || name == SO_TIMESTAMPING_NEW);
}

static bool is_on(int fd, int name)
{
	return sys_socket_option(fd, SOL_SOCKET, name) > 0;
}

void stamping_read(struct stamping *stamping, int fd, int name)
{
	const int flags = sys_socket_option(fd, SOL_SOCKET, SO_TIMESTAMPING_OLD);
	const int new_flags =
		flags > 0 ? sys_socket_option(fd, SOL_SOCKET, SO_TIMESTAMPING_NEW) : 0;
	/* This one is on in both of the new forms. */
	const bool has_new = is_on(fd, SO_TIMESTAMP_NEW);

	stamping->flags = flags > 0 ? (uint32_t)flags : 0;
	stamping->nano = is_on(fd, has_new ? SO_TIMESTAMPNS_NEW : SO_TIMESTAMPNS_OLD);
	stamping->micro = !stamping->nano && (has_new || is_on(fd, SO_TIMESTAMP_OLD));
	/* Before Linux 6.7 the form of SO_TIMESTAMPING cannot be read back. */
	if (new_flags >= 0 || name)
		stamping->is_new = has_new || new_flags > 0 || name == SO_TIMESTAMPING_NEW;
}

void stamping_put(const struct stamping *stamping, struct control *control, uint64_t time,
		  uint64_t device_time)
{
	const uint32_t flags = stamping->flags;
	const bool is_new = stamping->is_new;
	const struct timespec precise = clock_to_timespec(time);
	const struct timeval rough = { precise.tv_sec, precise.tv_nsec / 1000 };
	struct timespec stamps[3] = { 0 };

	if (stamping->nano)
		control_put(control, SOL_SOCKET, is_new ? SO_TIMESTAMPNS_NEW : SO_TIMESTAMPNS_OLD,
			    &precise, sizeof(precise));
	else if (stamping->micro)
		control_put(control, SOL_SOCKET, is_new ? SO_TIMESTAMP_NEW : SO_TIMESTAMP_OLD,
			    &rough, sizeof(rough));
	if (flags & SOF_TIMESTAMPING_SOFTWARE &&
	    (flags & SOF_TIMESTAMPING_RX_SOFTWARE ||
	     ((stamping->micro || stamping->nano) && !(flags & STAMPING_RX_FILTER))))
		stamps[0] = precise;
	if (flags & SOF_TIMESTAMPING_RAW_HARDWARE)
		stamps[2] = clock_to_timespec(device_time);
	if (stamps[0].tv_sec || stamps[2].tv_sec || stamps[2].tv_nsec)
		control_put(control, SOL_SOCKET, is_new ? SO_TIMESTAMPING_NEW : SO_TIMESTAMPING_OLD,
			    stamps, sizeof(stamps));
}

void stamping_apply(const struct stamping *stamping, int fd)
{
	const bool is_new = stamping->is_new;
	const int on = 1;

	if (stamping->nano || stamping->micro)
		sys_setsockopt(fd, SOL_SOCKET,
			       stamping->nano ? (is_new ? SO_TIMESTAMPNS_NEW : SO_TIMESTAMPNS_OLD)
					      : (is_new ? SO_TIMESTAMP_NEW : SO_TIMESTAMP_OLD),
			       &on, sizeof(on));
	if (stamping->flags)
		sys_setsockopt(fd, SOL_SOCKET, is_new ? SO_TIMESTAMPING_NEW : SO_TIMESTAMPING_OLD,
			       &stamping->flags, sizeof(stamping->flags));
}

bool stamping_needs_kernel(const struct stamping *stamping)
{
	const uint32_t flags = stamping->flags;

	return flags >= STAMPING_RX_FILTER << 1 || flags & SOF_TIMESTAMPING_OPT_STATS ||
	       (flags & SOF_TIMESTAMPING_OPT_CMSG && !(flags & SOF_TIMESTAMPING_OPT_TSONLY));
}

bool stamp_request_take(struct stamp_request *request, const struct control_item *item)
{
	const uint32_t value = (uint32_t)item->number;

	if (item->level != SOL_SOCKET || item->size != sizeof(value))
		return false;
	if (item->type == STAMPING_KEY_MESSAGE) {
		request->key = value;
		request->names_key = true;
		return true;
	}
	if (item->type != SO_TIMESTAMPING_OLD && item->type != SO_TIMESTAMPING_NEW)
		return false;
	request->flags = value;
	/* Before Linux 6.7 the new form is refused. */
	return item->type == SO_TIMESTAMPING_OLD &&
	       !(value & ~(STAMPING_TX_SOFTWARE | STAMPING_TX_DATAGRAM));
}

bool stamp_request_read(struct stamp_request *request, const struct msghdr *message)
{
	struct control_item item;
	bool is_all = true;
	size_t offset = 0;
	int result;

	while ((result = control_next(message, &offset, &item)) > 0)
		is_all &= stamp_request_take(request, &item);
	return is_all && !result;
}

void arrival_time_read(struct arrival_time *time, struct msghdr *message)
{
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR(message, header)) {
		const int type = header->cmsg_type;
		struct timespec stamps[3] = { 0 };

		if (!stamping_is_option(header->cmsg_level, type))
			continue;
		memcpy(stamps, CMSG_DATA(header),
		       min_size(header->cmsg_len - CMSG_LEN(0), sizeof(stamps)));
		if (type == SO_TIMESTAMP_OLD || type == SO_TIMESTAMP_NEW)
			stamps->tv_nsec *= 1000;
		time->software = max_u64(time->software, clock_from_timespec(&stamps[0]));
		time->device = max_u64(time->device, clock_from_timespec(&stamps[2]));
	}
}

#include "capture/tap.h"

#include "base/at_fork.h"
#include "base/log.h"
#include "base/sys.h"
#include "base/thread.h"
#include "capture/lane.h"
#include "config/config.h"

struct capture_switch capture_switch = { .magic = CAPTURE_SWITCH_MAGIC,
					 .version = CAPTURE_SWITCH_VERSION };

static const struct datagram nothing;

void tap_start(void)
{
	store_relaxed(&capture_switch.records, config.records);
}

/* A socket keeps the lane of the first thread to use it, so its records stay in order. */
static uint8_t lane_of_thread(void)
{
	static _Atomic uint32_t thread_count;
	static THREAD_LOCAL uint32_t number;

	if (!number)
		number = ++thread_count;
	return (number - 1) % LANE_COUNT;
}

static void tell_of_blindness(const char *reason, bool tells_recording)
{
	const struct iovec part = { (void *)reason, strlen(reason) };
	const struct datagram payload = { .parts = &part, .size = part.iov_len };
	struct capture_record record = { .kind = CAPTURE_BLIND,
					 .size = (uint16_t)part.iov_len,
					 .time = clock_wall() };

	if (process_is_sandboxed)
		return;
	if (tells_recording)
		recording_append(0, &record, &payload);
	if (load_relaxed(&capture_switch.is_live))
		live_append(0, &record, &payload);
}

void tap_note_departure(void)
{
	tell_of_blindness("another namespace", false);
}

void tap_note_blindness(enum reason reason)
{
	const char *name = reason_name(reason);

	if (capture_switch.blind_reason[0])
		return;
	memcpy(capture_switch.blind_reason, name,
	       strnlen(name, sizeof(capture_switch.blind_reason) - 1));
	if (config.records)
		log_alert("traffic may go unrecorded: %s (%s)", name, reason_cause(reason));
	tell_of_blindness(capture_switch.blind_reason, config.records);
}

void tap_aim(struct tap *tap, int fd, const struct flow *flow, bool is_recorded)
{
	if (!tap->socket) {
		tap->socket = max_u64(sys_socket_cookie(fd, SO_COOKIE), 1);
		tap->lane = lane_of_thread();
	}
	tap->flow = *flow;
	tap->is_recorded = is_recorded;
}

void tap_write(struct tap *tap, struct capture_record *record, const struct datagram *payload)
{
	record->flags |= tap->flags;
	record->socket = tap->socket;
	record->connection = tap->connection;
	record->flow = tap->flow;
	tap->flags = 0;
	if (!payload)
		payload = &nothing;
	if (tap->is_recorded)
		recording_append(tap->lane, record, payload);
	if (load_relaxed(&capture_switch.is_live))
		live_append(tap->lane, record, payload);
}

void tap_note(struct tap *tap, enum capture_kind kind, enum direction direction, uint8_t flags)
{
	struct capture_record record = { .kind = (uint8_t)kind,
					 .flags = flags,
					 .direction = (uint8_t)direction,
					 .time = clock_wall(),
					 .offset = tap->offset };

	tap_write(tap, &record, NULL);
}

static void forget(bool unmaps)
{
	live_forget(unmaps);
	recording_forget(unmaps);
	lane_forget_writer();
	if (capture_switch.untold_calls)
		capture_switch.untold_calls = 0;
}

void tap_disown(void)
{
	forget(false);
}

static void reset_in_child(void)
{
	forget(true);
}
AT_FORK(reset_in_child);

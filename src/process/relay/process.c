/* Turns a copy of the application into a relay. */
#include <linux/sockios.h>

#include "base/log.h"
#include "base/pool.h"
#include "process/reclaim.h"
#include "process/relay/internal.h"
#include "tcp/loan.h"

#define SPARE_ROOM ((size_t)256 << 10)
#define MOST_ROOM ((size_t)32 << 20)

/* A low-water mark grows the receive buffer to fit it, and unlike SO_RCVBUF does not fix its size.
 */
static void make_room(int stand_in, const struct stream *stream)
{
	const int queued = sys_ioctl_count(stream->pollable.fd, SIOCINQ);
	const int size = (int)min_size(stream_ring_unread(stream) +
					       (queued > 0 ? (size_t)queued : 0) + SPARE_ROOM,
				       MOST_ROOM);

	sys_setsockopt(stand_in, SOL_SOCKET, SO_RCVLOWAT, &size, sizeof(size));
	sys_setsockopt(stand_in, SOL_SOCKET, SO_RCVLOWAT, &(int){ 1 }, sizeof(int));
}

/* A lower slot might be one that an earlier relay is waiting on. */
static bool take_slot(struct relay *relay)
{
	int error;

	do {
		relay->earlier = loan_request_flush(relay->real);
		relay->slot = relay->earlier.end;
		if (relay->slot == RELAY_SLOTS)
			return false;
		error = socket_lock(relay->real, F_SETLK, F_WRLCK, SOCKET_LOCK_RELAY + relay->slot);
	} while (error == -EAGAIN);
	if (error)
		return false;
	socket_lock(relay->real, F_OFD_SETLK, F_UNLCK, SOCKET_LOCK_FLUSHING + relay->slot);
	return true;
}

/*
 * ThreadSanitizer did not see the clone. It would report races with threads that are not here, and
 * wait for a lock of its own that one of them had taken for an atomic operation.
 */
static void tell_sanitizer_of_clone(void)
{
#ifdef __SANITIZE_THREAD__
	extern void AnnotateIgnoreWritesBegin(const char *file, int line);
	extern void AnnotateIgnoreSyncBegin(const char *file, int line);

	AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
	AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
#endif
}

static bool take_over(struct relay *relay, const struct relay_setup *setup)
{
	struct stream *stream = relay->stream = setup->stream;

	relay->real = stream->pollable.fd;
	relay->near = setup->near;
	relay->stand_in = setup->stand_in;
	relay->stand_in_inode = socket_inode(setup->stand_in);
	relay_copy_settings(setup, relay->real);
	make_room(relay->stand_in, stream);
	relay_note_addresses(relay->stand_in, relay->real);
	relay->listener = reclaim_listen(relay->stand_in_inode);
	relay_begin_sharing(relay);
	set_linger(relay->near, LINGER_RESET);
	wait_queue_init(&stream->pollable.waiters);
	stream->spent_tail = 0;
	stream_inherit(stream);
	/* The relay takes its turns itself. */
	stream->eligibility.holders.shared = false;
	stream->policy.on_fallback = FALLBACK_QUIET;
	if (!stream->link || !take_slot(relay)) {
		relay_close(relay);
		return false;
	}
	relay->reads_seen = atomic_load(recall_word(relay)) / LOAN_WANTED;
	relay->is_served = true;
	/* The borrower must find all that has arrived. */
	relay_step(relay, false);
	return true;
}

void relay_run(void *context)
{
	const struct relay_launch *launch = context;
	bool served[RELAY_SOCKETS] = { false };
	struct relay *relays;

	tell_sanitizer_of_clone();
	log_threshold = LOG_LEVEL_OFF;
	holders_forget();
	tap_disown();
	lock_reset(&pool_lock);
	procfs_read_lineage();
	relays = sys_map(launch->count * sizeof(*relays), -1);
	if (!relays)
		return;
	for (size_t i = 0; i < launch->count; i++)
		served[i] = take_over(&relays[i], &launch->setups[i]);
	sys_call(SYS_write, launch->report, served, launch->count);
	sys_close(launch->report);
	relay_serve(relays, launch->count);
}

/* Turns a copy of the application into a relay. */
#include <sys/signalfd.h>

#include "base/log.h"
#include "socket/reclaim.h"
#include "socket/relay/internal.h"
#include "stream/loan.h"

static void detach(struct relay *relay)
{
	/* All stay blocked: one that is meant for the application must not take its bytes along. */
	const uint64_t heard = UINT64_C(1) << (LOAN_SIGNAL - 1) | UINT64_C(1) << (SIGTERM - 1);

	log_threshold = LOG_LEVEL_OFF;
	relay->signals = (int)sys_call(SYS_signalfd4, -1, &heard, SYS_SIGSET_SIZE, SFD_NONBLOCK);
	relay->listener = reclaim_listen(relay->stand_in_inode);
	relay_begin_sharing(relay);
	holders_forget();
	procfs_read_lineage();
	set_linger(relay->near, LINGER_RESET);
	beacon_init(&relay->stream->pollable.beacon);
	stream_inherit(relay->stream);
	/* The relay takes its turns itself. */
	relay->stream->holders.shared = false;
	relay->stream->policy.on_fallback = FALLBACK_QUIET;
}

/* The last slot is shared by all that find no other. */
static bool take_slot(struct relay *relay)
{
	relay->earlier = loan_request_flush(relay->real);
	while (socket_lock(relay->real, F_SETLK, relay->slot < RELAY_SLOTS - 1 ? F_WRLCK : F_RDLCK,
			   SOCKET_LOCK_RELAY + relay->slot))
		if (++relay->slot == RELAY_SLOTS)
			return false;
	relay->earlier &= ~(1U << relay->slot);
	socket_lock(relay->real, F_OFD_SETLK, F_UNLCK, SOCKET_LOCK_FLUSHING + relay->slot);
	return true;
}

/* ThreadSanitizer did not see the clone, and would report races with threads that are not here. */
static void tell_sanitizer_of_clone(void)
{
#ifdef __SANITIZE_THREAD__
	extern void AnnotateIgnoreWritesBegin(const char *file, int line);

	AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
#endif
}

void relay_run(void *context)
{
	const struct relay_setup *setup = context;
	struct relay *relay;

	tell_sanitizer_of_clone();
	relay = sys_map(sizeof(*relay), -1);
	if (relay) {
		relay->stream = setup->stream;
		relay->real = setup->stream->pollable.fd;
		relay->near = setup->near;
		relay->stand_in = setup->stand_in;
		relay->stand_in_inode = socket_inode(setup->stand_in);
		detach(relay);
	}
	if (relay && relay->stream->link && take_slot(relay) && send_now(relay->near, "", 1) == 1) {
		relay->shown = 1;
		relay->reads_seen = atomic_load(recall_word(relay)) / LOAN_WANTED;
		/*
		 * Nothing is lent before that byte is read, or a recall could take it for the
		 * stream's.
		 */
		while (!relay_borrower_has_read_all(relay))
			sys_sleep(FIRST_LOOK);
		relay_serve(relay);
	}
}

#include "calls/udp.h"

#include "base/netlink.h"
#include "base/sys.h"
#include "process/process.h"

/* Enters Shunt and takes both locks, if the descriptor is a UDP socket. */
static struct udp *enter(int fd)
{
	struct file *file;
	struct udp *udp;

	if (!udp_of(file_peek(fd)))
		return NULL;
	thread_enter();
	file = file_get(fd);
	udp = udp_of(file);
	if (udp) {
		dgram_lock(&udp->dgram);
		return udp;
	}
	if (file)
		file_put(file);
	thread_leave();
	return NULL;
}

static void leave(struct udp *udp)
{
	dgram_unlock(&udp->dgram);
	udp_upkeep(udp);
	file_put(&udp->file);
	thread_leave();
}

void udp_created(int fd)
{
	if (fd < 0 || thread_is_inside())
		return;
	process_start();
	thread_enter();
	udp_create(fd);
	thread_leave();
}

static void attend(struct udp *udp, void *context)
{
	(void)context;
	dgram_attend(&udp->dgram);
}

static void attend_to_all(void)
{
	lock_take(&files_lock);
	udp_for_each(attend, NULL);
	lock_drop(&files_lock);
}

void udp_addressed(int fd, const struct sockaddr *remote, socklen_t size)
{
	struct udp *udp = enter(fd);
	struct endpoint peer = { 0 }, local = { 0 };

	if (!udp)
		return;
	if (remote)
		endpoint_from_sockaddr(&peer, remote, size);
	dgram_addresses_changed(&udp->dgram, remote ? &peer : NULL);
	if (udp->dgram.options.may_reuse && !endpoint_is_multicast(&peer) && !process_blockers())
		endpoint_of_socket(&local, fd, SYS_getsockname);
	leave(udp);
	if (!local.port || endpoint_is_multicast(&local))
		return;
	thread_enter();
	/* A connected socket takes only its peer's flow. */
	if (!peer.port || config_wants_rdma() || interface_of_address(&peer))
		shared_port_announce(&local, attend_to_all);
	thread_leave();
}

void udp_expect_option(int fd, int level, int name, bool sets)
{
	struct udp *udp = dgram_minds_option(level, name, sets) ? enter(fd) : NULL;

	if (!udp)
		return;
	dgram_expect_option(&udp->dgram);
	leave(udp);
}

void udp_option_set(int fd, int level, int name, const void *value, socklen_t size)
{
	struct udp *udp =
		udp_of(file_peek(fd)) && dgram_follows_option(level, name) ? enter(fd) : NULL;

	if (!udp)
		return;
	dgram_option_set(&udp->dgram, level, name, value, size);
	leave(udp);
}

void udp_option_complete(int fd, int level, int name, void *value, socklen_t size)
{
	struct udp *udp = level == SOL_SOCKET && name == SO_ERROR ? enter(fd) : NULL;
	int error = 0;

	if (!udp)
		return;
	memcpy(&error, value, min_size(size, sizeof(error)));
	error = dgram_take_error(&udp->dgram, error);
	memcpy(value, &error, min_size(size, sizeof(error)));
	leave(udp);
}

void udp_settings_changed(int fd)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return;
	blocking_forget(&udp->blocking);
	leave(udp);
}

void udp_hold(int fd, uint32_t directions, enum blocker blocker)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return;
	dgram_hold(&udp->dgram, directions, blocker);
	leave(udp);
}

void udp_hold_for_option(int fd, uint32_t directions, uint32_t option)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return;
	dgram_hold_for_option(&udp->dgram, directions, option);
	leave(udp);
}

void udp_spliced(int fd, enum direction direction, size_t size)
{
	struct udp *udp = dgram_tap_is_on() ? enter(fd) : NULL;

	if (!udp)
		return;
	dgram_tap_splice(&udp->dgram, direction, size);
	leave(udp);
}

void udp_escape_tap(int fd)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return;
	tap_note_blindness(REASON_KERNEL_CALL);
	leave(udp);
}

bool udp_seal(int fd)
{
	struct udp *udp = enter(fd);

	if (!udp)
		return false;
	dgram_bar(&udp->dgram, BLOCKER_REQUESTED);
	leave(udp);
	return true;
}

bool udp_has_queued(int fd)
{
	struct udp *udp = enter(fd);
	bool has_queued;

	if (!udp)
		return false;
	has_queued = !queue_is_empty(&udp->dgram.queue);
	leave(udp);
	return has_queued;
}

int udp_next_size(int fd)
{
	struct udp *udp = enter(fd);
	int size;

	if (!udp)
		return -1;
	size = dgram_next_size(&udp->dgram);
	leave(udp);
	return size;
}

uint64_t udp_last_arrival(int fd)
{
	struct udp *udp = enter(fd);
	uint64_t time;

	if (!udp)
		return 0;
	time = dgram_last_arrival(&udp->dgram);
	leave(udp);
	return time;
}

#include "transport/shm/lobby.h"

#include <sys/epoll.h>

#include "base/name.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "base/unix.h"
#include "session/handshake.h"
#include "base/at_fork.h"

#define BUCKETS 4096
/* The newest peers are the likeliest to have new connections. */
#define PEERS_TOLD 32
#define DOOR_BACKLOG 1024
#define GUESTS_PER_TURN 32

static void admit_guests(struct reactor_fd *entry, uint32_t events);

static struct lobby_entry *buckets[BUCKETS];
static size_t entry_count;
static int door = -1;
static struct reactor_fd door_entry = { &door, EPOLLIN, admit_guests };

/* A guest binds this name, which tells the door whom it has come for. */
static struct name guest_name(const struct flow *flow)
{
	return name_of_flow("shunt/guest", flow);
}

static struct name door_name(uint64_t process)
{
	struct name name = name_start("shunt/door");

	name_append(&name, &process, sizeof(process));
	return name;
}

/* FNV-1a, folded so that its best bits reach the low end. */
static uint64_t hash_of(const struct name *name)
{
	const uint8_t *bytes = (const uint8_t *)&name->address;
	uint64_t hash = UINT64_C(0xcbf29ce484222325);

	for (size_t i = 0; i < min_size(name->size, sizeof(name->address)); i++)
		hash = (hash ^ bytes[i]) * UINT64_C(0x100000001b3);
	return hash ^ hash >> 32;
}

static uint16_t mark_of(uint64_t hash)
{
	return (uint16_t)(hash >> 48) | 1;
}

static _Atomic uint16_t *notices_of(const struct session *session, enum shm_side side, uint64_t hash)
{
	return session->shared->notices[side][hash % NOTICE_ROWS];
}

/* Replaces the first `from` in the hash's row, on our side of each board. */
static void change_notices(uint64_t hash, uint16_t from, uint16_t to)
{
	const struct session *session = session_older(NULL);

	for (int told = 0; session && told < PEERS_TOLD; told++, session = session_older(session)) {
		_Atomic uint16_t *row = notices_of(session, session->identity.side, hash);
		size_t column = 0;

		while (column < NOTICE_COLUMNS && load_relaxed(&row[column]) != from)
			column++;
		if (column < NOTICE_COLUMNS)
			store_relaxed(&row[column], to);
		session->shared->ready[session->identity.side].has_notices = true;
	}
}

static bool has_posted(const struct session *session, uint64_t hash)
{
	const enum shm_side side = !session->identity.side;
	const _Atomic uint16_t *row = notices_of(session, side, hash);

	/* Most boards never have a notice, and their pages should stay untouched. */
	if (!session->shared->ready[side].has_notices)
		return false;
	for (size_t column = 0; column < NOTICE_COLUMNS; column++)
		if (load_relaxed(&row[column]) == mark_of(hash))
			return true;
	return false;
}

static void close_door(void)
{
	reactor_remove(&door_entry);
	ownfd_close(&door);
}

static bool open_door(void)
{
	const struct name name = door_name(handshake_own_name());

	if (ownfd_open(&door, unix_listen(&name, DOOR_BACKLOG)))
		return false;
	if (!reactor_add(&door_entry))
		return true;
	close_door();
	return false;
}

bool lobby_enter(struct lobby_entry *entry)
{
	const struct name name = guest_name(entry->flow);

	if (!session_older(NULL) || (door < 0 && !open_door()))
		return false;
	entry->hash = hash_of(&name);
	entry->next = buckets[entry->hash % BUCKETS];
	buckets[entry->hash % BUCKETS] = entry;
	entry_count++;
	change_notices(entry->hash, 0, mark_of(entry->hash));
	return true;
}

void lobby_leave(struct lobby_entry *entry)
{
	struct lobby_entry **place = &buckets[entry->hash % BUCKETS];

	if (!entry_count)
		return;
	while (*place && *place != entry)
		place = &(*place)->next;
	if (!*place)
		return;
	*place = entry->next;
	change_notices(entry->hash, mark_of(entry->hash), 0);
	if (!--entry_count)
		close_door();
}

static void admit_guests(struct reactor_fd *reactor_entry, uint32_t events)
{
	(void)reactor_entry, (void)events;
	for (int guest = 0; guest < GUESTS_PER_TURN && door >= 0; guest++) {
		struct name name = { .size = sizeof(name.address) };
		const int fd = (int)sys_call(SYS_accept4, door, &name.address, &name.size,
					     SOCK_CLOEXEC | SOCK_NONBLOCK);
		const uint64_t hash = hash_of(&name);
		struct lobby_entry *entry = buckets[hash % BUCKETS];

		/* A guest that there is no descriptor for would keep the door ready for ever. */
		if (fd < 0 && fd != -EAGAIN)
			close_door();
		if (fd < 0)
			return;
		while (entry && entry->hash != hash)
			entry = entry->next;
		if (!entry) {
			sys_close(fd);
			continue;
		}
		lobby_leave(entry);
		entry->admit(entry, fd);
	}
}

int lobby_knock(const struct flow *flow)
{
	const struct session *session = session_older(NULL);
	const struct name name = guest_name(flow);
	const uint64_t hash = hash_of(&name);
	struct name target;
	int fd;

	for (int asked = 1; session && !has_posted(session, hash); asked++)
		session = asked < PEERS_TOLD ? session_older(session) : NULL;
	fd = session ? unix_bind(&name) : -ENOENT;
	if (fd < 0 || !session)
		return fd;
	target = door_name(session->identity.process);
	return unix_connect(fd, &target);
}

static void reset_in_child(void)
{
	if (entry_count)
		memset(buckets, 0, sizeof(buckets));
	entry_count = 0;
}
AT_FORK(reset_in_child);

/*
 * With mirror = false, a member that a publisher does not know of would hear nothing, and so never
 * learn of it. So each such member holds a name, and a publisher omits the kernel's copy only while
 * all of those read its ring. A name goes with its process, so a socket that others may hold is
 * flagged as well.
 */
#include <stdlib.h>

#include "base/at_fork.h"
#include "base/lines.h"
#include "base/ownfd.h"
#include "base/pool.h"
#include "base/sys.h"
#include "base/unix.h"
#include "transport/shm/group.h"

#define MEMBER_PREFIX "shunt/member"

struct presence {
	struct list node;
	int fd;
};

struct listing {
	struct name prefix;
	void (*visit)(const char *name, const char *rest, void *context);
	void *context;
	bool is_readable;
};

struct census {
	const struct tx_channel_request *request;
	bool (*is_known)(uint64_t cookie, void *context);
	void *context;
	bool has_stranger;
};

static struct pool presence_pool = POOL_INIT(struct presence);
static struct list presences = LIST_INIT(presences); /* under reactor_lock */

static void visit_line(const char *line, void *context)
{
	struct listing *listing = context;
	const char *prefix = listing->prefix.address.sun_path + 1, *name = strstr(line, " @");

	listing->is_readable = true;
	if (name && !strncmp(name + 2, prefix, strlen(prefix)))
		listing->visit(name + 2, name + 2 + strlen(prefix), listing->context);
}

/* Returns false if the names cannot be listed. */
static bool visit_names(struct listing listing)
{
	lines_visit("/proc/thread-self/net/unix", visit_line, &listing);
	return listing.is_readable;
}

static void knock(const char *text, const char *rest, void *context)
{
	const bool fits = strlen(text) < sizeof(((struct name *)NULL)->address.sun_path) - 1;
	const struct name name = name_start(fits ? text : "");
	int fd = unix_socket();

	(void)rest;
	if (fd >= 0)
		fd = unix_connect(fd, &name);
	if (fd >= 0)
		sys_close(fd);
	*(bool *)context = true;
}

struct presence *shm_show_presence(const struct endpoint *group, uint64_t cookie)
{
	struct presence *presence = pool_alloc(&presence_pool);
	struct name name = name_of_group(MEMBER_PREFIX, group);
	const uint64_t readable = __builtin_bswap64(cookie);
	bool has_publishers = false;

	if (!presence)
		return NULL;
	name_append(&name, &readable, sizeof(readable));
	/* Several processes may hold the socket. */
	name_append(&name, &process_id, sizeof(process_id));
	if (ownfd_open(&presence->fd, unix_bind(&name))) {
		pool_free(&presence_pool, presence);
		return NULL;
	}
	lock_take(&reactor_lock);
	list_append(&presences, &presence->node);
	lock_drop(&reactor_lock);
	visit_names((struct listing){ name_of_group(PUBLISHER_PREFIX, group), knock,
				      &has_publishers, false });
	for (const uint64_t noticed = clock_now() + PUBLISHER_LOOK_INTERVAL;
	     has_publishers && clock_now() <= noticed;)
		sys_sleep(PUBLISHER_LOOK_INTERVAL);
	return presence;
}

void shm_end_presence(struct presence *presence)
{
	lock_take(&reactor_lock);
	list_remove(&presence->node);
	lock_drop(&reactor_lock);
	ownfd_close(&presence->fd);
	pool_free(&presence_pool, presence);
}

static void count_member(const char *name, const char *rest, void *context)
{
	struct census *census = context;

	(void)name;
	if (*rest && !census->is_known(strtoull(rest + 1, NULL, 16), census->context))
		census->has_stranger = true;
}

static void count_flagged(const struct port_user *user, void *context)
{
	struct census *census = context;

	if (user->is_flagged &&
	    port_user_admits(user, &census->request->flow, census->request->interface) &&
	    !census->is_known(user->owner.cookie, census->context))
		census->has_stranger = true;
}

bool presence_is_covered(const struct tx_channel_request *request,
			 bool (*is_known)(uint64_t, void *), void *context)
{
	const struct endpoint *group = &request->flow.remote;
	struct census census = { request, is_known, context, false };
	const struct listing listing = { name_of_group(MEMBER_PREFIX, group), count_member, &census,
					 false };

	/*
	 * Twice, since a name may replace a flag meanwhile, and the file can skip a line while
	 * other sockets close.
	 */
	return visit_names(listing) && !census.has_stranger &&
	       !owner_visit_port(group->port, count_flagged, &census) && visit_names(listing) &&
	       !census.has_stranger;
}

static void reset_in_child(void)
{
	list_for_each_safe(node, &presences)
		pool_free(&presence_pool, container_of(node, struct presence, node));
	list_init(&presences);
}
AT_FORK(reset_in_child);

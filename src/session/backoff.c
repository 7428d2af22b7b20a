#include "session/backoff.h"

#include <string.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/lock.h"

#define FIRST_PAUSE SECOND
#define LONGEST_PAUSE (600 * SECOND)
#define GROWTH 4
/* A failure this long after the last pause has ended counts as a first one. */
#define MEMORY_SPAN (120 * SECOND)
#define MAX_HOSTS 64

struct host {
	uint8_t address[16];
	uint64_t pause, until;
};

static struct lock lock;
static struct host hosts[MAX_HOSTS];

static bool is_host(const struct host *host, const struct endpoint *remote)
{
	return host->pause && !memcmp(host->address, remote->address, sizeof(host->address));
}

/* The host's entry, or else the one that matters least. */
static struct host *find(const struct endpoint *remote)
{
	struct host *oldest = hosts;

	for (struct host *host = hosts; host < hosts + MAX_HOSTS; host++) {
		if (is_host(host, remote))
			return host;
		if (host->until < oldest->until)
			oldest = host;
	}
	return oldest;
}

void backoff_record(const struct endpoint *remote, uint64_t now)
{
	struct host *host;

	lock_take(&lock);
	host = find(remote);
	if (!is_host(host, remote) || now >= host->until + MEMORY_SPAN) {
		memcpy(host->address, remote->address, sizeof(host->address));
		host->pause = FIRST_PAUSE;
		host->until = now + host->pause;
	} else if (now >= host->until) { /* else another connection met the same outage */
		host->pause = min_u64(host->pause * GROWTH, LONGEST_PAUSE);
		host->until = now + host->pause;
	}
	lock_drop(&lock);
}

bool backoff_applies(const struct endpoint *remote, uint64_t now)
{
	const struct host *host;
	bool applies;

	lock_take(&lock);
	host = find(remote);
	applies = is_host(host, remote) && now < host->until;
	lock_drop(&lock);
	return applies;
}

static void reset_in_child(void)
{
	lock_reset(&lock);
}
AT_FORK(reset_in_child);

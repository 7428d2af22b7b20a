#include "reactor/pollable.h"

#include <pthread.h>
#include <string.h>

#define GENERATION_SHIFT (2 * PIN_BITS)
#define MAX_ENTRUSTED 4
/* libc keeps this many keys' values in the thread itself, and allocates room for later ones. */
#define KEYS_WITHOUT_MALLOC 32

static pthread_key_t exit_key = KEYS_WITHOUT_MALLOC;
static THREAD_LOCAL struct {
	struct pin pins[MAX_ENTRUSTED];
	size_t count;
	bool registered;
} entrusted;

static bool concerns(uint32_t events, enum direction direction)
{
	return events & (direction == RX ? POLL_INPUT : POLL_OUTPUT);
}

static uint32_t generation_of(uint64_t word)
{
	return (uint32_t)(word >> GENERATION_SHIFT);
}

void pollable_void_pins(struct pollable *pollable)
{
	const uint64_t generation = generation_of(load_relaxed(&pollable->pins[RX])) + 1U;

	store_relaxed(&pollable->pins[RX], generation << GENERATION_SHIFT);
	store_relaxed(&pollable->pins[TX], generation << GENERATION_SHIFT);
}

void pollable_init(struct pollable *pollable, int fd,
		   uint32_t (*poll)(struct pollable *, struct poll_query *))
{
	/* A stale pointer may be holding the lock of a wait queue that has served before. */
	if (!list_is_linked(&pollable->waiters.watchers))
		wait_queue_init(&pollable->waiters);
	pollable->poll = poll;
	pollable->fd = fd;
	store_relaxed(&pollable->input_line, NULL);
	store_relaxed(&pollable->kernel_spin, 0);
	store_relaxed(&pollable->managed, false);
	store_relaxed(&pollable->wait_known, false);
	store_relaxed(&pollable->listens, false);
	store_relaxed(&pollable->home, 0);
	store_relaxed(&pollable->left_unregistered, false);
	pollable_void_pins(pollable);
}

/* Handlers are put off inside Shunt, so with one thread nothing can have changed the word. */
static bool replace(_Atomic uint64_t *pins, uint64_t *word, uint64_t next)
{
	if (!is_single_threaded() || !thread_is_inside())
		return atomic_compare_exchange_weak(pins, word, next);
	store_relaxed(pins, next);
	return true;
}

static void count(const struct pin *pin, enum direction direction, int change)
{
	_Atomic uint64_t *pins = &pin->pollable->pins[direction];
	/* Either word may count a wait, which spares a second atomic step. */
	const bool waits =
		!(pin->events & PIN_TRANSFER) && direction == (concerns(pin->events, TX) ? TX : RX);
	const uint64_t step = concerns(pin->events, direction) | (uint64_t)waits << PIN_BITS;
	/* A count that has reached its end stays there. */
	const uint64_t end = change > 0 ? PIN_MASK : 0;
	uint64_t word = load_relaxed(pins);

	while (step && generation_of(word) == pin->generation &&
	       !(step & 1 && (word & PIN_MASK) == end) &&
	       !(waits && (word >> PIN_BITS & PIN_MASK) == end) &&
	       !replace(pins, &word, change > 0 ? word + step : word - step))
		continue;
}

struct pin pollable_pin(struct pollable *pollable, uint32_t events)
{
	const struct pin pin = { pollable, generation_of(load_relaxed(&pollable->pins[RX])),
				 events };

	count(&pin, RX, 1);
	count(&pin, TX, 1);
	return pin;
}

void pollable_unpin(struct pin *pin)
{
	if (!pin->pollable)
		return;
	count(pin, RX, -1);
	count(pin, TX, -1);
	pin->pollable = NULL;
}

bool pin_is_valid(const struct pin *pin)
{
	return pin->pollable &&
	       generation_of(load_relaxed(&pin->pollable->pins[RX])) == pin->generation;
}

static void drop_entrusted(void *unused)
{
	(void)unused;
	while (entrusted.count)
		pollable_unpin(&entrusted.pins[--entrusted.count]);
}

__attribute__((constructor)) static void create_exit_key(void)
{
	pthread_key_create(&exit_key, drop_entrusted);
}

void pins_entrust(const struct pin *pins, size_t number)
{
	if (is_single_threaded())
		return;
	if (unlikely(!entrusted.registered) && exit_key < KEYS_WITHOUT_MALLOC)
		entrusted.registered = !pthread_setspecific(exit_key, &entrusted);
	entrusted.count = min_size(number, MAX_ENTRUSTED);
	memcpy(entrusted.pins, pins, entrusted.count * sizeof(*pins));
}

void pins_reclaim(void)
{
	entrusted.count = 0;
}

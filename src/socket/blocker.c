#include "socket/blocker.h"

_Atomic uint32_t scope_blockers[SCOPE_COUNT];

static _Atomic uint32_t causes[SCOPE_COUNT][BLOCKER_COUNT];

enum reason blockers_reason(uint32_t blockers)
{
	static const uint8_t reasons[] = {
#define X(blocker, reason) REASON_##reason,
		BLOCKERS(X)
#undef X
	};

	return blockers ? reasons[__builtin_ctz(blockers)] : REASON_NONE;
}

/* Without a lock: whoever stores last has looked again afterwards. */
static void count_cause(enum blocker_scope scope, enum blocker blocker, uint32_t change)
{
	_Atomic uint32_t *count = &causes[scope][__builtin_ctz(blocker)];
	bool holds;

	*count += change;
	do {
		holds = *count;
		if (holds)
			scope_blockers[scope] |= blocker;
		else
			scope_blockers[scope] &= ~(uint32_t)blocker;
	} while (holds != (*count != 0));
}

void blocker_add(enum blocker_scope scope, enum blocker blocker)
{
	count_cause(scope, blocker, 1);
}

void blocker_remove(enum blocker_scope scope, enum blocker blocker)
{
	count_cause(scope, blocker, -1U);
}

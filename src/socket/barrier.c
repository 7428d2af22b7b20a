#include "socket/barrier.h"

_Atomic enum reason barrier_for_process;
_Atomic enum reason barrier_for_rdma;
enum reason (*barrier_vet_socket)(struct pollable *socket);

static _Atomic uint32_t causes[BARRIER_RDMA + 1][REASON_COUNT];

/* A sandbox comes first, since it also limits what Shunt may do about the others. */
static enum reason foremost(enum barrier_scope scope)
{
	enum reason reason = REASON_COUNT - 1;

	if (causes[scope][REASON_SANDBOX])
		return REASON_SANDBOX;
	while (reason && !causes[scope][reason])
		reason--;
	return reason;
}

/* Without a lock, for signal handlers: whoever stores last has looked again afterwards. */
static void publish(enum barrier_scope scope)
{
	_Atomic enum reason *shown =
		scope == BARRIER_RDMA ? &barrier_for_rdma : &barrier_for_process;
	enum reason reason;

	do {
		reason = foremost(scope);
		*shown = reason;
	} while (reason != foremost(scope));
}

void barrier_add(enum barrier_scope scope, enum reason reason)
{
	causes[scope][reason]++;
	publish(scope);
}

void barrier_remove(enum barrier_scope scope, enum reason reason)
{
	causes[scope][reason]--;
	publish(scope);
}

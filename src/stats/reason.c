#include "stats/reason.h"

#include <errno.h>

struct reason_text {
	const char *name, *cause, *remedy;
};

static const struct reason_text *text_of(enum reason reason)
{
	static const struct reason_text unknown = { "unknown", "a reason from a newer Shunt", "" };
	static const struct reason_text texts[] = {
#define X(constant, name, cause, remedy) { name, cause, remedy },
		REASONS(X)
#undef X
	};

	return (size_t)reason < ARRAY_SIZE(texts) ? &texts[reason] : &unknown;
}

const char *path_name(enum path path)
{
	static const char *const names[] = { "kernel", "shm", "rdma" };

	return (size_t)path < ARRAY_SIZE(names) ? names[path] : "unknown";
}

const char *reason_name(enum reason reason)
{
	return text_of(reason)->name;
}

const char *reason_cause(enum reason reason)
{
	return text_of(reason)->cause;
}

const char *reason_remedy(enum reason reason)
{
	return text_of(reason)->remedy;
}

bool reason_is_fallback(enum reason reason)
{
	switch (reason) {
	case REASON_NONE:
	case REASON_YOUNG:
	case REASON_OFFERED:
	case REASON_SWITCHING:
	case REASON_RESIZING:
	case REASON_UNKNOWN_WAIT:
	case REASON_NOT_ESTABLISHED:
	case REASON_SHUTDOWN:
	case REASON_PEER_LEFT:
	case REASON_PEER_SEALED:
	case REASON_REQUESTED:
	case REASON_MIRROR_FIRST:
		return false;
	default:
		return reason < REASON_COUNT;
	}
}

bool reason_is_passing(enum reason reason)
{
	return reason == REASON_READER_AWAY || reason == REASON_SHARED ||
	       reason == REASON_HANDED_OFF || reason == REASON_KERNEL_CALL ||
	       reason == REASON_TOO_MANY_OFFERS || reason == REASON_DISABLED ||
	       reason == REASON_CREDENTIALS || reason == REASON_NO_ENTROPY;
}

enum reason reason_of_shortage(int negative_errno)
{
	switch (-negative_errno) {
	case EMFILE:
	case ENFILE:
	case ETOOMANYREFS:
		return REASON_NO_DESCRIPTORS;
	case ENODATA:
		return REASON_NO_ENTROPY;
	case EPERM:
	case EACCES:
	case ENOSYS:
	case EAFNOSUPPORT:
		return REASON_SANDBOX;
	default:
		return REASON_NO_MEMORY;
	}
}

#include "session/handshake.h"

#include <errno.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/at_fork.h"
#include "base/sys.h"
#include "base/unix.h"

/* The descriptors that come with an answer. The second comes only with a new session. */
enum {
	LINK_MEMORY,
	SESSION_MEMORY,
	MEMORY_COUNT
};

_Static_assert(MEMORY_COUNT <= UNIX_MAX_FDS, "they travel in one message");

struct parcel {
	struct shm_message message;
	int fds[MEMORY_COUNT];
};

static uint64_t process_name;

static void reset_in_child(void)
{
	process_name = 0;
}
AT_FORK(reset_in_child);

static struct parcel empty_parcel(void)
{
	return (struct parcel){ .fds = { -1, -1 } };
}

static void close_parcel(const struct parcel *parcel)
{
	for (size_t i = 0; i < MEMORY_COUNT; i++)
		if (parcel->fds[i] >= 0)
			sys_close(parcel->fds[i]);
}

static struct unix_message envelope_of(struct parcel *parcel)
{
	return (struct unix_message){
		&parcel->message, sizeof(parcel->message), parcel->fds, MEMORY_COUNT, false, NULL
	};
}

static int send_parcel(const struct handshake *handshake, struct parcel *parcel)
{
	struct unix_message envelope = envelope_of(parcel);
	long result = process_name ? 0 : sys_unique(&process_name, sizeof(process_name));

	if (result)
		return (int)result;
	parcel->message.magic = SHM_MAGIC;
	parcel->message.version = SHM_VERSION;
	parcel->message.cookie = handshake->own_cookie;
	parcel->message.process = process_name;
	while (envelope.fd_count && parcel->fds[envelope.fd_count - 1] < 0)
		envelope.fd_count--;
	result = unix_send(handshake->connection, &envelope);
	return result < 0 ? (int)result : 0;
}

static enum reason reason_of_error(int error)
{
	return error == -EPIPE || error == -ECONNRESET ? REASON_NO_ANSWER
						       : reason_of_shortage(error);
}

/* A message is one short write, so it arrives whole. The caller closes the parcel in any case. */
static enum reason receive_parcel(const struct handshake *handshake, struct parcel *parcel)
{
	const struct shm_message *message = &parcel->message;
	struct unix_message envelope = envelope_of(parcel);
	const long size = unix_receive(handshake->connection, &envelope);

	if (size == -EAGAIN)
		return REASON_OFFERED;
	if (size <= 0)
		return REASON_NO_ANSWER;
	if (message->magic != SHM_MAGIC)
		return REASON_PROTOCOL;
	if (message->version != SHM_VERSION)
		return REASON_VERSION;
	if ((size_t)size != sizeof(*message))
		return REASON_PROTOCOL;
	if (message->cookie != handshake->owner.cookie)
		return REASON_PEER_UNVERIFIED;
	return envelope.truncated ? REASON_NO_DESCRIPTORS : REASON_NONE;
}

bool is_ring_size(uint32_t size, uint32_t most)
{
	return size >= SHM_MIN_RING && size <= most && is_power_of_two(size);
}

bool is_safe_memory(int fd, size_t size, bool for_writing)
{
	const int refused_seals = for_writing ? F_SEAL_WRITE | F_SEAL_FUTURE_WRITE : 0;
	const int seals = sys_fcntl(fd, F_GET_SEALS, 0);
	struct statfs system = { 0 };
	struct stat file = { 0 };

	return seals >= 0 && seals & F_SEAL_SHRINK && !(seals & refused_seals) &&
	       !sys_call(SYS_fstatfs, fd, &system) && system.f_type == TMPFS_MAGIC &&
	       !sys_call(SYS_fstat, fd, &file) && (size_t)file.st_size == size;
}

enum reason handshake_greet(struct handshake *handshake)
{
	struct parcel hello = empty_parcel();
	int error;

	hello.message.ring_size = handshake->ring_size;
	error = send_parcel(handshake, &hello);
	return error ? reason_of_error(error) : REASON_OFFERED;
}

/* With no session yet, the connection becomes the wake socket of a new one. */
static int join(struct handshake *handshake, struct session *session,
		const struct session_identity *identity, enum shm_side side,
		const struct parcel *answer)
{
	int error = 0;

	if (!session)
		error = session_create(&session, identity, handshake->connection,
				       answer->fds[SESSION_MEMORY]);
	if (error)
		return error;
	error = handshake->kind->attach(handshake, session, side, answer->fds[LINK_MEMORY],
					answer->message.ring_size);
	if (error)
		session_leave(session, NULL);
	return error;
}

static int make_session_memory(struct session_identity *identity, struct parcel *answer)
{
	const int error = sys_unique(&identity->name, sizeof(identity->name));

	identity->name |= 1;
	answer->fds[SESSION_MEMORY] =
		error ? error : sys_memfd("shunt-session", sizeof(struct session_memory));
	return answer->fds[SESSION_MEMORY] < 0 ? answer->fds[SESSION_MEMORY] : 0;
}

uint32_t agree_on_ring_size(uint32_t most, uint32_t own, uint32_t peers)
{
	if (!is_ring_size(peers, most))
		return own ? own : SHM_DEFAULT_RING;
	return own ? (uint32_t)min_u64(own, peers) : peers;
}

static int host_link(struct handshake *handshake, const struct shm_message *hello,
		     struct parcel *answer)
{
	struct session_identity identity = { hello->process, handshake->owner.uid, 0, SHM_HOST };
	struct session *session = session_find(&identity);
	int error = session ? 0 : make_session_memory(&identity, answer);

	if (error)
		return error;
	if (session)
		identity = session->identity;
	answer->message.session = identity.name;
	answer->message.session_side = !identity.side;
	answer->message.ring_size = agree_on_ring_size(handshake->kind->max_ring,
						       handshake->ring_size, hello->ring_size);
	answer->fds[LINK_MEMORY] =
		sys_memfd("shunt-link", handshake->kind->memory_size(answer->message.ring_size));
	if (answer->fds[LINK_MEMORY] < 0)
		return answer->fds[LINK_MEMORY];
	error = join(handshake, session, &identity, SHM_HOST, answer);
	return error ? error : send_parcel(handshake, answer);
}

enum reason handshake_answer(struct handshake *handshake)
{
	struct parcel hello = empty_parcel(), answer = empty_parcel();
	enum reason reason = receive_parcel(handshake, &hello);

	if (reason == REASON_NONE) {
		const int error = host_link(handshake, &hello.message, &answer);

		reason = error ? reason_of_error(error) : REASON_NONE;
	} else if (reason == REASON_VERSION) {
		/* An empty answer, whose version tells the guest why. */
		send_parcel(handshake, &answer);
	}
	close_parcel(&hello);
	close_parcel(&answer);
	return reason;
}

static enum reason visit_link(struct handshake *handshake, const struct parcel *answer)
{
	const struct shm_message *message = &answer->message;
	const struct session_identity identity = { message->process, handshake->owner.uid,
						   message->session,
						   message->session_side ? SHM_GUEST : SHM_HOST };
	struct session *session = NULL;
	int error;

	if (!message->session || !is_ring_size(message->ring_size, handshake->kind->max_ring) ||
	    (handshake->ring_size && message->ring_size > handshake->ring_size) ||
	    !is_safe_memory(answer->fds[LINK_MEMORY],
			    handshake->kind->memory_size(message->ring_size), true))
		return REASON_PROTOCOL;
	if (answer->fds[SESSION_MEMORY] < 0) {
		session = session_find(&identity);
		/* We let go of that session while the answer was on its way. */
		if (!session)
			return REASON_PEER_LEFT;
	} else if (!is_safe_memory(answer->fds[SESSION_MEMORY], sizeof(struct session_memory),
				   true)) {
		return REASON_PROTOCOL;
	}
	error = join(handshake, session, &identity, SHM_GUEST, answer);
	return error ? reason_of_error(error) : REASON_NONE;
}

enum reason handshake_finish(struct handshake *handshake)
{
	struct parcel answer = empty_parcel();
	enum reason reason = receive_parcel(handshake, &answer);

	if (reason == REASON_NONE)
		reason = visit_link(handshake, &answer);
	close_parcel(&answer);
	return reason;
}

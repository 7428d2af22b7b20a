#include "socket/holders.h"

#include <errno.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <sys/stat.h>

#include "base/at_fork.h"
#include "base/clock.h"
#include "base/netlink.h"
#include "base/sys.h"
#include "base/thread.h"

#define FIRST_CHECK_INTERVAL MILLISECOND
#define LAST_CHECK_INTERVAL (200 * MILLISECOND)

/*
 * Each kind of claim has a range, and these fields within it:
 *
 *   pending    since, a serial number
 *   message    the receiving socket's inode or 0, the pid that made the channel, a serial number
 *   outsider   none: the holder may be in another pid namespace, where no search reaches
 *   program    since; it runs to the range's end, so that several merge into the earliest
 */
#define RANGE_SIZE (UINT64_C(1) << 60)
#define PENDING_CLAIMS (1 * RANGE_SIZE)
#define MESSAGE_CLAIMS (2 * RANGE_SIZE)
#define OUTSIDER_CLAIM (3 * RANGE_SIZE)
#define PROGRAM_CLAIMS (4 * RANGE_SIZE)
#define PENDING_SERIAL_BITS 24
#define MESSAGE_SERIAL_BITS 6
#define PID_BITS 22
#define INODE_SHIFT (PID_BITS + MESSAGE_SERIAL_BITS)
#define LOW_BITS(value, count) ((value) & ((UINT64_C(1) << (count)) - 1))

static _Atomic unsigned int open_hand_offs;
static _Atomic uint32_t last_serial;

/* A length of 0 has no end. */
static int lock_range(int fd, int command, struct flock *lock, struct claim range)
{
	int error;

	lock->l_whence = SEEK_SET;
	lock->l_start = (off_t)range.start;
	lock->l_len = (off_t)range.length;
	do
		error = (int)sys_call(SYS_fcntl, fd, command, lock);
	while (error == -EINTR);
	return error;
}

int socket_lock(int fd, int command, short type, uint64_t byte)
{
	struct flock lock = { .l_type = type };
	const int error = lock_range(fd, command, &lock, (struct claim){ byte, 1 });

	if (error || command != F_GETLK || lock.l_type == F_UNLCK)
		return error;
	/* A holder in another pid namespace has no number here. */
	return lock.l_pid > 0 ? lock.l_pid : 1;
}

/* The kernel keeps one owner's locks in order. */
uint64_t socket_find_lock(int fd, uint64_t start, uint64_t length)
{
	struct flock lock = { .l_type = F_WRLCK };

	if (lock_range(fd, F_GETLK, &lock, (struct claim){ start, length }))
		return start;
	return lock.l_type == F_UNLCK ? 0 : max_u64((uint64_t)lock.l_start, start);
}

bool holders_claim_reset(int fd)
{
	bool is_first;

	if (socket_lock(fd, F_SETLK, F_WRLCK, SOCKET_LOCK_RESET_TURN) == -EAGAIN)
		return false;
	is_first = socket_lock(fd, F_GETLK, F_WRLCK, SOCKET_LOCK_RESET_GIVEN) <= 0;
	socket_lock(fd, F_OFD_SETLK, F_RDLCK, SOCKET_LOCK_RESET_GIVEN);
	socket_lock(fd, F_SETLK, F_UNLCK, SOCKET_LOCK_RESET_TURN);
	return is_first;
}

uint64_t socket_inode(int fd)
{
	struct stat status = { 0 };

	return !sys_call(SYS_fstat, fd, &status) && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

/* Asks the kernel for the first word of one attribute of a Unix socket. */
static int ask_unix(uint64_t inode, uint32_t show, uint16_t type, uint32_t *value)
{
	const struct {
		struct nlmsghdr header;
		struct unix_diag_req query;
	} request = { { .nlmsg_len = sizeof(request),
			.nlmsg_type = SOCK_DIAG_BY_FAMILY,
			.nlmsg_flags = NLM_F_REQUEST },
		      { .sdiag_family = AF_UNIX,
			.udiag_ino = (uint32_t)inode,
			.udiag_show = show,
			.udiag_cookie = { UINT32_MAX, UINT32_MAX } } };
	struct {
		struct nlmsghdr header;
		struct unix_diag_msg socket;
		struct rtattr attribute;
		uint32_t value;
	} reply = { 0 };
	const long length =
		netlink_ask(NETLINK_SOCK_DIAG, &request, sizeof(request), &reply, sizeof(reply));

	if (length < 0)
		return (int)length;
	if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
		return -ENOENT;
	*value = reply.attribute.rta_type == type ? reply.value : 0;
	return 0;
}

/* The process that made the other end, or both: 0 if it is in another pid namespace. */
static int maker_of(int carrier)
{
	struct ucred peer = { 0 };

	/* A datagram socket that is not one of a pair has no record, so it could be the first. */
	if (sys_getsockopt(carrier, SOL_SOCKET, SO_PEERCRED, &peer, sizeof(peer)) ||
	    peer.uid == (uid_t)-1)
		return 1;
	return peer.pid;
}

static struct claim pending_claim(uint64_t since)
{
	/* Spreads the processes' counters far apart. */
	const uint32_t serial = (uint32_t)sys_getpid() * 0x9e3779b1U + ++last_serial;

	return (struct claim){ PENDING_CLAIMS + (since << PENDING_SERIAL_BITS) +
				       LOW_BITS(serial, PENDING_SERIAL_BITS),
			       1 };
}

struct claim claim_for_child(void)
{
	return pending_claim(procfs_now());
}

struct claim claim_for_self(void)
{
	return pending_claim(0);
}

struct claim claim_for_programs(uint64_t since)
{
	return (struct claim){ PROGRAM_CLAIMS + since, RANGE_SIZE - since - 1 };
}

struct claim claim_for_message(int carrier)
{
	const uint64_t maker = (uint64_t)maker_of(carrier);
	uint32_t receiver = 0;

	if (!maker)
		return (struct claim){ OUTSIDER_CLAIM, 1 };
	ask_unix(socket_inode(carrier), UDIAG_SHOW_PEER, UNIX_DIAG_PEER, &receiver);
	return (struct claim){ MESSAGE_CLAIMS + ((uint64_t)receiver << INODE_SHIFT) +
				       (LOW_BITS(maker, PID_BITS) << MESSAGE_SERIAL_BITS),
			       1 };
}

uint64_t claim_since(uint64_t start)
{
	if (start < MESSAGE_CLAIMS)
		return start % RANGE_SIZE >> PENDING_SERIAL_BITS;
	return start >= PROGRAM_CLAIMS ? start - PROGRAM_CLAIMS : 0;
}

static bool is_for_message(struct claim claim)
{
	return claim.start >= MESSAGE_CLAIMS && claim.start < OUTSIDER_CLAIM;
}

int claim_place(int fd, struct claim claim)
{
	/* Each receiver releases one, so each message needs its own. */
	while (is_for_message(claim) && socket_find_lock(fd, claim.start, 1))
		if (!LOW_BITS(++claim.start, MESSAGE_SERIAL_BITS))
			claim.start = OUTSIDER_CLAIM;
	return lock_range(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK }, claim);
}

void claim_release(int fd, struct claim claim)
{
	lock_range(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK }, claim);
}

int holders_relock(const struct holders *holders, int fd)
{
	return holders->locked ? socket_lock(fd, F_SETLK, F_RDLCK, SOCKET_LOCK_HOLDER) : 0;
}

void holders_lock(struct holders *holders, int fd)
{
	if (holders->locked || process_is_vfork_child())
		return;
	holders->locked = true;
	holders->lost |= holders_relock(holders, fd) != 0;
}

void holders_identify(struct holders *holders, int fd)
{
	if (!holders->query.inode)
		holders->query.inode = socket_inode(fd);
}

void holders_replace(struct holders *holders, int fd)
{
	holders->query.inode = 0;
	holders_relock(holders, fd);
}

void holders_add(struct holders *holders, int fd, uint64_t since)
{
	if (holders->shared)
		since = min_u64(since, holders->query.shared_since);
	holders_lock(holders, fd);
	holders->shared = true;
	procfs_outdate();
	holders->query = (struct procfs_query){ .inode = holders->query.inode,
						.shared_since = since,
						.first_search = 1 };
	holders->check_interval = FIRST_CHECK_INTERVAL;
	holders->next_check = 0;
}

void holders_add_claimed(struct holders *holders, int fd, struct claim claim)
{
	holders_add(holders, fd, claim_since(claim.start));
	holders->foreign |= claim.start >= MESSAGE_CLAIMS;
	holders->lost |= claim_place(fd, claim) != 0;
}

static void claim_for_anybody(int fd, bool may_be_outsider)
{
	claim_place(fd,
		    may_be_outsider ? (struct claim){ OUTSIDER_CLAIM, 1 } : claim_for_programs(0));
}

void holders_note_inherited(int fd)
{
	if (!socket_find_lock(fd, MESSAGE_CLAIMS, 0))
		claim_for_anybody(fd, !sys_call(SYS_getppid));
}

static uint64_t find_message_claim(int fd, uint64_t receiver)
{
	return socket_find_lock(fd, MESSAGE_CLAIMS + (LOW_BITS(receiver, 32) << INODE_SHIFT),
				UINT64_C(1) << INODE_SHIFT);
}

void holders_note_received(int fd, int carrier, bool only_peeked)
{
	const uint64_t receiver = carrier < 0 ? 0 : socket_inode(carrier);
	uint64_t claimed = receiver ? find_message_claim(fd, receiver) : 0;

	/* A sender that could not tell where its message went may have sent it to another. */
	if (!claimed) {
		claim_for_anybody(fd, receiver && !maker_of(carrier));
		claimed = receiver ? find_message_claim(fd, 0) : 0;
	}
	if (claimed && !only_peeked)
		claim_release(fd, (struct claim){ claimed, 1 });
}

void holders_begin_hand_off(void)
{
	open_hand_offs++;
}

void holders_end_hand_off(void)
{
	procfs_outdate();
	open_hand_offs--;
}

void holders_forget(void)
{
	open_hand_offs = 0;
	procfs_forget();
}
AT_FORK(holders_forget);

bool holders_have_lock(int fd)
{
	return socket_find_lock(fd, SOCKET_LOCK_HOLDER, 0);
}

bool holders_include_shunt(int fd)
{
	/* A claim is placed while a lock is held, and released once one is held again. */
	return socket_find_lock(fd, SOCKET_LOCK_HOLDER, 1) ||
	       socket_find_lock(fd, PENDING_CLAIMS, RANGE_SIZE) ||
	       socket_find_lock(fd, SOCKET_LOCK_HOLDER, 1);
}

/* What a claim says without a search. Widens the query to whoever it may stand for. */
static enum others weigh_claim(uint64_t byte, struct procfs_query *query)
{
	const uint64_t fields = byte % RANGE_SIZE;
	const int maker = (int)LOW_BITS(fields >> MESSAGE_SERIAL_BITS, PID_BITS);
	uint64_t *since = &query->since;
	uint32_t queued = 0;
	int error;

	if (byte < MESSAGE_CLAIMS) {
		*since = min_u64(*since, claim_since(byte));
		/* A child that lives releases it in a moment, so a search would be wasted. */
		return procfs_now() - *since < PROCFS_TICKS_PER_SECOND ? OTHERS_PRESENT
								       : OTHERS_NONE;
	}
	if (byte >= PROGRAM_CLAIMS) {
		*since = min_u64(*since, claim_since(byte));
		return OTHERS_NONE;
	}
	if (byte >= OUTSIDER_CLAIM || !(fields >> INODE_SHIFT))
		return OTHERS_POSSIBLE;
	*since = min_u64(*since, procfs_start_time(maker));
	query->only_heirs &= maker == process_id;
	/* No process shows a descriptor that is still in a message. */
	error = ask_unix(fields >> INODE_SHIFT, UDIAG_SHOW_RQLEN, UNIX_DIAG_RQLEN, &queued);
	if (error && error != -ENOENT)
		return OTHERS_POSSIBLE;
	return queued ? OTHERS_PRESENT : OTHERS_NONE;
}

/* From the lowest claim on. */
static enum others weigh_claims(struct holders *holders, int fd, uint64_t byte)
{
	enum others others = OTHERS_NONE;

	holders->query.since = UINT64_MAX;
	holders->query.only_heirs = true;
	while (byte) {
		holders->foreign |= byte >= MESSAGE_CLAIMS;
		/* An earlier search may have been made while the message was on its way. */
		if (byte >= MESSAGE_CLAIMS && byte < PROGRAM_CLAIMS &&
		    holders->query.first_search == 1)
			holders->query.first_search = 0;
		others = weigh_claim(byte, &holders->query);
		byte = others || byte >= PROGRAM_CLAIMS ? 0 : socket_find_lock(fd, byte + 1, 0);
	}
	return others;
}

/* In one call, so that a claim cannot turn into a lock unseen. */
static uint64_t find_first(struct holders *holders, int fd)
{
	uint64_t first = socket_find_lock(fd, SOCKET_LOCK_OPTION, 0);

	if (first != SOCKET_LOCK_OPTION)
		return first;
	first = socket_find_lock(fd, SOCKET_LOCK_HOLDER, 0);
	holders->set_option = first != SOCKET_LOCK_HOLDER;
	return first;
}

static bool has_lock_below(const struct holders *holders, int fd, uint64_t byte)
{
	const uint64_t start = holders->set_option ? SOCKET_LOCK_HOLDER : SOCKET_LOCK_OPTION;

	return socket_find_lock(fd, start, byte - start);
}

static enum others expect_new_search(struct holders *holders, enum others others)
{
	holders->query.first_search = 0;
	return others;
}

enum others holders_find_others(struct holders *holders, int fd)
{
	const uint64_t first = holders->lost ? 0 : find_first(holders, fd);
	enum procfs_verdict verdict;
	enum others others;

	if (!first)
		return holders->lost ? OTHERS_POSSIBLE : OTHERS_NONE;
	/* Only a search is worth a look for the locks that a claim may hide. */
	others = open_hand_offs || first < PENDING_CLAIMS ||
				 ((first < PROGRAM_CLAIMS || procfs_is_outdated()) &&
				  has_lock_below(holders, fd, first))
			 ? OTHERS_PRESENT
			 : weigh_claims(holders, fd, first);
	if (others)
		return expect_new_search(holders, others);
	holders_identify(holders, fd);
	verdict = procfs_find_holder(&holders->query);
	if (verdict != PROCFS_NONE && verdict != PROCFS_UNKNOWN)
		return OTHERS_PRESENT;
	/* A holder that the search did not look into may have taken its lock meanwhile. */
	if (has_lock_below(holders, fd, first))
		return expect_new_search(holders, OTHERS_PRESENT);
	if (verdict == PROCFS_UNKNOWN)
		return OTHERS_POSSIBLE;
	claim_release(fd, (struct claim){ PENDING_CLAIMS, 0 });
	return OTHERS_NONE;
}

bool holders_may_leave_soon(const struct holders *holders)
{
	return holders->shared && holders->check_interval < LAST_CHECK_INTERVAL;
}

void holders_check(struct holders *holders, int fd, uint64_t now)
{
	holders->next_check = now + holders->check_interval;
	holders->check_interval = min_u64(2 * holders->check_interval, LAST_CHECK_INTERVAL);
	if (!holders_find_others(holders, fd))
		holders->shared = holders->foreign = false;
}

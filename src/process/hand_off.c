#include "process/hand_off.h"

#include <errno.h>

#include "base/ownfd.h"
#include "base/sys.h"
#include "process/adopt.h"
#include "process/descriptor.h"
#include "process/epoll_file.h"
#include "process/process.h"
#include "process/relay/relay.h"
#include "process/spawn_actions.h"
#include "process/udp_file.h"
#include "tcp/courier.h"
#include "tcp/loan.h"
#include "wait/epoll.h"

static void init(struct hand_off *hand_off, enum hand_off_kind kind, int carrier)
{
	hand_off->kind = kind;
	hand_off->in_vfork_child = hand_off->begun = false;
	hand_off->error = 0;
	hand_off->actions = NULL;
	hand_off->carrier = carrier;
	hand_off->loans = NULL;
	hand_off->loan_count = hand_off->loan_room = 0;
	hand_off->loan_memory.mapping = hand_off->argument_memory.mapping = NULL;
}

static void begin(struct hand_off *hand_off)
{
	if (hand_off->begun)
		return;
	hand_off->begun = true;
	/* A vfork child is the new holder itself, and may never come back to end anything. */
	if (!hand_off->in_vfork_child || hand_off->kind != HAND_OFF_EXEC)
		holders_begin_hand_off();
	if (hand_off->kind == HAND_OFF_MESSAGE)
		hand_off->claim = claim_for_message(hand_off->carrier);
	else if (hand_off->kind == HAND_OFF_EXEC)
		hand_off->claim = claim_for_programs(procfs_start_time(sys_getpid()));
	else
		hand_off->claim = claim_for_programs(procfs_now());
}

static struct loan *find_loan(const struct hand_off *hand_off, const struct tcp *tcp)
{
	for (size_t i = 0; i < hand_off->loan_count; i++)
		if (hand_off->loans[i].tcp == tcp)
			return &hand_off->loans[i];
	return NULL;
}

static bool reserve_loans(struct hand_off *hand_off, size_t count)
{
	if (!hand_off->loans)
		hand_off->loans = scratch_take(&hand_off->loan_memory,
					       hand_off->loan_room * sizeof(struct loan));
	return hand_off->loans && hand_off->loan_count + count <= hand_off->loan_room;
}

/* Takes the result of relay_get_stand_in(). Makes no loan if the real socket will do. */
static int lend(struct hand_off *hand_off, struct tcp *tcp, int stand_in)
{
	struct stream *stream = &tcp->stream;

	if (stand_in == -ENOENT)
		holders_add_claimed(&stream->eligibility.holders, stream->pollable.fd,
				    hand_off->claim);
	if (stand_in < 0)
		return stand_in == -ENOENT ? 0 : stand_in;
	if (!reserve_loans(hand_off, 1)) {
		sys_close(stand_in);
		return -ENOMEM;
	}
	hand_off->loans[hand_off->loan_count++] = (struct loan){ tcp, stand_in };
	if (!hand_off->in_vfork_child)
		file_hold(&tcp->file);
	return 0;
}

/* With its locks. */
static void seal(struct tcp *tcp, struct claim claim)
{
	struct stream *stream = &tcp->stream;

	holders_add(&stream->eligibility.holders, stream->pollable.fd, claim_since(claim.start));
	stream->eligibility.holders.foreign = true;
	blocking_forget(&tcp->blocking);
	if (stream->link || stream->offer)
		stream_bar(stream, BLOCKER_HANDED_OFF);
	stream_restore_linger(stream);
	courier_cancel_close(stream);
	loan_settle(stream);
}

/* `fd` is the caller's descriptor for the socket, which in a vfork child is not the stream's. */
static void give_tcp(struct hand_off *hand_off, struct tcp *tcp, int fd)
{
	struct stream *stream = &tcp->stream;
	int own_fd;

	if (tcp->listening || hand_off->error || find_loan(hand_off, tcp))
		return;
	begin(hand_off);
	stream_lock(stream);
	own_fd = stream->pollable.fd;
	if (hand_off->in_vfork_child)
		stream->pollable.fd = fd;
	seal(tcp, hand_off->claim);
	hand_off->error = lend(hand_off, tcp, relay_get_stand_in(stream, hand_off->claim));
	stream->pollable.fd = own_fd;
	stream_unlock(stream);
}

static void give_udp(struct hand_off *hand_off, struct udp *udp, int fd)
{
	begin(hand_off);
	dgram_lock(&udp->dgram);
	holders_add_claimed(&udp->dgram.eligibility.holders, fd, hand_off->claim);
	dgram_unlock(&udp->dgram);
	udp_give(udp, fd, hand_off->in_vfork_child);
}

static void give(struct hand_off *hand_off, struct file *file, int fd)
{
	if (tcp_of(file))
		give_tcp(hand_off, tcp_of(file), fd);
	else if (udp_of(file))
		give_udp(hand_off, udp_of(file), fd);
	if (file_is_socket(file))
		epoll_share(file->pollable, hand_off->in_vfork_child ? fd : -1);
}

static bool is_inherited(const struct hand_off *hand_off, int fd)
{
	const int flags = sys_fcntl(fd, F_GETFD, 0);

	return flags >= 0 && (!(flags & FD_CLOEXEC) || spawn_actions_copy(hand_off->actions, fd));
}

static void start_relay(struct hand_off *hand_off, struct relay_batch *batch)
{
	relay_start(batch);
	for (size_t i = 0; i < batch->count; i++) {
		const struct relay_setup *setup = &batch->setups[i];

		/* A socket that this fails for is tried again by itself. */
		lend(hand_off, container_of(setup->stream, struct tcp, stream), setup->stand_in);
		stream_unlock(setup->stream);
	}
	batch->count = 0;
}

/* Needs files_lock. Lends the sockets with unread bytes through as few relays as can be. */
static void lend_inherited(struct hand_off *hand_off)
{
	struct relay_batch batch = { 0 };

	for (int fd = 0; fd < vfork_table_end(false); fd++) {
		struct tcp *tcp = tcp_of(vfork_file_at(false, fd));
		bool is_prepared = false;

		if (!tcp || tcp->stream.pollable.fd != fd)
			continue;
		stream_lock(&tcp->stream);
		if (stream_needs_wrappers(&tcp->stream) && is_inherited(hand_off, fd)) {
			begin(hand_off);
			seal(tcp, hand_off->claim);
			is_prepared = relay_prepare(&batch, &tcp->stream, hand_off->claim);
		}
		if (!is_prepared)
			stream_unlock(&tcp->stream);
		else if (relay_is_full(&batch))
			start_relay(hand_off, &batch);
	}
	if (batch.count)
		start_relay(hand_off, &batch);
}

/* Needs files_lock. */
static void give_inherited(struct hand_off *hand_off)
{
	const bool in_child = hand_off->in_vfork_child;
	bool may_batch = !in_child;

	hand_off->loan_room = (size_t)vfork_table_end(in_child);
	for (int fd = 0; fd < vfork_table_end(in_child); fd++) {
		struct file *listed = vfork_file_at(false, fd);

		if ((!in_child && !listed) || !is_inherited(hand_off, fd))
			continue;
		if (may_batch && tcp_of(listed) && tcp_needs_wrappers(tcp_of(listed))) {
			lend_inherited(hand_off);
			may_batch = false;
		}
		give(hand_off, vfork_file_at(in_child, fd), fd);
		epoll_hand_off(listed, in_child);
	}
}

/* This process goes on using the real socket, through a descriptor that no child inherits. */
static void put_stand_in(struct hand_off *hand_off, struct loan *loan)
{
	struct file *file = &loan->tcp->file;
	struct claim claim = { 0 };

	if (!hand_off->in_vfork_child)
		hand_off->error = file_go_private(file);
	if (hand_off->error)
		return;
	lock_take(&files_lock);
	if (!hand_off->in_vfork_child)
		claim = file_cover_lock(file);
	descriptor_put_behind(file, loan->stand_in, hand_off->in_vfork_child);
	file_restore_lock(file, claim);
	lock_drop(&files_lock);
	sys_close(loan->stand_in);
	loan->stand_in = -1;
	if (hand_off->kind == HAND_OFF_EXEC && !hand_off->in_vfork_child)
		epoll_share_stand_in(file->pollable);
}

int hand_off_in_place(struct hand_off *hand_off)
{
	thread_enter();
	for (size_t i = 0; i < hand_off->loan_count && !hand_off->error; i++)
		put_stand_in(hand_off, &hand_off->loans[i]);
	/* The memory is the parent's too, and would be lost to it. */
	if (hand_off->in_vfork_child && !hand_off->error) {
		hand_off->loan_count = 0;
		scratch_drop(&hand_off->loan_memory);
	}
	thread_leave();
	return hand_off->error;
}

static void expect_close(struct tcp *tcp, void *context)
{
	struct stream *stream = &tcp->stream;

	(void)context;
	stream_lock(stream);
	if (stream->link && !(stream->eligibility.barred & BLOCKER_HANDED_OFF))
		stream_expect_close(stream);
	stream_unlock(stream);
}

/* If there may be something to hand off, enters Shunt and takes files_lock. */
static bool enter(struct hand_off *hand_off)
{
	if (thread_is_inside() || !process_is_tracking() || list_is_empty(&files))
		return false;
	thread_enter();
	hand_off->in_vfork_child = process_is_vfork_child();
	lock_take(&files_lock);
	return true;
}

static void leave(void)
{
	lock_drop(&files_lock);
	thread_leave();
}

/* A vfork child's parent has seen to it. */
static void exclude_control(struct hand_off *hand_off)
{
	hand_off->excludes_control = descriptor_may_be_borrowed();
	if (hand_off->excludes_control)
		control_exclude();
}

int hand_off_begin_exec(struct hand_off *hand_off)
{
	init(hand_off, HAND_OFF_EXEC, -1);
	exclude_control(hand_off);
	if (!enter(hand_off))
		return 0;
	give_inherited(hand_off);
	if (!hand_off->in_vfork_child && !hand_off->error) {
		tcp_for_each(expect_close, NULL);
		udp_retire_all(BLOCKER_HANDED_OFF, false);
	}
	leave();
	return hand_off_in_place(hand_off);
}

/* Needs files_lock. Counts the descriptors that are to be stand-ins, and lists them if it can. */
static size_t list_swaps(const struct hand_off *hand_off, struct spawn_swap *swaps)
{
	size_t count = 0;

	for (int fd = 0; fd < vfork_table_end(hand_off->in_vfork_child); fd++) {
		const struct loan *loan =
			find_loan(hand_off, tcp_of(vfork_file_at(hand_off->in_vfork_child, fd)));

		if (loan && swaps)
			swaps[count] = (struct spawn_swap){ fd, loan->stand_in };
		count += loan != NULL;
	}
	return count;
}

/* Other threads go on using the real sockets, so only the child's descriptors may change. */
static int extend_actions(struct hand_off *hand_off)
{
	const size_t count = list_swaps(hand_off, NULL);
	struct scratch memory;
	struct spawn_swap *swaps = scratch_take(&memory, count * sizeof(*swaps));
	int error = -ENOMEM;

	if (swaps) {
		list_swaps(hand_off, swaps);
		error = spawn_actions_extend(&hand_off->own_actions, &hand_off->argument_memory,
					     hand_off->actions, swaps, count);
		hand_off->actions = &hand_off->own_actions;
	}
	scratch_drop(&memory);
	return error;
}

int hand_off_set_actions(struct hand_off *hand_off, const posix_spawn_file_actions_t *actions)
{
	scratch_drop(&hand_off->argument_memory);
	hand_off->actions = actions;
	if (hand_off->loan_count && !hand_off->error && enter(hand_off)) {
		hand_off->error = extend_actions(hand_off);
		leave();
	}
	return hand_off->error;
}

int hand_off_begin_spawn(struct hand_off *hand_off, const posix_spawn_file_actions_t *actions)
{
	init(hand_off, HAND_OFF_SPAWN, -1);
	hand_off->actions = actions;
	exclude_control(hand_off);
	if (!enter(hand_off))
		return 0;
	give_inherited(hand_off);
	leave();
	return hand_off_set_actions(hand_off, actions);
}

void hand_off_to_sandbox(void)
{
	struct hand_off hand_off;
	struct claim claim = { 0 };

	if (!enter(&hand_off))
		return;
	list_for_each(node, &files) {
		struct file *file = container_of(node, struct file, node);

		if (!file_is_socket(file) || !file->ops->holders(file)->shared)
			continue;
		if (!claim.length)
			claim = claim_for_programs(procfs_start_time(process_id));
		claim_place(file->pollable->fd, claim);
	}
	leave();
}

void hand_off_to_vfork_child(int fd)
{
	struct hand_off hand_off;

	init(&hand_off, HAND_OFF_EXEC, -1);
	if (!enter(&hand_off))
		return;
	hand_off.loan_room = 1;
	give(&hand_off, vfork_file_at(true, fd), fd);
	leave();
	hand_off_in_place(&hand_off);
}

/* Needs files_lock. */
static void leave_to_relay(struct tcp *tcp, void *context)
{
	struct stream *stream = &tcp->stream;
	const int *fd = context;
	int stand_in = -1;

	if ((*fd >= 0 && !file_is_at(&tcp->file, *fd)) || tcp->file.private_fd >= 0)
		return;
	stream_lock(stream);
	loan_settle(stream);
	if (stream->link)
		stand_in = relay_get_stand_in(stream,
					      claim_for_programs(procfs_start_time(process_id)));
	if (stand_in >= 0) {
		relay_move_settings(stream->pollable.fd, stand_in,
				    stream->eligibility.holders.shared);
		stream_leave_to_relay(stream);
		descriptor_put_behind(&tcp->file, stand_in, false);
		sys_close(stand_in);
		tcp->file.inode = 0;
		tcp->file.is_stand_in = true;
		tcp->may_be_stand_in = false;
		holders_replace(&stream->eligibility.holders, stream->pollable.fd);
	}
	stream_unlock(stream);
	if (stand_in >= 0)
		epoll_review(&stream->pollable);
}

void hand_off_to_kernel(int fd)
{
	struct hand_off hand_off;

	if (!enter(&hand_off))
		return;
	if (!hand_off.in_vfork_child)
		tcp_for_each(leave_to_relay, &fd);
	leave();
}

void hand_off_file_to_kernel(struct file *file)
{
	struct tcp *tcp = tcp_of(file);
	struct udp *udp = udp_of(file);

	if (tcp) {
		stream_hold(&tcp->stream, BOTH_DIRECTIONS, BLOCKER_KERNEL_CALL, FOREVER);
	} else {
		dgram_lock(&udp->dgram);
		dgram_hold(&udp->dgram, BOTH_DIRECTIONS, BLOCKER_KERNEL_CALL);
		dgram_unlock(&udp->dgram);
	}
	lock_take(&files_lock);
	if (tcp)
		leave_to_relay(tcp, &(int){ -1 });
	else
		udp_requeue(udp, NULL);
	lock_drop(&files_lock);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): other visitors write through it. */
static bool is_not_served(int *fd, void *context)
{
	(void)context;
	return !file_peek(*fd);
}

static bool give_in_message(int *fd, void *context)
{
	struct hand_off *hand_off = context;
	struct file *file = file_get(*fd);
	const struct loan *loan;

	if (!file)
		return true;
	give(hand_off, file, *fd);
	epoll_hand_off(file, false);
	loan = find_loan(hand_off, tcp_of(file));
	if (loan)
		*fd = loan->stand_in;
	file_put(file);
	return !hand_off->error;
}

bool hand_off_is_needed(struct msghdr *message)
{
	return process_is_tracking() && !message_visit_descriptors(message, is_not_served, NULL);
}

int hand_off_begin_message(struct hand_off *hand_off, int carrier, struct msghdr *message)
{
	void *control;

	init(hand_off, HAND_OFF_MESSAGE, carrier);
	if (!hand_off_is_needed(message))
		return 0;
	control = scratch_take(&hand_off->argument_memory, message->msg_controllen);
	if (!control)
		return -ENOMEM;
	message->msg_control = memcpy(control, message->msg_control, message->msg_controllen);
	hand_off->loan_room = message->msg_controllen / sizeof(int);
	thread_enter();
	message_visit_descriptors(message, give_in_message, hand_off);
	thread_leave();
	return hand_off->error;
}

static void take_back(const struct hand_off *hand_off, const struct loan *loan)
{
	struct file *file = &loan->tcp->file;

	if (loan->stand_in >= 0) {
		sys_close(loan->stand_in);
	} else if (!hand_off->in_vfork_child) {
		const struct claim claim = file_cover_lock(file);

		lock_take(&files_lock);
		descriptor_put_behind(file, file->private_fd, false);
		lock_drop(&files_lock);
		file_go_public(file);
		file_restore_lock(file, claim);
	}
	if (!hand_off->in_vfork_child)
		file_put(file);
}

void hand_off_end(struct hand_off *hand_off)
{
	if (hand_off->begun) {
		thread_enter();
		for (size_t i = 0; i < hand_off->loan_count; i++)
			take_back(hand_off, &hand_off->loans[i]);
		if (!hand_off->in_vfork_child || hand_off->kind != HAND_OFF_EXEC)
			holders_end_hand_off();
		hand_off->begun = false;
		thread_leave();
	}
	if (hand_off->excludes_control)
		control_admit();
	hand_off->excludes_control = false;
	scratch_drop(&hand_off->loan_memory);
	scratch_drop(&hand_off->argument_memory);
}

/* Transmit stamps for datagrams that go by a fast path, and their keys among the kernel's. */
#include "base/sys.h"
#include "udp/route.h"

static bool has_keys(const struct dgram *dgram)
{
	return dgram->options.stamping.flags & SOF_TIMESTAMPING_OPT_ID;
}

/* The kernel's entries go first. To take an ICMP error from there would clear the socket's. */
static bool catch_up_with_kernel(struct dgram *dgram)
{
	if (!dgram->options.queues_errors)
		error_queue_absorb(&dgram->errors, dgram_fd(dgram));
	else if (sys_poll_one(dgram_fd(dgram), 0) & POLLERR)
		return false;
	dgram->sender.is_caught_up = true;
	return true;
}

void stamps_note_options(struct dgram *dgram)
{
	if (dgram->sender.has_keys != has_keys(dgram)) {
		if (dgram->sender.has_keys && dgram->pollable.managed)
			catch_up_with_kernel(dgram);
		error_queue_restart_keys(&dgram->errors);
		dgram->sender.kernel_keys = dgram->sender.fast_keys = 0;
	}
	dgram->sender.has_keys = has_keys(dgram);
	if (dgram->options.stamping.flags)
		error_queue_use(&dgram->errors, dgram_fd(dgram));
}

bool stamps_allow_fast_send(struct dgram *dgram, struct route *route,
			    const struct stamp_request *request)
{
	/* The kernel stamps its own copy. */
	if (route->flags & DATAGRAM_MIRRORED)
		return true;
	if (request->flags & STAMPING_HARDWARE &&
	    (route->transport->uses_device || endpoint_is_multicast(&route->flow.remote))) {
		route_bypass(dgram, route, dgram_blame(dgram, SOCKET_OPTION_STAMPING));
		return false;
	}
	if (!error_queue_is_used(&dgram->errors))
		error_queue_use(&dgram->errors, dgram_fd(dgram));
	if (!dgram->pollable.managed)
		dgram_want_upkeep(dgram);
	dgram->sender.makes_stamps = true;
	/* A thread that waits in the kernel would not hear of the stamp. */
	if (!dgram->pollable.managed || pollable_is_awaited(&dgram->pollable))
		return false;
	/* Only the kernel knows whether it takes a key from the program. */
	if (request->names_key && !dgram->errors.has_named_keys)
		return false;
	return dgram->sender.is_caught_up || catch_up_with_kernel(dgram);
}

/* Its stamps show the sends that others have made on this socket. */
static uint32_t count_kernel_keys(struct dgram *dgram)
{
	const uint32_t seen = dgram->errors.keys_seen;

	if ((int32_t)(seen - dgram->sender.kernel_keys) > 0)
		dgram->sender.kernel_keys = seen;
	return dgram->sender.kernel_keys;
}

void stamps_note_fast_send(struct dgram *dgram, const struct route *route,
			   const struct datagram *datagram, const struct stamp_request *request,
			   uint64_t time)
{
	struct error_queue *errors = &dgram->errors;
	const uint32_t kernel_keys = count_kernel_keys(dgram);
	const struct stamped_send send = {
		.stamping = &dgram->options.stamping,
		.flow = &route->flow,
		.payload = *datagram,
		.protocol = IPPROTO_UDP,
		.ipv6 = dgram->options.ipv6,
		.key = request->names_key ? request->key : kernel_keys + dgram->sender.fast_keys,
	};

	if (has_keys(dgram) && !request->names_key)
		error_queue_shift_keys(errors,
				       (struct key_shift){ .from = kernel_keys,
							   .offset = ++dgram->sender.fast_keys });
	if (request->flags & SOF_TIMESTAMPING_TX_SCHED)
		error_queue_stamp(errors, &send, SCM_TSTAMP_SCHED, time);
	if (request->flags & SOF_TIMESTAMPING_TX_SOFTWARE)
		error_queue_stamp(errors, &send, SCM_TSTAMP_SND, time);
	wait_queue_wake(&dgram->pollable.waiters);
}

void stamps_note_kernel_sends(struct dgram *dgram, const struct mmsghdr *messages, size_t count,
			      int flags)
{
	dgram->sender.is_caught_up = false;
	/* An unfinished datagram has its key counted with its last part, or once a stamp shows it.
	 */
	if (!has_keys(dgram) || flags & MSG_MORE || dgram->options.value[DGRAM_CORK])
		return;
	for (size_t i = 0; i < count; i++) {
		struct stamp_request request = { .flags = dgram->options.stamping.flags };

		stamp_request_read(&request, &messages[i].msg_hdr);
		if (request.names_key)
			dgram->errors.has_named_keys = true;
		else if (request.flags & STAMPING_TX_DATAGRAM)
			dgram->sender.kernel_keys++;
	}
}

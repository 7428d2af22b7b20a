#include "calls/errors.h"

#include "calls/tcp.h"
#include "calls/udp.h"

static struct error_queue *queue_of(struct file *file)
{
	struct tcp *tcp = tcp_of(file);
	struct udp *udp = udp_of(file);
	struct error_queue *queue = tcp	  ? &tcp->stream.stamps.errors
				    : udp ? &udp->dgram.errors
					  : NULL;

	return queue && error_queue_is_used(queue) ? queue : NULL;
}

int errors_receive(int fd, struct mmsghdr *message, int flags)
{
	struct error_queue *queue;
	ssize_t result = UDP_KERNEL;
	struct file *file;
	struct udp *udp;

	thread_allow_cancel();
	thread_enter();
	file = file_get(fd);
	queue = queue_of(file);
	udp = udp_of(file);
	/* Reading an ICMP error's entry clears the pending error, or gives it the next one's. */
	if (udp && udp->dgram.options.queues_errors)
		dgram_take_error(&udp->dgram, 0);
	if (queue && (!process_is_sandboxed || error_queue_has_entries(queue)))
		result = error_queue_read(queue, fd, &message->msg_hdr, flags);
	if (file)
		file_put(file);
	thread_leave();
	if (result < 0)
		return (int)result;
	message->msg_len = (unsigned int)result;
	return 1;
}

/* Reads what a sealed ring still holds, while other processes hold the socket too. */
#include <errno.h>
#include <fcntl.h>

#include "tcp/loan.h"
#include "tcp/ring_io.h"

/*
 * Each holder moves the head past its bytes before it
 * copies them, so none waits for another. Returns how many it has claimed from *head on, or -EBUSY
 * if this read needs the socket to itself.
 */
static ssize_t claim_ring(struct link *link, const struct transfer *transfer, uint64_t *head)
{
	size_t size;

	do {
		const struct rx_view view = rx_look(link);

		size = min_size(view.unread, transfer_left(transfer));
		if (view.before || view.corrupt || link->rx_unsettled ||
		    (!(transfer->flags & MSG_TRUNC) && !cursor_can_write(transfer->next, size)))
			return -EBUSY;
		*head = view.head;
	} while (size &&
		 !atomic_compare_exchange_weak(&link->rx.control->head, head, *head + size));
	return (ssize_t)size;
}

static void take_sole_turn(const struct stream *stream)
{
	loan_end_turn(stream);
	loan_take_turn(stream, F_WRLCK);
}

static int read_shared(struct stream *stream, struct transfer *transfer)
{
	struct link *link = stream->link;
	uint64_t head;
	const ssize_t size = claim_ring(link, transfer, &head);

	if (size < 0) {
		take_sole_turn(stream);
	} else if (size) {
		rx_count(stream, (size_t)size, !transfer->done);
		/* Another thread may have unmapped the buffer since the claim. */
		if (!rx_read(stream, head, ring_offset(&link->rx, head), transfer, (size_t)size))
			return -EFAULT;
		link->ops->consumed(link, head);
	}
	return transfer_left(transfer) ? rx_take_steps(stream, transfer) : 0;
}

/* Starts again if another holder has read meanwhile, since the pieces may not fit together. */
static int peek_shared(struct stream *stream, struct transfer *transfer)
{
	uint64_t head;
	int result;

	if (rx_look(stream->link).before || stream->link->rx_unsettled)
		take_sole_turn(stream);
	do {
		head = rx_look(stream->link).head;
		transfer_rewind(transfer);
		result = rx_take_steps(stream, transfer);
	} while (rx_look(stream->link).head != head);
	return result;
}

int rx_receive_shared(struct stream *stream, struct transfer *transfer)
{
	int result;

	if (!stream_ring_unread(stream) && !loan_is_running(stream))
		return rx_take_steps(stream, transfer);
	loan_take_turn(stream, F_RDLCK);
	result = transfer->flags & MSG_PEEK ? peek_shared(stream, transfer)
					    : read_shared(stream, transfer);
	loan_end_turn(stream);
	return result;
}

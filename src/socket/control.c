#include "socket/control.h"

#include <string.h>

#include "base/user_memory.h"

/* Far below any net.core.optmem_max. */
#define MAX_CONTROL 1024

void control_put(struct control *control, int level, int type, const void *value, size_t size)
{
	struct msghdr *message = control->message;
	const size_t left = message->msg_control ? control->room - control->used : 0;
	const struct cmsghdr header = { min_size(CMSG_LEN(size), left), level, type };
	char *start;

	if (left < CMSG_LEN(size))
		message->msg_flags |= MSG_CTRUNC;
	if (left < sizeof(header))
		return;
	start = (char *)message->msg_control + control->used;
	/* The kernel leaves it out too, with no error. */
	if (!user_copy(start, &header, sizeof(header)) ||
	    !user_copy(start + CMSG_LEN(0), value, header.cmsg_len - CMSG_LEN(0)))
		return;
	control->used += min_size(CMSG_SPACE(size), left);
}

int control_next(const struct msghdr *message, size_t *offset, struct control_item *item)
{
	const size_t total = message->msg_controllen;
	const char *start = message->msg_control;
	struct cmsghdr header;

	if (!*offset && total && (total > MAX_CONTROL || !user_can_read(start, total)))
		return -1;
	if (*offset + sizeof(header) > total)
		return 0;
	memcpy(&header, start + *offset, sizeof(header));
	if (header.cmsg_len < sizeof(header) || header.cmsg_len > total - *offset)
		return -1;
	*item = (struct control_item){ .level = header.cmsg_level,
				       .type = header.cmsg_type,
				       .size = header.cmsg_len - CMSG_LEN(0) };
	memcpy(&item->v6, start + *offset + CMSG_LEN(0), min_size(item->size, sizeof(item->v6)));
	*offset += CMSG_ALIGN(header.cmsg_len);
	return 1;
}

bool message_set_name(struct msghdr *message, const void *name, socklen_t size)
{
	if (!message->msg_name)
		return true;
	if (unlikely(!user_copy(message->msg_name, name, min_size(size, message->msg_namelen))))
		return false;
	message->msg_namelen = size;
	return true;
}

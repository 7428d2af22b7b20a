/* Behind the library's back, so that it finds out as it would about a fault of the device. */
#include "qp_fault.h"

#include <glob.h>
#include <rdma/ib_user_verbs.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEVICE_PATH "/dev/infiniband/uverbs"
/* The kernel numbers a context's objects from 0, and a link has about five. */
#define MAX_HANDLES 256
/* IBV_QP_STATE and IBV_QPS_ERR, which the kernel's header does not name. */
#define ATTRIBUTE_STATE 1
#define STATE_ERROR 6

static size_t fault_context(int fd)
{
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_modify_qp body;
	} command = { { IB_USER_VERBS_CMD_MODIFY_QP, sizeof(command) / sizeof(uint32_t), 0 },
		      { .attr_mask = ATTRIBUTE_STATE, .qp_state = STATE_ERROR } };
	size_t count = 0;

	for (; command.body.qp_handle < MAX_HANDLES; command.body.qp_handle++)
		count += write(fd, &command, sizeof(command)) > 0;
	return count;
}

size_t qp_fault_all(void)
{
	size_t count = 0;
	glob_t links;

	if (glob("/proc/self/fd/*", 0, NULL, &links))
		return 0;
	for (size_t i = 0; i < links.gl_pathc; i++) {
		const char *link = links.gl_pathv[i];
		char target[sizeof(DEVICE_PATH)] = "";

		if (readlink(link, target, sizeof(target) - 1) > 0 && !strcmp(target, DEVICE_PATH))
			count += fault_context((int)strtol(strrchr(link, '/') + 1, NULL, 10));
	}
	globfree(&links);
	return count;
}

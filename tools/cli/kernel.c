#include "kernel.h"

#include <errno.h>
#include <linux/tcp.h>
#include <netinet/in.h>

#include "base/sys.h"

bool kernel_counts_tcp_bytes(void)
{
	const int fd = (int)sys_call(SYS_socket, AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct tcp_info info;
	socklen_t size = sizeof(info);
	const long error = sys_call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &size);

	sys_close(fd);
	return !error && size >= offsetof(struct tcp_info, tcpi_dsack_dups);
}

bool kernel_seals_writes(void)
{
	const int fd = sys_memfd_unsealed("shunt-doctor", 0);
	const int error = fd < 0 ? 0 : sys_fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE);

	if (fd >= 0)
		sys_close(fd);
	return error != -EINVAL;
}

/* Makes a stand-in behave as the real socket was set to. */
#include <linux/tcp.h>

#include "process/relay/internal.h"
#include "tcp/position.h"

struct setting {
	int level, name;
};

static void copy(int real, int stand_in, const struct setting *settings, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		struct timeval value = { 0 };

		if (!sys_getsockopt(real, settings[i].level, settings[i].name, &value,
				    sizeof(value)))
			sys_setsockopt(stand_in, settings[i].level, settings[i].name, &value,
				       sizeof(value));
	}
}

static void set(int fd, int level, int name, int value)
{
	sys_setsockopt(fd, level, name, &value, sizeof(value));
}

void relay_copy_settings(const struct relay_setup *setup, int real)
{
	static const struct setting settings[] = { { SOL_SOCKET, SO_RCVTIMEO },
						   { SOL_SOCKET, SO_SNDTIMEO },
						   { SOL_SOCKET, SO_OOBINLINE } };
	const int state = tcp_state(real);
	struct stamping stamping = { 0 };

	stamping_read(&stamping, real, 0);
	stamping_apply(&stamping, setup->stand_in);
	copy(real, setup->stand_in, settings, ARRAY_SIZE(settings));
	keep_urgent_inline(setup->near);
	sys_fcntl(setup->stand_in, F_SETFL, sys_fcntl(real, F_GETFL, 0) & O_NONBLOCK);
	/* Nagle's algorithm is the real socket's business. */
	set(setup->stand_in, IPPROTO_TCP, TCP_NODELAY, 1);
	set(setup->near, IPPROTO_TCP, TCP_NODELAY, 1);
	if (state == STATE_FIN_WAIT1 || state == STATE_FIN_WAIT2 || state == STATE_LAST_ACK ||
	    state == STATE_CLOSING)
		sys_call(SYS_shutdown, setup->stand_in, SHUT_WR);
}

void relay_move_settings(int real, int stand_in, bool is_shared)
{
	static const struct setting settings[] = {
		{ SOL_SOCKET, SO_LINGER },	{ SOL_SOCKET, SO_RCVLOWAT },
		{ IPPROTO_TCP, TCP_CORK },	{ IPPROTO_TCP, TCP_NODELAY },
		{ SOL_SOCKET, SO_KEEPALIVE },	{ IPPROTO_TCP, TCP_KEEPIDLE },
		{ IPPROTO_TCP, TCP_KEEPINTVL }, { IPPROTO_TCP, TCP_KEEPCNT },
		{ IPPROTO_IP, IP_TOS },
	};
	struct f_owner_ex owner = { 0 };

	copy(real, stand_in, settings, ARRAY_SIZE(settings));
	sys_call(SYS_fcntl, real, F_GETOWN_EX, &owner);
	sys_call(SYS_fcntl, stand_in, F_SETOWN_EX, &owner);
	sys_fcntl(stand_in, F_SETSIG, sys_fcntl(real, F_GETSIG, 0));
	sys_fcntl(stand_in, F_SETFL, sys_fcntl(real, F_GETFL, 0));
	if (is_shared)
		return;
	/* The program could never change these back on the real socket. */
	set_linger(real, LINGER_OFF);
	set(real, SOL_SOCKET, SO_RCVLOWAT, 1);
	set(real, IPPROTO_TCP, TCP_CORK, 0);
	set(real, IPPROTO_TCP, TCP_NODELAY, 1);
	sys_fcntl(real, F_SETFL, sys_fcntl(real, F_GETFL, 0) & ~O_ASYNC);
}

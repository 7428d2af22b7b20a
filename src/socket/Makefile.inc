libshunt_so_SOURCES += \
	src/socket/adopt.c src/socket/adopt.h \
	src/socket/blocking.c src/socket/blocking.h \
	src/socket/descriptor.c src/socket/descriptor.h \
	src/socket/epoll.c src/socket/epoll.h \
	src/socket/file.c src/socket/file.h \
	src/socket/fork.c src/socket/fork.h \
	src/socket/hand_off.c src/socket/hand_off.h \
	src/socket/io.c src/socket/io.h \
	src/socket/poll.c src/socket/poll.h \
	src/socket/process.c src/socket/process.h \
	src/socket/quick.c src/socket/quick.h \
	src/socket/reclaim.c src/socket/reclaim.h \
	src/socket/relay/address.c \
	src/socket/relay/forward.c \
	src/socket/relay/internal.h \
	src/socket/relay/lend.c \
	src/socket/relay/process.c \
	src/socket/relay/relay.h \
	src/socket/relay/serve.c \
	src/socket/relay/start.c \
	src/socket/sandbox.c src/socket/sandbox.h \
	src/socket/select.c src/socket/select.h \
	src/socket/spawn_actions.c src/socket/spawn_actions.h \
	src/socket/splice.c \
	src/socket/status.c src/socket/status.h \
	src/socket/tcp.c src/socket/tcp.h \
	src/socket/tcp_options.c src/socket/tcp_options.h \
	src/socket/udp.c src/socket/udp.h \
	src/socket/udp_quick.c src/socket/udp_receive.c src/socket/udp_send.c \
	src/socket/unseen.c src/socket/unseen.h src/socket/unseen_code.c \
	src/socket/vfork.c src/socket/vfork.h

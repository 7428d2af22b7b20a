libshunt_so_SOURCES += \
	src/process/adopt.c src/process/adopt.h \
	src/wait/blocking.c src/wait/blocking.h \
	src/process/descriptor.c src/process/descriptor.h \
	src/calls/epoll.c src/calls/epoll.h \
	src/process/file.c src/process/file.h \
	src/process/fork.c src/process/fork.h \
	src/process/hand_off.c src/process/hand_off.h \
	src/calls/io.c src/calls/io.h \
	src/calls/poll.c src/calls/poll.h \
	src/process/process.c src/process/process.h \
	src/calls/quick.c src/calls/quick.h \
	src/process/reclaim.c src/process/reclaim.h \
	src/process/relay/address.c \
	src/process/relay/forward.c \
	src/process/relay/internal.h \
	src/process/relay/lend.c \
	src/process/relay/process.c \
	src/process/relay/relay.h \
	src/process/relay/serve.c \
	src/process/relay/start.c \
	src/process/sandbox.c src/process/sandbox.h \
	src/calls/select.c src/calls/select.h \
	src/process/spawn_actions.c src/process/spawn_actions.h \
	src/calls/splice.c \
	src/calls/status.c src/calls/status.h \
	src/process/tcp_file.c src/process/tcp_file.h \
	src/calls/tcp_options.c src/calls/tcp_options.h \
	src/process/udp_file.c src/process/udp_file.h \
	src/calls/udp_quick.c src/calls/udp_receive.c src/calls/udp_send.c \
	src/process/unseen.c src/process/unseen.h src/process/unseen_code.c \
	src/process/vfork.c src/process/vfork.h

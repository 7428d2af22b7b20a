libshunt_so_SOURCES += \
	src/process/adopt.c src/process/adopt.h \
	src/process/blocking.c src/process/blocking.h \
	src/process/control_thread.c src/process/control_thread.h \
	src/process/descriptor.c src/process/descriptor.h \
	src/process/epoll_file.c src/process/epoll_file.h \
	src/process/file.c src/process/file.h \
	src/process/fork.c src/process/fork.h \
	src/process/hand_off.c src/process/hand_off.h \
	src/process/process.c src/process/process.h \
	src/process/reclaim.c src/process/reclaim.h \
	src/process/relay/address.c \
	src/process/relay/forward.c \
	src/process/relay/internal.h \
	src/process/relay/lend.c \
	src/process/relay/process.c \
	src/process/relay/relay.h \
	src/process/relay/serve.c \
	src/process/relay/settings.c \
	src/process/relay/start.c \
	src/process/sandbox.c src/process/sandbox.h \
	src/process/spawn_actions.c src/process/spawn_actions.h \
	src/process/tcp_file.c src/process/tcp_file.h \
	src/process/udp_file.c src/process/udp_file.h \
	src/process/unseen.c src/process/unseen.h \
	src/process/unseen_code.c \
	src/process/vfork.c src/process/vfork.h

libshunt_so_SOURCES += \
	preload/aio.c \
	preload/api.c \
	preload/descriptor.c \
	preload/environment.h \
	preload/epoll.c \
	preload/exec.c \
	preload/io.h \
	preload/limit.c \
	preload/loader.c \
	preload/open.c \
	preload/poll.c \
	preload/process.c \
	preload/raw.h \
	preload/rebind.c preload/rebind.h \
	preload/receive.c \
	preload/resolver.c \
	preload/select.c \
	preload/send.c \
	preload/shell.c \
	preload/signal.c \
	preload/socket.c \
	preload/stdio.c \
	preload/syscall.c \
	preload/udp.c preload/udp.h \
	preload/uring.c \
	preload/vfork.c \
	preload/wrap.h

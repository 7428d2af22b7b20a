libshunt_so_SOURCES += \
	src/calls/epoll.c src/calls/epoll.h \
	src/calls/errors.c src/calls/errors.h \
	src/calls/io.c src/calls/io.h \
	src/calls/poll.c src/calls/poll.h \
	src/calls/polled.c src/calls/polled.h \
	src/calls/quick.c src/calls/quick.h \
	src/calls/select.c src/calls/select.h \
	src/calls/splice.c \
	src/calls/status.c src/calls/status.h \
	src/calls/tcp.c src/calls/tcp.h \
	src/calls/tcp_options.c src/calls/tcp_options.h \
	src/calls/tcp_polled.c \
	src/calls/udp.c src/calls/udp.h \
	src/calls/udp_plain.c \
	src/calls/udp_quick.c \
	src/calls/udp_receive.c src/calls/udp_receive.h \
	src/calls/udp_send.c

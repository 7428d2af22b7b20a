libshunt_so_SOURCES += \
	src/udp/carry.c \
	src/udp/choose.c \
	src/udp/copies.c \
	src/udp/describe.c \
	src/udp/dgram.h \
	src/udp/direct.h \
	src/udp/dup_filter.c src/udp/dup_filter.h \
	src/udp/group_entry.h \
	src/udp/group_joins.c \
	src/udp/groups.c \
	src/udp/internal.h \
	src/udp/label.c \
	src/udp/life.c \
	src/udp/local_groups.c \
	src/udp/lookup.c \
	src/udp/options.c src/udp/options.h \
	src/udp/outgoing.c src/udp/outgoing.h \
	src/udp/poll.c \
	src/udp/queue.c src/udp/queue.h \
	src/udp/receive.c \
	src/udp/requeue.c \
	src/udp/resender.c src/udp/resender.h \
	src/udp/route.c src/udp/route.h \
	src/udp/rx_channels.c \
	src/udp/send.c \
	src/udp/shared_port.c \
	src/udp/sink.c \
	src/udp/stamps.c \
	src/udp/status.c \
	src/udp/tap.c

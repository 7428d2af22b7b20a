libshunt_so_SOURCES += \
	src/dgram/carry.c \
	src/dgram/choose.c \
	src/dgram/describe.c \
	src/dgram/dgram.h \
	src/dgram/groups.c \
	src/dgram/hash.h \
	src/dgram/inlets.c \
	src/dgram/internal.h \
	src/dgram/life.c \
	src/dgram/lookup.c \
	src/dgram/options.c src/dgram/options.h \
	src/dgram/poll.c \
	src/dgram/queue.c src/dgram/queue.h \
	src/dgram/receive.c \
	src/dgram/requeue.c \
	src/dgram/route.c src/dgram/route.h \
	src/dgram/send.c \
	src/dgram/sink.c \
	src/dgram/status.c \
	src/dgram/twins.c src/dgram/twins.h

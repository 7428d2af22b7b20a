TCP_FILES = \
	src/tcp/bulk.c src/tcp/bulk.h \
	src/tcp/close.c \
	src/tcp/courier.c src/tcp/courier.h \
	src/tcp/delay.c \
	src/tcp/info.c \
	src/tcp/internal.h \
	src/tcp/keeper.c src/tcp/keeper.h \
	src/tcp/loan.c src/tcp/loan.h \
	src/tcp/options.c src/tcp/options.h \
	src/tcp/poll.c \
	src/tcp/position.c src/tcp/position.h \
	src/tcp/quick.c \
	src/tcp/receive.c \
	src/tcp/remnant.c \
	src/tcp/ring_io.h \
	src/tcp/seal.c \
	src/tcp/send.c \
	src/tcp/shared_read.c \
	src/tcp/stall.c \
	src/tcp/stamps.c \
	src/tcp/state.c src/tcp/state.h \
	src/tcp/status.c \
	src/tcp/stream.c src/tcp/stream.h \
	src/tcp/tap.c \
	src/tcp/transfer.h \
	src/tcp/transplant.c \
	src/tcp/trim.c \
	src/tcp/upgrade.c \
	src/tcp/verdict.c \
	src/tcp/window.c src/tcp/window.h \
	src/tcp/youth.c
libshunt_so_SOURCES += $(TCP_FILES)

TRANSPORT_FILES = \
	src/transport/datagram.h \
	src/transport/shm/datagram.h \
	src/transport/shm/dgram_rx.c \
	src/transport/shm/dgram_tx.c \
	src/transport/shm/generation.c \
	src/transport/shm/group.h \
	src/transport/shm/group_members.c \
	src/transport/shm/group_rx.c \
	src/transport/shm/group_tx.c \
	src/transport/shm/kernel_copy.c src/transport/shm/kernel_copy.h \
	src/transport/shm/link.c src/transport/shm/link.h \
	src/transport/shm/mail.c \
	src/transport/shm/offer.c src/transport/shm/offer.h \
	src/transport/shm/presence.c \
	src/transport/shm/publisher.h \
	src/transport/shm/rendezvous.c \
	src/transport/shm/route_news.c src/transport/shm/route_news.h \
	src/transport/shm/subscription.c src/transport/shm/subscription.h \
	src/transport/shm/transport.h \
	src/transport/table.c src/transport/table.h \
	src/transport/transport.h
libshunt_so_SOURCES += $(TRANSPORT_FILES)

TRANSPORT_FILES = \
	src/transport/datagram.h \
	src/transport/shm/datagram.h \
	src/transport/shm/dgram_rx.c \
	src/transport/shm/dgram_tx.c \
	src/transport/shm/link.c src/transport/shm/link.h \
	src/transport/shm/mail.c \
	src/transport/shm/offer.c src/transport/shm/offer.h \
	src/transport/shm/rendezvous.c \
	src/transport/shm/transport.h \
	src/transport/table.c src/transport/table.h \
	src/transport/transport.h
libshunt_so_SOURCES += $(TRANSPORT_FILES)

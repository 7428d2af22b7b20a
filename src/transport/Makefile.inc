libshunt_so_SOURCES += \
	src/transport/datagram.h \
	src/transport/shm/datagram.h \
	src/transport/shm/dgram_rx.c \
	src/transport/shm/dgram_tx.c \
	src/transport/shm/format.h \
	src/transport/shm/link.c src/transport/shm/link.h \
	src/transport/shm/lobby.c src/transport/shm/lobby.h \
	src/transport/shm/rendezvous.c \
	src/transport/shm/transport.h \
	src/transport/table.c src/transport/table.h \
	src/transport/transport.h

libshunt_so_SOURCES += \
	src/socket/barrier.c src/socket/barrier.h \
	src/transport/datagram.h \
	src/socket/holders.c src/socket/holders.h \
	src/reactor/reactor.c src/reactor/reactor.h \
	src/ring/dgram_ring.c src/ring/dgram_ring.h \
	src/ring/pace.c src/ring/pace.h \
	src/ring/ring.h \
	src/ring/throttle.h \
	src/transport/transport.h \
	src/reactor/watch.c src/reactor/watch.h \
	src/transport/shm/datagram.h src/transport/shm/dgram_rx.c src/transport/shm/dgram_tx.c \
	src/transport/shm/format.h \
	src/session/handshake.c src/session/handshake.h \
	src/transport/shm/link.c src/transport/shm/link.h \
	src/session/liveness.c src/session/liveness.h \
	src/transport/shm/lobby.c src/transport/shm/lobby.h \
	src/session/session.c src/session/session.h \
	src/transport/shm/rendezvous.c

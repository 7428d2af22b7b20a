libshunt_so_SOURCES += \
	src/transport/barrier.c src/transport/barrier.h \
	src/transport/datagram.h \
	src/transport/holders.c src/transport/holders.h \
	src/transport/hub.c src/transport/hub.h \
	src/transport/lane.c src/transport/lane.h \
	src/transport/pace.c src/transport/pace.h \
	src/transport/ring.h \
	src/transport/throttle.h \
	src/transport/transport.h \
	src/transport/watch.c src/transport/watch.h \
	src/transport/shm/datagram.h src/transport/shm/inlet.c src/transport/shm/outlet.c \
	src/transport/shm/format.h \
	src/transport/shm/handshake.c src/transport/shm/handshake.h \
	src/transport/shm/link.c src/transport/shm/link.h \
	src/transport/shm/liveness.c src/transport/shm/liveness.h \
	src/transport/shm/lobby.c src/transport/shm/lobby.h \
	src/transport/shm/peer.c src/transport/shm/peer.h \
	src/transport/shm/rendezvous.c

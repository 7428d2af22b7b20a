libcommon_a_SOURCES += \
	src/session/backoff.c src/session/backoff.h \
	src/session/format.h \
	src/session/handshake.c src/session/handshake.h \
	src/session/liveness.c src/session/liveness.h \
	src/session/owner.c src/session/owner.h \
	src/session/proof.c src/session/proof.h \
	src/session/ring_pool.c src/session/ring_pool.h \
	src/session/session.c src/session/session.h

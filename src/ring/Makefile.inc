libcommon_a_SOURCES += \
	src/ring/datagram.h \
	src/ring/dgram_ring.c src/ring/dgram_ring.h \
	src/ring/group_ring.c src/ring/group_ring.h \
	src/ring/memory.c src/ring/memory.h \
	src/ring/pace.c src/ring/pace.h \
	src/ring/placement.c src/ring/placement.h \
	src/ring/resident.c src/ring/resident.h \
	src/ring/ring.h \
	src/ring/throttle.h

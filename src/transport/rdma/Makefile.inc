# These need no verbs, so their tests and fuzzers are in every build.
libcommon_a_SOURCES += \
	src/transport/rdma/backoff.c src/transport/rdma/backoff.h \
	src/transport/rdma/mirror.c src/transport/rdma/mirror.h \
	src/transport/rdma/proof.c src/transport/rdma/proof.h \
	src/transport/rdma/rc/wire.c src/transport/rdma/rc/wire.h \
	src/transport/rdma/ud/assembly.c src/transport/rdma/ud/assembly.h \
	src/transport/rdma/ud/wire.c src/transport/rdma/ud/wire.h

if HAVE_RDMA
libcommon_a_SOURCES += \
	src/transport/rdma/completions.c src/transport/rdma/completions.h \
	src/transport/rdma/cq_source.c src/transport/rdma/cq_source.h \
	src/transport/rdma/detours.c src/transport/rdma/detours.h \
	src/transport/rdma/device.c src/transport/rdma/device.h \
	src/transport/rdma/fabric.c src/transport/rdma/fabric.h \
	src/transport/rdma/library.c src/transport/rdma/library.h \
	src/transport/rdma/rc/cursors.h \
	src/transport/rdma/rc/dial.c \
	src/transport/rdma/rc/health.c \
	src/transport/rdma/rc/knock.c src/transport/rdma/rc/knock.h \
	src/transport/rdma/rc/life.c \
	src/transport/rdma/rc/listen.c \
	src/transport/rdma/rc/news.c \
	src/transport/rdma/rc/offer.c src/transport/rdma/rc/offer.h \
	src/transport/rdma/rc/ops.c \
	src/transport/rdma/rc/post.c src/transport/rdma/rc/post.h \
	src/transport/rdma/rc/queues.c \
	src/transport/rdma/rc/rc.h \
	src/transport/rdma/rc/reader.c \
	src/transport/rdma/rc/resume.c \
	src/transport/rdma/rc/writer.c \
	src/transport/rdma/transport.c \
	src/transport/rdma/ud/errand.c src/transport/rdma/ud/errand.h \
	src/transport/rdma/ud/group.c \
	src/transport/rdma/ud/inlet.c \
	src/transport/rdma/ud/listener.c \
	src/transport/rdma/ud/lookup.c \
	src/transport/rdma/ud/member.c \
	src/transport/rdma/ud/outlet.c \
	src/transport/rdma/ud/peer.c \
	src/transport/rdma/ud/post.c \
	src/transport/rdma/ud/receive.c \
	src/transport/rdma/ud/station.c src/transport/rdma/ud/station.h \
	src/transport/rdma/ud/table.h \
	src/transport/rdma/ud/transport.c \
	src/transport/rdma/ud/ud.h \
	src/transport/rdma/worker.c src/transport/rdma/worker.h
else
libcommon_a_SOURCES += src/transport/rdma/absent.c
endif

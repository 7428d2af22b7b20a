# These need no verbs, so their tests and fuzzers are in every build.
libcommon_a_SOURCES += \
	src/transport/rdma/rc/wire.c src/transport/rdma/rc/wire.h \
	src/transport/rdma/ud/assembly.c src/transport/rdma/ud/assembly.h \
	src/transport/rdma/ud/wire.c src/transport/rdma/ud/wire.h

if HAVE_RDMA
libcommon_a_SOURCES += \
	src/transport/rdma/device/completions.c src/transport/rdma/device/completions.h \
	src/transport/rdma/device/cq_source.c src/transport/rdma/device/cq_source.h \
	src/transport/rdma/device/detours.c src/transport/rdma/device/detours.h \
	src/transport/rdma/device/device.c src/transport/rdma/device/device.h \
	src/transport/rdma/device/device_clock.c src/transport/rdma/device/device_clock.h \
	src/transport/rdma/device/fabric.c src/transport/rdma/device/fabric.h \
	src/transport/rdma/device/library.c src/transport/rdma/device/library.h \
	src/transport/rdma/device/pinned.c src/transport/rdma/device/pinned.h \
	src/transport/rdma/device/qp.c src/transport/rdma/device/qp.h \
	src/transport/rdma/device/timeout.h \
	src/transport/rdma/device/worker.c src/transport/rdma/device/worker.h \
	src/transport/rdma/rc/cursors.h \
	src/transport/rdma/rc/dial.c \
	src/transport/rdma/rc/growth.c \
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
	src/transport/rdma/rc/setup.c src/transport/rdma/rc/setup.h \
	src/transport/rdma/rc/writer.c \
	src/transport/rdma/transport.c src/transport/rdma/transport.h \
	src/transport/rdma/ud/group.c \
	src/transport/rdma/ud/listener.c \
	src/transport/rdma/ud/lookup.c \
	src/transport/rdma/ud/member.c src/transport/rdma/ud/member.h \
	src/transport/rdma/ud/peer.c \
	src/transport/rdma/ud/port.c src/transport/rdma/ud/port.h \
	src/transport/rdma/ud/post.c \
	src/transport/rdma/ud/receipt.h \
	src/transport/rdma/ud/receive.c \
	src/transport/rdma/ud/request.c src/transport/rdma/ud/request.h \
	src/transport/rdma/ud/rx.c \
	src/transport/rdma/ud/share.c src/transport/rdma/ud/share.h \
	src/transport/rdma/ud/speaker.c \
	src/transport/rdma/ud/table.h \
	src/transport/rdma/ud/tx.c \
	src/transport/rdma/ud/tx_move.c \
	src/transport/rdma/ud/ud.h
endif

libcommon_a_SOURCES += \
	src/base/at_fork.c src/base/at_fork.h \
	src/base/clock.c src/base/clock.h \
	src/base/compiler.h \
	src/base/confinement.c src/base/confinement.h \
	src/base/datagram_socket.c src/base/datagram_socket.h \
	src/base/detached.c src/base/detached.h \
	src/base/direction.h \
	src/base/elf.c src/base/elf.h \
	src/base/endpoint.c src/base/endpoint.h \
	src/base/fatal_signals.c src/base/fatal_signals.h \
	src/base/envelope.c src/base/envelope.h \
	src/base/fd_thread.c src/base/fd_thread.h \
	src/base/fdmap.c src/base/fdmap.h \
	src/base/folder.c src/base/folder.h \
	src/base/hash.h \
	src/base/held_signals.c src/base/held_signals.h \
	src/base/kernel_compat.h \
	src/base/libc_compat.h \
	src/base/lines.c src/base/lines.h \
	src/base/list.h \
	src/base/lock.c src/base/lock.h \
	src/base/log.c src/base/log.h \
	src/base/name.h \
	src/base/netlink.c src/base/netlink.h \
	src/base/own_thread.c src/base/own_thread.h \
	src/base/ownfd.c src/base/ownfd.h \
	src/base/pool.c src/base/pool.h \
	src/base/procfs.c src/base/procfs.h \
	src/base/real.c src/base/real.h \
	src/base/scratch.c src/base/scratch.h \
	src/base/seccomp.c src/base/seccomp.h \
	src/base/send_room.h \
	src/base/signals.c src/base/signals.h \
	src/base/single_threaded.c src/base/single_threaded.h \
	src/base/substitutes.c src/base/substitutes.h \
	src/base/sys.c src/base/sys.h \
	src/base/thread.c src/base/thread.h \
	src/base/unix.c src/base/unix.h \
	src/base/user_memory.c src/base/user_memory.h \
	src/base/veth.c src/base/veth.h

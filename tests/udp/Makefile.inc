# Uses only libc, like tests/cases: tests/run -p tests/datagrams kernel|shm|rdma
check_PROGRAMS += tests/datagrams
tests_datagrams_CPPFLAGS = $(TEST_CPPFLAGS)
tests_datagrams_LDADD = $(TEST_LIBS)
nodist_EXTRA_tests_datagrams_SOURCES = tests/link-as-c++.cc
tests_datagrams_SOURCES = \
	tests/udp/bad_peer.c \
	tests/udp/calls.c \
	tests/udp/control.c \
	tests/udp/delivery.c \
	tests/udp/fallback.c \
	tests/udp/group.c tests/udp/group.h \
	tests/udp/local_changes.c \
	tests/udp/local_groups.c \
	tests/udp/local_guard.c \
	tests/udp/local_moves.c \
	tests/udp/local_succession.c \
	tests/udp/memory.c \
	tests/udp/mirror.c \
	tests/udp/multicast.c \
	tests/udp/numbers.c \
	tests/udp/on_fallback.c \
	tests/udp/options.c \
	tests/udp/pair.c tests/udp/pair.h \
	tests/udp/rdma_group.c tests/udp/rdma_group.h \
	tests/udp/segments.c \
	tests/udp/shared_port.c \
	tests/udp/sharing.c \
	tests/udp/shortage.c \
	tests/udp/stamps.c \
	tests/udp/succession.c \
	tests/udp/waiting.c \
	tests/differential/datagram.c \
	tests/differential/datagram_upsets.c

tests_unit_SOURCES += tests/udp/dup_filter.c src/udp/dup_filter.c

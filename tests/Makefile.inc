# Run these with tests/run. A folder adds its files to one of two programs:
#   tests/cases  uses only libc, and so runs on the plain kernel as well as under libshunt.so
#   tests/unit   links libcommon.a, and runs with nothing preloaded

TEST_CPPFLAGS = $(AM_CPPFLAGS) -I$(top_srcdir)/tests
AM_CXXFLAGS = -std=c++17 -pthread -Wall -Wextra -Wconversion -Wshadow $(MUTED_WARNINGS) $(WERROR) $(GTEST_CFLAGS)
TEST_LIBS = tests/libharness.a $(GTEST_LIBS)

if HAVE_GTEST
check_LIBRARIES += tests/libharness.a
tests_libharness_a_CPPFLAGS = $(TEST_CPPFLAGS)
tests_libharness_a_SOURCES = \
	tests/harness/cases.cc tests/harness/cases.h \
	tests/harness/check.c tests/harness/check.h \
	tests/harness/end.c tests/harness/end.h \
	tests/harness/filter.c tests/harness/filter.h \
	tests/harness/harness.h \
	tests/harness/kernel.h \
	tests/harness/libc.c tests/harness/libc.h \
	tests/harness/main.cc \
	tests/harness/measure.c tests/harness/measure.h \
	tests/harness/net.c tests/harness/net.h \
	tests/harness/numbers.c tests/harness/numbers.h \
	tests/harness/pattern.c tests/harness/pattern.h \
	tests/harness/process.c tests/harness/process.h \
	tests/harness/proof.c tests/harness/proof.h \
	tests/harness/runner.c tests/harness/runner.h \
	tests/harness/setting.c tests/harness/setting.h \
	tests/harness/shortage.c tests/harness/shortage.h \
	tests/harness/stamps.c tests/harness/stamps.h

check_PROGRAMS += tests/peer
tests_peer_CPPFLAGS = $(TEST_CPPFLAGS)
tests_peer_SOURCES = tests/harness/peer.c
tests_peer_LDADD = tests/libharness.a

check_PROGRAMS += tests/actor
tests_actor_CPPFLAGS = $(TEST_CPPFLAGS)
tests_actor_SOURCES = tests/differential/chaos_actor.c
tests_actor_LDADD = tests/libharness.a

check_PROGRAMS += tests/guest
tests_guest_CPPFLAGS = $(TEST_CPPFLAGS)
tests_guest_SOURCES = tests/preload/guest.c
tests_guest_LDADD = tests/libharness.a
tests_guest_LDFLAGS = -rdynamic

check_PROGRAMS += tests/plugin.so
tests_plugin_so_SOURCES = tests/preload/programs/plugin.c
tests_plugin_so_LDFLAGS = -shared

check_PROGRAMS += tests/example
tests_example_SOURCES = docs/example.c

check_PROGRAMS += tests/cases
tests_cases_CPPFLAGS = $(TEST_CPPFLAGS)
tests_cases_LDADD = $(TEST_LIBS)
tests_cases_SOURCES = \
	tests/differential/chaos.cc \
	tests/differential/chaos.h \
	tests/differential/engine.cc \
	tests/differential/engine.h \
	tests/differential/operations.cc \
	tests/differential/order.cc \
	tests/differential/stream.cc \
	tests/preload/api.cc \
	tests/preload/entry_points.cc \
	tests/preload/fortified.h \
	tests/preload/libc_versions.cc \
	tests/preload/start_up.cc \
	tests/preload/syscall.cc \
	tests/preload/unseen.cc \
	tests/process/control_thread.cc \
	tests/process/descriptor_races.cc \
	tests/process/descriptors.cc \
	tests/process/fork.cc \
	tests/process/handoff.cc \
	tests/process/holders.cc tests/process/holders.h \
	tests/process/many.cc \
	tests/process/numbers.cc \
	tests/process/refusals.cc \
	tests/process/relay.cc \
	tests/process/rights.cc \
	tests/process/sandbox.cc \
	tests/process/stdio.cc \
	tests/process/under_load.cc \
	tests/session/reuse.cc \
	tests/tcp/bad_buffers.cc \
	tests/tcp/calls.cc \
	tests/tcp/close.cc \
	tests/tcp/connect.cc \
	tests/tcp/evidence.cc \
	tests/tcp/fallback.cc \
	tests/tcp/flow.cc \
	tests/tcp/kernel_options.cc \
	tests/tcp/memory.cc \
	tests/tcp/options.cc \
	tests/tcp/random_writes.cc \
	tests/tcp/sendfile.cc \
	tests/tcp/shortage.c \
	tests/tcp/stamps.c \
	tests/tcp/upgrade.cc \
	tests/transport/shm/cost.cc \
	tests/transport/shm/rendezvous.cc \
	tests/wait/bad_pointers.cc \
	tests/wait/epoll.cc \
	tests/wait/epoll_edges.cc \
	tests/wait/epoll_processes.cc \
	tests/wait/epoll_sharing.cc \
	tests/wait/herd.cc \
	tests/wait/order.cc \
	tests/wait/polling.cc \
	tests/wait/readiness.cc \
	tests/wait/signals.cc \
	tests/wait/threads.cc \
	tests/wait/timeouts.cc \
	tests/wait/waiters.cc \
	tests/wait/waiters.h

check_PROGRAMS += tests/unit
tests_unit_CPPFLAGS = $(TEST_CPPFLAGS)
tests_unit_LDADD = libcommon.a $(TEST_LIBS)
# Never built: it makes automake link as C++, which Google Test needs.
nodist_EXTRA_tests_unit_SOURCES = tests/link-as-c++.cc
tests_unit_SOURCES = \
	tests/base/fd_thread.c \
	tests/base/confinement.c \
	tests/base/containers.c \
	tests/base/endpoint.c \
	tests/base/fatal_signals.c \
	tests/base/ownfd.c \
	tests/base/seccomp.c \
	tests/base/sys.c \
	tests/base/thread.c \
	tests/tcp/bulk.c src/tcp/bulk.c \
	tests/tcp/position.c src/tcp/position.c \
	tests/ring/dgram_ring.c \
	tests/ring/pace.c \
	tests/wait/crowding.c src/wait/crowding.c \
	tests/wait/yield.c src/wait/yield.c

# Other folders' lists go here, as: include tests/FOLDER/Makefile.inc
include tests/transport/shm/Makefile.inc
include tests/transport/rdma/Makefile.inc
include tests/transport/ud/Makefile.inc
include tests/transport/model/Makefile.inc
include tests/udp/Makefile.inc
include tests/apps/Makefile.inc
include tests/capture/Makefile.inc
include tests/cli/Makefile.inc
include tests/config/Makefile.inc
include tests/stats/Makefile.inc
endif
include tests/fuzz/Makefile.inc

tests_unit_SOURCES += tests/transport/ud/assembly.c tests/transport/ud/wire.c

if HAVE_RDMA
# Drives the transport on real verbs with nothing preloaded: tests/run -p tests/ud rdma
check_PROGRAMS += tests/ud
tests_ud_CPPFLAGS = $(TEST_CPPFLAGS)
tests_ud_LDADD = libcommon.a $(TEST_LIBS)
nodist_EXTRA_tests_ud_SOURCES = tests/link-as-c++.cc
tests_ud_SOURCES = \
	tests/transport/rdma/pair.c \
	tests/transport/ud/attach.c \
	tests/transport/ud/forgery.c \
	tests/transport/ud/mailbox.c tests/transport/ud/mailbox.h \
	tests/transport/ud/moves.c \
	tests/transport/ud/multicast.c \
	tests/transport/ud/stranger.c tests/transport/ud/stranger.h \
	tests/transport/ud/unicast.c

# Runs under libshunt.so in both guests of the lab at once: tests/run -p tests/ud-hosts rdma
check_PROGRAMS += tests/ud-hosts
tests_ud_hosts_CPPFLAGS = $(TEST_CPPFLAGS)
tests_ud_hosts_LDADD = $(TEST_LIBS)
nodist_EXTRA_tests_ud_hosts_SOURCES = tests/link-as-c++.cc
tests_ud_hosts_SOURCES = $(HOSTS_HARNESS) tests/transport/rdma/stopped_clock.c \
	tests/transport/ud/hosts.c
endif

# For the jobs in tests/apps.
check_PROGRAMS += tests/feed
tests_feed_CPPFLAGS = $(TEST_CPPFLAGS)
tests_feed_SOURCES = tests/transport/ud/feed.c
tests_feed_LDADD = tests/libharness.a

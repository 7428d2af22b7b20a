# Plays a peer that breaks the rules, and so knows the formats: tests/run -p tests/bad_peers shm
check_PROGRAMS += tests/bad_peers
tests_bad_peers_CPPFLAGS = $(TEST_CPPFLAGS)
tests_bad_peers_LDADD = libcommon.a $(TEST_LIBS)
nodist_EXTRA_tests_bad_peers_SOURCES = tests/link-as-c++.cc
tests_bad_peers_SOURCES = tests/transport/shm/bad_peer.c

# A benchmark of what a long run leaves behind: see docs/performance.md.
check_PROGRAMS += tests/soak
tests_soak_CPPFLAGS = $(TEST_CPPFLAGS)
tests_soak_LDADD = $(TEST_LIBS)
nodist_EXTRA_tests_soak_SOURCES = tests/link-as-c++.cc
tests_soak_SOURCES = tests/tcp/soak.c

check_PROGRAMS += tests/scale
tests_scale_CPPFLAGS = $(TEST_CPPFLAGS)
tests_scale_LDADD = tests/libharness.a
tests_scale_SOURCES = tests/tcp/scale.c

check_PROGRAMS += tests/costs
tests_costs_CPPFLAGS = $(TEST_CPPFLAGS)
tests_costs_LDADD = tests/libharness.a
tests_costs_SOURCES = tests/process/costs.c

tests_unit_SOURCES += tests/transport/rdma/wire.c

if HAVE_RDMA
# Drives the transport on real verbs with nothing preloaded: tests/run -p tests/rc rdma
check_PROGRAMS += tests/rc
tests_rc_CPPFLAGS = $(TEST_CPPFLAGS)
tests_rc_LDADD = libcommon.a $(TEST_LIBS)
nodist_EXTRA_tests_rc_SOURCES = tests/link-as-c++.cc
tests_rc_SOURCES = \
	tests/transport/rdma/bad_peer.c \
	tests/transport/rdma/failure.c \
	tests/transport/rdma/growth.c \
	tests/transport/rdma/pair.c tests/transport/rdma/pair.h \
	tests/transport/rdma/rendezvous.c \
	tests/transport/rdma/requests.c \
	tests/transport/rdma/resources.c \
	tests/transport/rdma/rounds.c

# These run under libshunt.so in both guests of the lab at once: tests/run -p tests/hosts rdma
HOSTS_HARNESS = \
	tests/transport/rdma/hosts/flows.c tests/transport/rdma/hosts/flows.h \
	tests/transport/rdma/hosts/hosts.c tests/transport/rdma/hosts/hosts.h \
	tests/transport/rdma/hosts/inject.c \
	tools/cli/conformance/qp_fault.c

check_PROGRAMS += tests/hosts
tests_hosts_CPPFLAGS = $(TEST_CPPFLAGS)
tests_hosts_LDADD = $(TEST_LIBS)
nodist_EXTRA_tests_hosts_SOURCES = tests/link-as-c++.cc
tests_hosts_SOURCES = $(HOSTS_HARNESS) \
	tests/transport/rdma/hosts/chaos.c \
	tests/transport/rdma/hosts/deaths.c \
	tests/transport/rdma/hosts/faults.c \
	tests/transport/rdma/hosts/outages.c \
	tests/transport/rdma/hosts/limits.c \
	tests/transport/rdma/hosts/packets.c \
	tests/transport/rdma/hosts/costs.c \
	tests/transport/rdma/hosts/stores.c tests/transport/rdma/hosts/stores.h \
	tests/transport/rdma/stopped_clock.c

# The same, on networks that it builds: tests/run -p tests/network-hosts rdma
check_PROGRAMS += tests/network-hosts
tests_network_hosts_CPPFLAGS = $(TEST_CPPFLAGS)
tests_network_hosts_LDADD = $(TEST_LIBS)
nodist_EXTRA_tests_network_hosts_SOURCES = tests/link-as-c++.cc
tests_network_hosts_SOURCES = $(HOSTS_HARNESS) tests/transport/rdma/hosts/networks.c

# Measurements, which tools/check leaves out.
check_PROGRAMS += tests/measure-hosts
tests_measure_hosts_CPPFLAGS = $(TEST_CPPFLAGS)
tests_measure_hosts_LDADD = $(TEST_LIBS)
nodist_EXTRA_tests_measure_hosts_SOURCES = tests/link-as-c++.cc
tests_measure_hosts_SOURCES = $(HOSTS_HARNESS) \
	tests/transport/rdma/hosts/failover.c \
	tests/transport/rdma/hosts/soak.c

EXTRA_DIST += tests/transport/rdma/instructions
check_PROGRAMS += tests/counted
tests_counted_CPPFLAGS = $(TEST_CPPFLAGS)
tests_counted_SOURCES = tests/transport/rdma/counted.c \
	tests/udp/pair.c tests/udp/pair.h tests/udp/rdma_group.c tests/udp/rdma_group.h \
	tests/transport/rdma/stopped_clock.c tests/transport/rdma/stopped_clock.h
tests_counted_LDADD = tests/libharness.a
endif

tests_unit_SOURCES += \
	tests/config/libconfig.c \
	tests/config/log.c \
	tests/ring/memory.c \
	tests/config/policy.c
tests_commands_SOURCES += \
	tests/config/effects.cc \
	tests/config/file.cc

check_PROGRAMS += tests/cli/flow
tests_cli_flow_CPPFLAGS = $(TEST_CPPFLAGS)
tests_cli_flow_LDADD = tests/libharness.a
tests_cli_flow_SOURCES = tests/cli/flow.c

# The shunt command, as a user runs it: tests/run --program tests/commands kernel
check_PROGRAMS += tests/commands
tests_commands_CPPFLAGS = $(TEST_CPPFLAGS) -DSOURCE_FOLDER='"$(abs_top_srcdir)"' \
	-DBINDIR='"$(bindir)"'
tests_commands_LDADD = libcommon.a $(TEST_LIBS)
tests_commands_SOURCES = \
	tests/cli/bench.cc \
	tests/cli/commands.cc \
	tests/cli/compare.cc \
	tests/cli/delays.cc \
	tests/cli/diagnoses.cc \
	tests/cli/import.cc \
	tests/cli/lab.cc tests/cli/lab.h \
	tests/cli/live.cc \
	tests/cli/manual.cc \
	tests/cli/remedies.cc \
	tests/cli/shell.cc tests/cli/shell.h \
	tests/cli/spikes.cc \
	tests/preload/linking.cc

check_PROGRAMS += tests/cli/talker
tests_cli_talker_CPPFLAGS = $(TEST_CPPFLAGS)
tests_cli_talker_LDADD = tests/libharness.a

check_PROGRAMS += tests/cli/caster
tests_cli_caster_CPPFLAGS = $(TEST_CPPFLAGS)
tests_cli_caster_LDADD = tests/libharness.a

check_PROGRAMS += tests/cli/lacking
tests_cli_lacking_CPPFLAGS = $(TEST_CPPFLAGS)
tests_cli_lacking_LDADD = tests/libharness.a

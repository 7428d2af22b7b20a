# Each case captures its own process: tests/run -p tests/captures shm|rdma
check_PROGRAMS += tests/captures
tests_captures_CPPFLAGS = $(TEST_CPPFLAGS) -DSOURCE_FOLDER='"$(abs_top_srcdir)"'
tests_captures_LDADD = $(TEST_LIBS)
tests_captures_SOURCES = \
	tests/capture/command.cc \
	tests/capture/datagrams.cc \
	tests/capture/fixture.cc tests/capture/fixture.h \
	tests/capture/pcapng.cc tests/capture/pcapng.h \
	tests/capture/recording.cc \
	tests/capture/streams.cc
EXTRA_DIST += tests/capture/format-1.shunt

# libFuzzer targets. tests/fuzz/run builds them, with clang, in a folder of their own.
EXTRA_PROGRAMS = tests/fuzz/settings tests/fuzz/rc tests/fuzz/ud

tests_fuzz_settings_CPPFLAGS = $(TEST_CPPFLAGS)
tests_fuzz_settings_LDFLAGS = -fsanitize=fuzzer
tests_fuzz_settings_LDADD = libcommon.a
tests_fuzz_settings_SOURCES = tests/config/fuzz.c \
	tools/cli/cli.c tools/cli/describe.c tools/cli/output.c $(IMPORT_FILES)

tests_fuzz_rc_CPPFLAGS = $(TEST_CPPFLAGS)
tests_fuzz_rc_LDFLAGS = -fsanitize=fuzzer
tests_fuzz_rc_LDADD = libcommon.a
tests_fuzz_rc_SOURCES = tests/transport/rdma/fuzz.c \
	src/transport/rdma/rc/news.c src/transport/rdma/rc/post.c src/transport/rdma/rc/reader.c \
	src/transport/rdma/rc/resume.c src/transport/rdma/rc/wire.c src/transport/rdma/rc/writer.c

tests_fuzz_ud_CPPFLAGS = $(TEST_CPPFLAGS)
tests_fuzz_ud_LDFLAGS = -fsanitize=fuzzer
tests_fuzz_ud_LDADD = libcommon.a
tests_fuzz_ud_SOURCES = tests/transport/ud/fuzz.c

EXTRA_PROGRAMS += tests/fuzz/shm
tests_fuzz_shm_LDFLAGS = -fsanitize=fuzzer
tests_fuzz_shm_LDADD = libcommon.a
tests_fuzz_shm_SOURCES = tests/transport/shm/fuzz.c $(TCP_FILES) $(TRANSPORT_FILES) $(SOCKET_FILES) \
	$(CAPTURE_FILES)

EXTRA_PROGRAMS += tests/fuzz/group
tests_fuzz_group_LDFLAGS = -fsanitize=fuzzer
tests_fuzz_group_LDADD = libcommon.a
tests_fuzz_group_SOURCES = tests/transport/shm/fuzz_group.c tests/transport/shm/fuzz_input.h $(TRANSPORT_FILES)

EXTRA_PROGRAMS += tests/fuzz/capture
tests_fuzz_capture_LDFLAGS = -fsanitize=fuzzer
tests_fuzz_capture_LDADD = libcommon.a
tests_fuzz_capture_SOURCES = tests/capture/fuzz.c $(CAPTURE_READER_FILES) tools/cli/cli.c \
	tools/cli/output.c

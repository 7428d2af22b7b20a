# What turns records into packets, which is fuzzed by itself.
CAPTURE_READER_FILES = \
	tools/cli/capture/connection.c tools/cli/capture/connection.h \
	tools/cli/capture/convert.c tools/cli/capture/convert.h \
	tools/cli/capture/datagrams.c \
	tools/cli/capture/filter.c tools/cli/capture/filter.h \
	tools/cli/capture/packet.c tools/cli/capture/packet.h \
	tools/cli/capture/pcapng.c tools/cli/capture/pcapng.h \
	tools/cli/capture/recording.c tools/cli/capture/recording.h \
	tools/cli/capture/savefile.c tools/cli/capture/savefile.h \
	tools/cli/capture/reader.c tools/cli/capture/reader.h \
	tools/cli/capture/streams.c
shunt_SOURCES += $(CAPTURE_READER_FILES) \
	tools/cli/capture/callers.c tools/cli/capture/callers.h \
	tools/cli/capture/command.c \
	tools/cli/capture/listeners.c tools/cli/capture/listeners.h \
	tools/cli/capture/live.c tools/cli/capture/live.h \
	tools/cli/capture/targets.c tools/cli/capture/targets.h \
	tools/cli/capture/tracee.c tools/cli/capture/tracee.h

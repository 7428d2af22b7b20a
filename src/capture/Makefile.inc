CAPTURE_FILES = \
	src/capture/format.h \
	src/capture/lane.c src/capture/lane.h \
	src/capture/live.c src/capture/live.h \
	src/capture/recording.c \
	src/capture/tap.c src/capture/tap.h
libshunt_so_SOURCES += $(CAPTURE_FILES)

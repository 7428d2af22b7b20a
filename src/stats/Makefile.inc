libcommon_a_SOURCES += \
	src/stats/label.h \
	src/stats/layout.h \
	src/stats/reason.c src/stats/reason.h \
	src/stats/socket_option.c src/stats/socket_option.h \
	src/stats/stats.c src/stats/stats.h

SOCKET_FILES = \
	src/socket/blocker.c src/socket/blocker.h \
	src/socket/control.c src/socket/control.h \
	src/socket/eligibility.c src/socket/eligibility.h \
	src/socket/error_queue.c src/socket/error_queue.h \
	src/socket/frame.c src/socket/frame.h \
	src/socket/holders.c src/socket/holders.h \
	src/socket/polling.c src/socket/polling.h \
	src/socket/stamping.c src/socket/stamping.h
libshunt_so_SOURCES += $(SOCKET_FILES)

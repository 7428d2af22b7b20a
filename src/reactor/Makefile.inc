libcommon_a_SOURCES += \
	src/reactor/control.c src/reactor/control.h \
	src/reactor/fd_copy.c src/reactor/fd_copy.h \
	src/reactor/home.c src/reactor/home.h \
	src/reactor/pollable.c src/reactor/pollable.h \
	src/reactor/reactor.c src/reactor/reactor.h \
	src/reactor/timer.c src/reactor/timer.h \
	src/reactor/wait_queue.c src/reactor/wait_queue.h \
	src/reactor/watch.c src/reactor/watch.h

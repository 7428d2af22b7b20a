libshunt_so_SOURCES += \
	src/wait/crowding.c src/wait/crowding.h \
	src/wait/epoll.c src/wait/epoll.h \
	src/wait/epoll_family.c src/wait/epoll_family.h \
	src/wait/epoll_item.h \
	src/wait/epoll_kick.c \
	src/wait/epoll_order.c \
	src/wait/epoll_polled.c \
	src/wait/epoll_review.c \
	src/wait/epoll_scan.h \
	src/wait/epoll_set.c \
	src/wait/epoll_share.c \
	src/wait/epoll_wait.c \
	src/wait/epoll_watch.c \
	src/wait/poll.c src/wait/poll.h \
	src/wait/sleep.c src/wait/sleep.h \
	src/wait/spin.c src/wait/spin.h \
	src/wait/wait.c src/wait/wait.h \
	src/wait/yield.c src/wait/yield.h

SOCKET_FILES = \
	src/socket/blocker.c src/socket/blocker.h \
	src/socket/eligibility.c src/socket/eligibility.h \
	src/socket/holders.c src/socket/holders.h
libshunt_so_SOURCES += $(SOCKET_FILES)

libshunt_so_SOURCES += \
	src/socket/blocker.c src/socket/blocker.h \
	src/socket/eligibility.c src/socket/eligibility.h \
	src/socket/holders.c src/socket/holders.h

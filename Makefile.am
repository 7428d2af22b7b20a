# One non-recursive Makefile: each folder adds its files through a Makefile.inc.

WARNINGS = -Wall -Wextra -Wconversion -Wshadow -Wstrict-prototypes -Wmissing-prototypes \
	$(MUTED_WARNINGS) $(WERROR)
AM_CPPFLAGS = -D_GNU_SOURCE -I$(top_srcdir)/src -I$(top_srcdir)/src/include \
	-DSYSCONFDIR='"$(sysconfdir)"' -DLIBDIR='"$(libdir)"' $(RDMA_CFLAGS)
AM_CFLAGS = -std=c11 -fPIC -fno-plt -fvisibility=hidden -pthread $(WARNINGS)

bin_PROGRAMS =
check_PROGRAMS =
check_LIBRARIES =
EXTRA_DIST = README.md
CLEANFILES =

include_HEADERS = src/include/shunt.h

# What the library, the shunt command and the unit tests have in common.
noinst_LIBRARIES = libcommon.a
libcommon_a_SOURCES =

# The library is opened by path and never linked against, so it needs no libtool or version.
preloadexecdir = $(libdir)
preloadexec_PROGRAMS = libshunt.so
libshunt_so_SOURCES =
libshunt_so_LDADD = libcommon.a
# It needs all of libc's libraries, though no symbol of some: src/base/real.c looks into them.
libshunt_so_LDFLAGS = -shared -Wl,-soname,libshunt.so -Wl,-z,defs -Wl,-Bsymbolic-functions -Wl,-z,now -Wl,-z,nodelete \
	-Wl,--no-as-needed -Wl,--version-script=$(top_srcdir)/preload/libshunt.map
EXTRA_DIST += preload/libshunt.map

include src/base/Makefile.inc
include src/config/Makefile.inc
include src/stats/Makefile.inc
include src/reactor/Makefile.inc
include src/ring/Makefile.inc
include src/capture/Makefile.inc
include src/session/Makefile.inc
include src/transport/Makefile.inc
include src/transport/rdma/Makefile.inc
include src/socket/Makefile.inc
include src/tcp/Makefile.inc
include src/udp/Makefile.inc
include src/wait/Makefile.inc
include src/process/Makefile.inc
include src/calls/Makefile.inc
include preload/Makefile.inc
include tools/Makefile.inc
include tests/Makefile.inc
include docs/man/Makefile.inc
include config/packaging/Makefile.inc

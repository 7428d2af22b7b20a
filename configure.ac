AC_PREREQ([2.69])
AC_INIT([shunt], [0.2.0])
AC_CONFIG_SRCDIR([src/include/shunt.h])
AC_CONFIG_AUX_DIR([config/aux])
AC_CONFIG_HEADERS([config/build-config.h])
AM_INIT_AUTOMAKE([foreign subdir-objects -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
dnl Only the tests are C++, and optimizing them triples the time that they take to build.
dnl Debug data beyond line numbers adds half again.
: "${CXXFLAGS=-g1 -O0}"
AC_PROG_CXX
: "${AR_FLAGS=cr}"
: "${ARFLAGS=cr}"
AC_SUBST([ARFLAGS])
AM_PROG_AR
AC_PROG_RANLIB
PKG_PROG_PKG_CONFIG

AC_ARG_ENABLE([werror],
	[AS_HELP_STRING([--enable-werror], [treat warnings as errors (for developers)])])
AS_IF([test "x$enable_werror" = xyes], [WERROR=-Werror])
AC_SUBST([WERROR])

dnl gcc 8 and 9 object to `byte |= 1`, and gcc 8 to designated initializers with atomics in them.
AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
#if !defined(__clang__) && __GNUC__ < 10
#error
#endif
]])], [], [MUTED_WARNINGS='-Wno-conversion -Wno-missing-field-initializers'])
AC_SUBST([MUTED_WARNINGS])

dnl Before glibc 2.34 these are libraries of their own.
AC_SEARCH_LIBS([dlopen], [dl])
AC_SEARCH_LIBS([pthread_create], [pthread])
AC_SEARCH_LIBS([aio_read], [rt])
AC_SEARCH_LIBS([openpty], [util])

dnl rdma-core is loaded on first need, so only its headers are used here.
AC_ARG_WITH([rdma],
	[AS_HELP_STRING([--without-rdma], [build the shared-memory transport only])],
	[], [with_rdma=yes])
AS_IF([test "x$with_rdma" != xno], [
	PKG_CHECK_MODULES([RDMA], [libibverbs librdmacm], [],
		[AC_MSG_ERROR([rdma-core's development files are missing (Debian: libibverbs-dev and librdmacm-dev; RHEL: rdma-core-devel); install them or pass --without-rdma])])
	AC_DEFINE([HAVE_RDMA], [1], [Build the RDMA transport.])])
AM_CONDITIONAL([HAVE_RDMA], [test "x$with_rdma" != xno])

PKG_CHECK_MODULES([GTEST], [gtest >= 1.11], [have_gtest=yes],
	[have_gtest=no
	 AC_MSG_WARN([Google Test 1.11 or later is missing (Debian: libgtest-dev; RHEL: gtest-devel): the tests will not be built])])
AM_CONDITIONAL([HAVE_GTEST], [test "x$have_gtest" = xyes])

AM_CONDITIONAL([CROSS_COMPILING], [test "x$cross_compiling" = xyes])

AC_CONFIG_FILES([Makefile config/packaging/shunt.pc])
AC_OUTPUT

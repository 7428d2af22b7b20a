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

dnl libconfig and rdma-core are loaded on first need, so only their headers are used here.
PKG_CHECK_MODULES([LIBCONFIG], [libconfig], [],
	[AC_MSG_ERROR([libconfig's development files are missing (Debian: libconfig-dev)])])
AC_CHECK_TOOL([OBJDUMP], [objdump])
PKG_CHECK_VAR([LIBCONFIG_LIBDIR], [libconfig], [libdir])
libconfig_soname=`$OBJDUMP -p "$LIBCONFIG_LIBDIR/libconfig.so" | sed -n 's/^ *SONAME *//p'`
AS_IF([test -z "$libconfig_soname"],
	[AC_MSG_ERROR([cannot read the SONAME of $LIBCONFIG_LIBDIR/libconfig.so])])
AC_DEFINE_UNQUOTED([LIBCONFIG_SONAME], ["$libconfig_soname"], [The libconfig that matches its header.])

AC_ARG_WITH([rdma],
	[AS_HELP_STRING([--without-rdma], [build the shared-memory transport only])],
	[], [with_rdma=yes])
AS_IF([test "x$with_rdma" != xno], [
	PKG_CHECK_MODULES([RDMA], [libibverbs librdmacm], [],
		[AC_MSG_ERROR([rdma-core's development files are missing (Debian: libibverbs-dev and librdmacm-dev); install them or pass --without-rdma])])
	AC_DEFINE([HAVE_RDMA], [1], [Build the RDMA transport.])])
AM_CONDITIONAL([HAVE_RDMA], [test "x$with_rdma" != xno])

PKG_CHECK_MODULES([GTEST], [gtest], [have_gtest=yes],
	[have_gtest=no
	 AC_MSG_WARN([Google Test is missing (Debian: libgtest-dev): the tests will not be built])])
AM_CONDITIONAL([HAVE_GTEST], [test "x$have_gtest" = xyes])

AM_CONDITIONAL([CROSS_COMPILING], [test "x$cross_compiling" = xyes])

AC_CONFIG_FILES([Makefile config/packaging/shunt.pc])
AC_OUTPUT

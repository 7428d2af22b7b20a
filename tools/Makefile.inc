bin_PROGRAMS += shunt
shunt_CPPFLAGS = $(AM_CPPFLAGS) -DBINDIR='"$(bindir)"'
shunt_LDADD = libcommon.a
shunt_SOURCES = \
	tools/cli/abilities.c tools/cli/abilities.h \
	tools/cli/cli.c tools/cli/cli.h \
	tools/cli/config.c \
	tools/cli/connection.c tools/cli/connection.h \
	tools/cli/describe.c tools/cli/describe.h \
	tools/cli/device.c tools/cli/device.h \
	tools/cli/doctor.c tools/cli/doctor.h \
	tools/cli/doctor_rdma.c \
	tools/cli/fabric.c \
	tools/cli/figures.c tools/cli/figures.h \
	tools/cli/kernel.c tools/cli/kernel.h \
	tools/cli/keygen.c \
	tools/cli/library.c \
	tools/cli/main.c \
	tools/cli/output.c tools/cli/output.h \
	tools/cli/probe.c \
	tools/cli/proc.c tools/cli/proc.h \
	tools/cli/program.c tools/cli/program.h \
	tools/cli/published.c tools/cli/published.h \
	tools/cli/run.c \
	tools/cli/sampling.h \
	tools/cli/snapshot.c tools/cli/snapshot.h \
	tools/cli/stat.c \
	tools/cli/stat_delays.c \
	tools/cli/stat_history.c \
	tools/cli/stat_json.c \
	tools/cli/stat_prometheus.c \
	tools/cli/stat_table.c \
	tools/cli/toggle.c
include tools/cli/bench/Makefile.inc
include tools/cli/capture/Makefile.inc
include tools/cli/conformance/Makefile.inc
include tools/cli/import/Makefile.inc

# For tools/compare.
noinst_PROGRAMS = tabulate
tabulate_LDADD = libcommon.a
tabulate_SOURCES = tools/tabulate/chart.c tools/tabulate/line.h tools/tabulate/main.c \
	tools/cli/cli.c tools/cli/figures.c tools/cli/output.c

# Installed as an example, so that an installation never replaces a host's settings.
dist_pkgdata_DATA = config/shunt.conf

# These come from the tables of options and of VMA's variables. A test checks that they are current.
update-docs: shunt$(EXEEXT)
	./shunt config sample >$(top_srcdir)/config/shunt.conf
	./shunt config reference >$(top_srcdir)/docs/options.md
	./shunt config reference vma | sed -i -e '/^<!-- Made from/r /dev/stdin' \
		-e '/^<!-- Made from/,/^$$/{/^|/d}' $(top_srcdir)/docs/vma.md
.PHONY: update-docs

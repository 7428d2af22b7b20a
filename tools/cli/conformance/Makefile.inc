shunt_SOURCES += \
	tools/cli/conformance/check.c tools/cli/conformance/check.h \
	tools/cli/conformance/datagrams.c \
	tools/cli/conformance/pass.c tools/cli/conformance/pass.h \
	tools/cli/conformance/qp_fault.c tools/cli/conformance/qp_fault.h \
	tools/cli/conformance/report.c tools/cli/conformance/report.h \
	tools/cli/conformance/streams.c

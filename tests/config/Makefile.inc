tests_unit_SOURCES += \
	tests/config/libconfig.c \
	tests/config/log.c \
	tests/ring/memory.c \
	tests/config/policy.c
tests_commands_SOURCES += \
	tests/config/effects.cc \
	tests/config/file.cc

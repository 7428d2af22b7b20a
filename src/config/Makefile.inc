libcommon_a_SOURCES += \
	src/config/address.c src/config/address.h \
	src/config/config.c src/config/config.h \
	src/config/document.c \
	src/config/encoding.c \
	src/config/file.c src/config/file.h \
	src/config/key.c src/config/key.h \
	src/config/libconfig.c src/config/libconfig.h \
	src/config/option.c src/config/option.h \
	src/config/options.h \
	src/config/rule.c src/config/rule.h \
	src/config/scalar.c src/config/scalar.h \
	src/config/settings.c src/config/settings.h \
	src/config/text.c src/config/text.h \
	src/config/tidy.c src/config/tidy.h \
	src/config/value.c src/config/value.h

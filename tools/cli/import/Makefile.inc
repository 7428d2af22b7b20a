# shunt config import. The settings' fuzzer has these too.
IMPORT_FILES = \
	tools/cli/import/commands.c \
	tools/cli/import/convert.c \
	tools/cli/import/import.c tools/cli/import/import.h \
	tools/cli/import/internal.h \
	tools/cli/import/lines.c \
	tools/cli/import/remarks.c \
	tools/cli/import/rules.c \
	tools/cli/import/statements.c \
	tools/cli/import/variables.c \
	tools/cli/import/words.c tools/cli/import/words.h
shunt_SOURCES += $(IMPORT_FILES)

if HAVE_RDMA
# tests/run --device NAME puts this folder on the library path. The real library is reached by a link
# of another name, and librdmacm and the providers must find its versions in the model.
MODEL_FOLDER = tests/model
check_PROGRAMS += tests/model/libibverbs.so.1 tests/model/libmlx5.so.1

tests_model_libmlx5_so_1_CPPFLAGS = $(TEST_CPPFLAGS)
tests_model_libmlx5_so_1_SOURCES = tests/transport/model/mlx5dv.c
tests_model_libmlx5_so_1_LDFLAGS = -shared -Wl,-soname,libmlx5.so.1

tests_model_libibverbs_so_1_CPPFLAGS = $(TEST_CPPFLAGS)
tests_model_libibverbs_so_1_SOURCES = \
	tests/transport/model/clock.c \
	tests/transport/model/internal.h \
	tests/transport/model/model.h \
	tests/transport/model/objects.c \
	tests/transport/model/profiles.c \
	tests/transport/model/requests.c
tests_model_libibverbs_so_1_LDFLAGS = -shared -Wl,-soname,libibverbs.so.1 -Wl,-Bsymbolic \
	-Wl,--version-script=$(MODEL_FOLDER)/versions -Wl,--no-as-needed
tests_model_libibverbs_so_1_LDADD = $(MODEL_FOLDER)/stub.so tests/model/libmlx5.so.1
tests_model_libibverbs_so_1_DEPENDENCIES = $(tests_model_libibverbs_so_1_LDADD)

$(MODEL_FOLDER)/stub.so:
	$(AM_V_GEN)$(MKDIR_P) $(@D) && \
	real=$$($(PKG_CONFIG) --variable=libdir libibverbs)/libibverbs.so.1 && \
	ln -sf "$$real" $(@D)/libibverbs-real.so && \
	objdump -p "$$real" | awk '/^[0-9]+ 0x00 / {print $$4 " {};"}' >$(@D)/versions && \
	$(CC) -shared -Wl,-soname,libibverbs-real.so -o $@ -x c /dev/null
CLEANFILES += $(MODEL_FOLDER)/stub.so $(MODEL_FOLDER)/versions $(MODEL_FOLDER)/libibverbs-real.so

# Needs a model, and runs in both guests at once: tests/run -d mlx5 -p tests/device-hosts rdma
check_PROGRAMS += tests/device-hosts
tests_device_hosts_CPPFLAGS = $(TEST_CPPFLAGS)
tests_device_hosts_LDADD = $(TEST_LIBS)
nodist_EXTRA_tests_device_hosts_SOURCES = tests/link-as-c++.cc
tests_device_hosts_SOURCES = $(HOSTS_HARNESS) \
	tests/transport/model/cases.c tests/transport/model/cases.h \
	tests/transport/model/growth.c \
	tests/transport/model/quirks.c \
	tests/transport/model/sizing.c
endif

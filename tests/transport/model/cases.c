#include "transport/model/cases.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

struct model *the_model(void)
{
	void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
	struct model *model = library ? dlsym(library, "model") : NULL;

	if (!model)
		CASE_FAIL("no model is loaded: use tests/run --device");
	return model;
}

bool model_is(const char *name)
{
	const char *chosen = getenv("SHUNT_TEST_DEVICE");

	return chosen && !strcmp(chosen, name);
}

/* The variables that have been set so far. A later assignment replaces an earlier one. */
#include <string.h>
#include <strings.h>

#include "internal.h"

#define MAX_VARIABLES 4096

static const char *suffix_by(const char *name, int (*compare)(const char *, const char *, size_t))
{
	if (compare(name, "VMA_", 4) == 0)
		return name + 4;
	return compare(name, "XLIO_", 5) == 0 ? name + 5 : NULL;
}

const char *variable_suffix(const char *name)
{
	return suffix_by(name, strncmp);
}

size_t variable_name_length(const char *text)
{
	size_t length = 0;

	while (text_is_letter(text[length]) || text[length] == '_' ||
	       (length && text_is_digit(text[length])))
		length++;
	return length;
}

struct variable *variable_find(const struct import *import, const char *name, size_t length)
{
	for (size_t i = 0; length && i < import->variable_count; i++)
		if (strncmp(import->variables[i].name, name, length) == 0 &&
		    !import->variables[i].name[length])
			return &import->variables[i];
	return NULL;
}

const struct variable *variable_of_vma(const struct import *import, const char *suffix)
{
	for (size_t i = import->variable_count; i-- > 0;) {
		const char *own = variable_suffix(import->variables[i].name);

		if (own && strcmp(own, suffix) == 0)
			return &import->variables[i];
	}
	return NULL;
}

static void drop(struct import *import, struct variable *variable)
{
	const struct variable *end = &import->variables[--import->variable_count];

	memmove(variable, variable + 1, (size_t)(end - variable) * sizeof(*variable));
}

void variables_clear_unit(struct import *import)
{
	for (size_t i = import->variable_count; i-- > 0;) {
		struct variable *variable = &import->variables[i];

		if (!variable->is_from_unit)
			continue;
		if (variable_suffix(variable->name))
			import_remark(import, REMARK_NOTE, &variable->place,
				      "cleared by an empty Environment= (%s)",
				      place_name(import, &import->at));
		drop(import, variable);
	}
}

static void remark_on(struct import *import, const struct variable *variable)
{
	const char *suffix = variable_suffix(variable->name);
	const struct variable *old = suffix ? variable_of_vma(import, suffix) : NULL;

	/* The two may be branches of an if, or be for two programs. Only the user can choose. */
	if (old && strcmp(old->value, variable->value) != 0)
		import_remark(import, REMARK_LEFT_OUT, &old->place, "overridden by %.200s (%s)",
			      variable->place.text, place_name(import, &variable->place));
	if (suffix)
		import->has_settings = true;
	else if (strcmp(variable->name, "LD_PRELOAD") == 0)
		import_remark(
			import, REMARK_NOTE, &variable->place,
			"take libvma or libxlio out of it, and start the program with shunt run");
	else if (suffix_by(variable->name, strncasecmp))
		import_remark(import, REMARK_LEFT_OUT, &variable->place,
			      "VMA reads only names in capitals");
	else if (!variable->is_exact)
		commands_note_mention(import, &variable->place, variable->value);
}

void variable_assign(struct import *import, const struct variable *variable)
{
	struct variable *old = variable_find(import, variable->name, strlen(variable->name));

	remark_on(import, variable);
	if (old && !variable_suffix(old->name) && old->is_exact && !old->is_expanded)
		commands_note_mention(import, &old->place, old->value);
	if (old)
		drop(import, old);
	if (import->variable_count == MAX_VARIABLES)
		import_complain(import, "the importer takes at most %d variables", MAX_VARIABLES);
	else
		*APPEND(import->variables, import->variable_count) = *variable;
}

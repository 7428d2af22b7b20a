/* The option table and settings, written out for people. */
#pragma once

#include <stdio.h>

#include "config/rule.h"
#include "config/settings.h"

void describe_help(void);
/* config/shunt.conf */
void describe_sample(void);
/* docs/options.md */
void describe_reference(void);
/* As a configuration file, with each value's source in a comment. */
void describe_settings(const struct settings *settings);
/* The same without the rules. */
void describe_options(const struct settings *settings);
/* One value as the file takes it, in quotes unless it is a flag or a number. */
void describe_item(FILE *stream, const struct option_spec *option, const char *text);
/* One line in the file's syntax, without a newline. */
void describe_rule(FILE *stream, const struct rule *rule);

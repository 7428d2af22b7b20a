/*
 * Whichever libconfig the host has. Its header describes one soname only, and reaches into its
 * structures by macros, so this declares the parts that releases 1.5 to 1.8 have in common.
 */
#pragma once

#include "base/compiler.h"

enum {
	LIBCONFIG_GROUP = 1,
	LIBCONFIG_LIST = 8
};

/* The start of config_setting_t. */
struct libconfig_setting {
	const char *name;
	short type, format;
	uint64_t value;
	void *parent, *tree, *hook;
	unsigned int line;
};

/* Room for config_t, which takes at most 88 bytes. Only its root has a fixed place. */
union libconfig_tree {
	const struct libconfig_setting *root;
	char bytes[256];
};

struct libconfig_error {
	const char *text, *file;
	int line;
};

struct libconfig {
	void *handle;
	size_t error_offset;
	void (*init)(union libconfig_tree *tree);
	int (*read_string)(union libconfig_tree *tree, const char *text);
	void (*destroy)(union libconfig_tree *tree);
	const struct libconfig_setting *(*get_elem)(const struct libconfig_setting *setting,
						    unsigned int index);
	const char *(*get_string)(const struct libconfig_setting *setting);
};

/* On failure dlerror() says why. Close it in either case. */
bool libconfig_open(struct libconfig *library);
void libconfig_close(struct libconfig *library);
/* After read_string() has failed. */
struct libconfig_error libconfig_last_error(const struct libconfig *library,
					    const union libconfig_tree *tree);

/* Shunt's view of libconfig's structures fits the release that is loaded. */
#include "config/libconfig.h"
#include "harness/harness.h"

TEST_IN_C(Libconfig, SettingGivesItsNameTypeAndLine)
{
	const struct libconfig_setting *list;
	struct libconfig library;
	union libconfig_tree tree;

	CHECK(libconfig_open(&library));
	library.init(&tree);
	CHECK(library.read_string(&tree, "\n\nports = (\"80\");"));
	CHECK_EQ(tree.root->type, LIBCONFIG_GROUP);
	list = library.get_elem(tree.root, 0);
	CHECK(!strcmp(list->name, "ports"));
	CHECK_EQ(list->type, LIBCONFIG_LIST);
	CHECK_EQ(list->line, 3);
	library.destroy(&tree);
	libconfig_close(&library);
}

TEST_IN_C(Libconfig, ErrorGivesItsTextAndLine)
{
	struct libconfig library;
	union libconfig_tree tree;

	CHECK(libconfig_open(&library));
	library.init(&tree);
	CHECK(!library.read_string(&tree, "\n\nport = ;"));
	CHECK(!strcmp(libconfig_last_error(&library, &tree).text, "syntax error"));
	CHECK_EQ(libconfig_last_error(&library, &tree).line, 3);
	library.destroy(&tree);
	libconfig_close(&library);
}

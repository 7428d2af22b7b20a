/* shunt doctor --full: a conformance pass between two hosts. */
#pragma once

#include "../doctor.h"

/* Before the library is loaded: the settings in force, changed as the pass needs them. */
void pass_export_settings(const struct probe *probe);
/* Opens the client's report, so that a bad name is found before the pass. */
void pass_prepare(const struct probe *probe);
/*
 * Goes on from the upgrade test's connection. Only the listening end has a listener. With a
 * `hindrance` it runs no check. Returns the exit status.
 */
int pass_run(const struct probe *probe, int control, int listener, const char *hindrance);

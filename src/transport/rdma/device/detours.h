/* Sends the libraries' calls that may open or close a descriptor by way of the descriptor thread.
 */
#pragma once

/* Replaces those entries of `verbs` and `cm`, after each load. */
void detours_install(void);

/* Tells publishers that a link, an address or a route has changed. Both need reactor_lock. */
#pragma once

#include "base/compiler.h"

/* Goes up with each change that a reactor_poll() finds. */
extern _Atomic uint32_t route_news_count;

/* Harmless if it has started. */
int route_news_start(void);
void route_news_stop(void);

/* The transports that this build has. The layers above name none of them. */
#pragma once

#include "transport/transport.h"

/* The transport that uses a device, or the one that does not. NULL if it was not built in. */
const struct transport *transport_find(bool uses_device);

/* Bracket a change of credentials: see struct transport. */
void transports_suspend(void);
void transports_resume(void);
void transports_beat(void);

/*
 * After a link has failed, the peer's resume header may reach a socket that the program has closed.
 * The kernel would answer with a reset, and drop what it had yet to send. So a small process keeps
 * such sockets open until the peer has acknowledged their FIN. A socket filter could drop the
 * header instead, but Linux allows one on TCP only with CAP_NET_ADMIN.
 */
#pragma once

#include "base/compiler.h"

/* For the last holder. The socket is kept from when that loses its lock, if it is still marked. */
void keeper_mark(int fd, bool is_closing);
/* Gives a marked socket to the keeper. If none can be started, it closes as any other. */
void keeper_hand_over(int fd);
/* For a courier, which does the keeper's work itself. Returns when that is done. */
void keeper_serve_here(int fd);

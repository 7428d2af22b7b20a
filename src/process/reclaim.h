/*
 * A borrower that runs Shunt trades its stand-in for the real socket, once it is the only holder of
 * the one and the relay of the other. Then the relay ends, and the connection can be fast again.
 *
 *   borrower: the stand-in, as proof    relay: the real socket, if all the borrower wrote is in it
 *   borrower: a byte, to commit         relay: the unread bytes through the stand-in, then a byte
 */
#pragma once

#include "process/tcp_file.h"

/* The borrower's side. Both need no lock held. */
void reclaim_consider(struct tcp *tcp);
void reclaim_try(struct tcp *tcp);

/* The relay's side. Returns a listener, or a negative errno. */
int reclaim_listen(uint64_t stand_in_inode);
/* Serves one caller at the listener. If that has been sent the socket, returns its connection. */
int reclaim_grant(int listener, uint64_t stand_in_inode, int near, int real);
/* Once the connection is readable. If so, write the unread bytes to `near`, and finish. */
bool reclaim_is_committed(int connection);
void reclaim_finish(int connection, int near);

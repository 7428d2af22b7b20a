/* Evidence that the process uses or waits for sockets by calls that pass no wrapper. */
#pragma once

#include "base/elf.h"
#include "reactor/pollable.h"
#include "socket/blocker.h"

/* At start-up: notes which descriptors were inherited. */
void unseen_start(void);
/* A vet_function. */
enum blocker unseen_vet(struct pollable *socket);

/* unseen_code.c: system calls that are made inline. */

/* Notes an object's code, to be searched when it first matters. Needs the loader's lock. */
void unseen_add_code(const struct elf_object *object, const char *path);
/* Searches what has not been searched yet, and gives what was found in all of it. */
enum blocker unseen_search_code(void);
/* The same, unless no socket has ever been about to leave the kernel. */
enum blocker unseen_review_code(void);

/* Proof that a message comes from a holder of rdma.key_file. */
#pragma once

#include "stats/reason.h"

#define PROOF_SIZE 16

bool proof_is_keyed(void);

/* Loads libsodium if there is a key. Not for two threads at once. */
enum reason proof_prepare(void);

enum reason proof_make_nonce(void *nonce, size_t size);

/* HMAC-SHA-256, cut short. Without a key it is a checksum, which shows only that views agree. */
void proof_make(const void *message, size_t size, uint8_t proof[PROOF_SIZE]);
bool proof_check(const void *message, size_t size, const uint8_t proof[PROOF_SIZE]);

/* A quick hash that is the same on every host. It detects accidents, not attacks. */
uint64_t checksum(const void *data, size_t size);

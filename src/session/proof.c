#include "session/proof.h"

#include <dlfcn.h>
#include <string.h>

#include "base/fd_thread.h"
#include "base/log.h"
#include "base/sys.h"
#include "config/config.h"

#define HMAC_SIZE 32

/* These two calls have kept their form in every release, so building needs no headers. */
static int (*hmac_sha256)(uint8_t *out, const uint8_t *in, unsigned long long size,
			  const uint8_t *key);
static int (*compare_in_constant_time)(const void *a, const void *b, size_t size);

_Static_assert(KEY_SIZE == 32, "crypto_auth_hmacsha256 takes a 32-byte key");

bool proof_is_keyed(void)
{
	return config.rdma.key_file != NULL;
}

static void load_sodium(void *error)
{
	static const char *const names[] = { "libsodium.so.26", "libsodium.so.23" };
	void *library = NULL;
	int (*initialize)(void);

	for (size_t i = 0; !library && i < ARRAY_SIZE(names); i++)
		library = dlopen(names[i], RTLD_LAZY);
	if (!library) {
		*(const char **)error = dlerror();
		return;
	}
	initialize = (__typeof__(initialize))dlsym(library, "sodium_init");
	compare_in_constant_time =
		(__typeof__(compare_in_constant_time))dlsym(library, "sodium_memcmp");
	if (initialize && compare_in_constant_time && initialize() >= 0)
		hmac_sha256 = (__typeof__(hmac_sha256))dlsym(library, "crypto_auth_hmacsha256");
}

enum reason proof_make_nonce(void *nonce, size_t size)
{
	const int error = sys_random(nonce, size);

	return error ? reason_of_shortage(error) : REASON_NONE;
}

enum reason proof_prepare(void)
{
	const char *error = NULL;
	enum reason reason;
	uint8_t byte;

	if (!proof_is_keyed() || hmac_sha256)
		return REASON_NONE;
	/* Without getrandom, libsodium would keep /dev/urandom by a number of the descriptor
	 * thread's table. */
	reason = proof_make_nonce(&byte, sizeof(byte));
	if (reason)
		return reason;
	fd_thread_run(load_sodium, (void *)&error);
	if (error)
		log_error("rdma.key_file needs libsodium: %s", error);
	return hmac_sha256 ? REASON_NONE : REASON_NO_CRYPTO_LIBRARY;
}

void proof_make(const void *message, size_t size, uint8_t proof[PROOF_SIZE])
{
	uint8_t digest[HMAC_SIZE] = { 0 };

	if (proof_is_keyed()) {
		hmac_sha256(digest, message, size, config.key);
	} else {
		const uint64_t sum = checksum(message, size);

		memcpy(digest, &sum, sizeof(sum));
	}
	memcpy(proof, digest, PROOF_SIZE);
}

bool proof_check(const void *message, size_t size, const uint8_t proof[PROOF_SIZE])
{
	uint8_t expected[PROOF_SIZE];

	proof_make(message, size, expected);
	return !(proof_is_keyed() ? compare_in_constant_time : memcmp)(expected, proof, PROOF_SIZE);
}

uint64_t checksum(const void *data, size_t size)
{
	const uint8_t *bytes = data;
	uint64_t sum = size;

	for (size_t done = 0; done < size; done += sizeof(sum)) {
		uint64_t word = 0;

		memcpy(&word, bytes + done, min_size(sizeof(word), size - done));
		sum = (sum ^ word) * UINT64_C(0x9e3779b97f4a7c15);
		sum ^= sum >> 29;
	}
	return sum;
}

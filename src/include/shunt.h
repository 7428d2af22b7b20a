/*
 * Shunt's optional API. Nothing needs linking: when libshunt.so is not preloaded, every socket is
 * reported to be on the kernel, and each call does its work through the kernel or does nothing.
 */
#ifndef SHUNT_H
#define SHUNT_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

enum shunt_path {
	SHUNT_PATH_KERNEL,
	SHUNT_PATH_SHM,
	SHUNT_PATH_RDMA
};

/* Later versions only add fields at the end. */
struct shunt_status {
	enum shunt_path receive_path, send_path;
	/* As `shunt stat` names it; "none" while either direction is fast. Never freed. */
	const char *reason;
	uint64_t fast_bytes_received, fast_bytes_sent;
	uint64_t upgrades; /* times a direction turned fast */
	/* For the reason "socket_option", its name, such as "SO_MARK". Otherwise empty. */
	char option[32];
};

/* The library's side of the functions below. Call those instead. */
struct shunt_api {
	size_t size; /* later versions only add members at the end */
	int (*query)(int fd, struct shunt_status *status, size_t status_size);
	int (*seal)(int fd);
	int (*wait_until_fast)(int fd, int milliseconds);
	ssize_t (*receive)(int fd, const void **data, void *spare, size_t size, int flags);
	int (*release)(int fd, const void *data);
	void *(*reserve)(int fd, void *spare, size_t size);
	ssize_t (*commit)(int fd, void *data, void *spare, size_t size, int flags);
	void (*warm)(int fd, size_t size);
};

#ifndef SHUNT_BUILDING_LIBRARY
#include <dlfcn.h>

/* Looked up at run time, because a weak reference is lost in a program that is not PIE. */
static inline const struct shunt_api *shunt_find_api(void)
{
	static const struct shunt_api absent = {
		0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
	};
	static const struct shunt_api *found;
	const struct shunt_api *api = __atomic_load_n(&found, __ATOMIC_RELAXED);

	if (!api) {
		api = (const struct shunt_api *)dlsym(NULL /* RTLD_DEFAULT */, "shunt_api");
		api = api ? api : &absent;
		__atomic_store_n(&found, api, __ATOMIC_RELAXED);
	}
	return api;
}

#define SHUNT_API_HAS(api, member) ((api)->size > offsetof(struct shunt_api, member))

static inline int shunt_is_loaded(void)
{
	return SHUNT_API_HAS(shunt_find_api(), query);
}

/* Tells which path a socket is on. Returns 0, or -1 with ENOTSOCK if Shunt does not serve it. */
static inline int shunt_query(int fd, struct shunt_status *status)
{
	const struct shunt_api *api = shunt_find_api();
	const struct shunt_status plain = {
		SHUNT_PATH_KERNEL, SHUNT_PATH_KERNEL, "not_loaded", 0, 0, 0, ""
	};

	*status = plain;
	return SHUNT_API_HAS(api, query) ? api->query(fd, status, sizeof(*status)) : 0;
}

/*
 * Moves a connection back to the kernel until its next call through libc. Use it just before
 * writing in a way that Shunt cannot see, such as an inline system call. Returns as shunt_query()
 * does.
 */
static inline int shunt_seal(int fd)
{
	const struct shunt_api *api = shunt_find_api();

	return SHUNT_API_HAS(api, seal) ? api->seal(fd) : 0;
}

/*
 * Offers an upgrade now, and waits until the next send on a TCP connection will be fast. A negative
 * time means no limit. Returns 0, or -1 with ETIMEDOUT, EINTR, ENOTCONN, ENOTSOCK, or EOPNOTSUPP if
 * waiting will not help, in which case shunt_query() has the reason. The socket works either way.
 */
static inline int shunt_wait_until_fast(int fd, int milliseconds)
{
	const struct shunt_api *api = shunt_find_api();

	if (SHUNT_API_HAS(api, wait_until_fast))
		return api->wait_until_fast(fd, milliseconds);
	errno = EOPNOTSUPP;
	return -1;
}

/*
 * As recv(fd, spare, size, flags), but it may leave the bytes where they arrived. Either way *data
 * points to them, until shunt_release() or close(). A peer on the same host can change bytes that
 * are left in place, so copy a field before you check it.
 */
static inline ssize_t shunt_receive(int fd, const void **data, void *spare, size_t size, int flags)
{
	const struct shunt_api *api = shunt_find_api();

	if (SHUNT_API_HAS(api, receive))
		return api->receive(fd, data, spare, size, flags);
	*data = spare;
	return recv(fd, spare, size, flags);
}

/*
 * Gives back what shunt_receive() pointed to. Reading or polling the socket before this costs a
 * copy; if memory for that was short, this fails with ENOMEM and the bytes may have changed.
 */
static inline int shunt_release(int fd, const void *data)
{
	const struct shunt_api *api = shunt_find_api();

	return SHUNT_API_HAS(api, release) ? api->release(fd, data) : 0;
}

/*
 * Returns where to build the next `size` bytes to send: in the ring if they fit there now, and
 * otherwise in `spare`, which must have that size. It never waits. Follow it with shunt_commit().
 */
static inline void *shunt_reserve(int fd, void *spare, size_t size)
{
	const struct shunt_api *api = shunt_find_api();

	return SHUNT_API_HAS(api, reserve) ? api->reserve(fd, spare, size) : spare;
}

/*
 * Sends the first `size` bytes of what shunt_reserve() returned, as send() would; 0 gives the
 * reservation up. After an error or a short count the bytes are in `spare`.
 */
static inline ssize_t shunt_commit(int fd, void *data, void *spare, size_t size, int flags)
{
	const struct shunt_api *api = shunt_find_api();

	if (data != spare && SHUNT_API_HAS(api, commit))
		return api->commit(fd, data, spare, size, flags);
	return size ? send(fd, spare, size, flags) : 0;
}

/* Brings the code and memory for a TCP send of that size into the caches, and sends nothing. */
static inline void shunt_warm(int fd, size_t size)
{
	const struct shunt_api *api = shunt_find_api();

	if (SHUNT_API_HAS(api, warm))
		api->warm(fd, size);
}
#endif

#ifdef __cplusplus
}
#endif

#endif

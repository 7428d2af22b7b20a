#pragma once

#include "transport/model/model.h"

#define EXPORT __attribute__((visibility("default")))
/* What every device of the lab can inline. */
#define REAL_INLINE_SIZE 64

extern EXPORT struct model model;

/* A write whose bytes need not be in place yet. */
struct loose_write {
	uint64_t number, address;
	uint32_t key, size;
	uint8_t start[REAL_INLINE_SIZE];
};

/* The model's side of a QP or CQ. */
struct object {
	void *memory;
	size_t size;
	struct ibv_mr *mr;

	/* A QP's. */
	uint32_t inline_size, send_depth;
	bool in_thread_domain, shares_doorbell;
	_Atomic bool is_posting;
	struct loose_write loose;
	uint64_t posted;
	/* Signalled requests that are under way, and the last that is known to be in place. */
	struct {
		uint64_t number;
		bool is_read;
	} signalled[4096];
	_Atomic uint64_t signals_posted, signals_polled, completed, proven;
	struct ibv_qp *qp;

	/* A CQ's. */
	struct object *sender; /* the last QP whose sends it takes */
	uint64_t stamp_flags;
	uint32_t polls;
	struct ibv_wc current;
	uint64_t current_stamp;
};

/* objects.c */
struct object *object_of(const void *handle);
/* The real library's function. */
void *real_function(const char *name);
#define REAL(name) ((__typeof__(&(name)))real_function(#name))
__attribute__((noreturn)) void model_fail(const char *what);

/* requests.c */
void requests_take_over(struct ibv_context *context);

/* clock.c */
uint64_t clock_counter(void);
int clock_query(struct ibv_context *context, struct ibv_values_ex *values);
void clock_extend_cq(struct ibv_cq_ex *cq);

/* profiles.c */
const struct model_profile *profile_find(const char *name);

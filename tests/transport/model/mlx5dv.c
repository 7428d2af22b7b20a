/* The one call of libmlx5.so.1 that Shunt makes. The lab's devices have no use for the real one. */
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <time.h>

#include "transport/model/internal.h"

#define SHIFT 20
#define CALLS_PER_CLOCK_UPDATE 7

/* _mlx5dv_get_clock_info() in providers/mlx5/mlx5.c gives EBUSY while the kernel writes the page.
 */
EXPORT int mlx5dv_get_clock_info(struct ibv_context *context, struct mlx5dv_clock_info *info)
{
	static _Atomic unsigned int calls;
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	struct timespec now;

	if (++calls % CALLS_PER_CLOCK_UPDATE == 0)
		return EBUSY;
	if (ibv_query_rt_values_ex(context, &values))
		return EINVAL;
	clock_gettime(CLOCK_REALTIME, &now);
	*info = (struct mlx5dv_clock_info){
		.nsec = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec +
			MODEL_PTP_OFFSET,
		.last_cycles = (uint64_t)values.raw_clock.tv_nsec,
		.mult = (uint32_t)((UINT64_C(1000000) << SHIFT) / MODEL_KILOHERTZ),
		.shift = SHIFT,
		.mask = (UINT64_C(1) << 41) - 1,
	};
	return 0;
}

#include "reactor/home.h"

THREAD_LOCAL uint32_t own_home;

uint32_t home_of_thread(void)
{
	static _Atomic uint32_t threads;

	if (unlikely(!own_home))
		own_home = UINT32_C(1) << threads++ % HOME_COUNT;
	return own_home;
}

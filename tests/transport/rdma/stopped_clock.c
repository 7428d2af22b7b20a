#include "transport/rdma/stopped_clock.h"

#include <dlfcn.h>
#include <sys/auxv.h>
#include <time.h>

#include "base/compiler.h"

static _Thread_local bool is_stopped;
static _Atomic bool is_stopped_for_all;
static struct timespec stop_time;

EXPORT int clock_gettime(clockid_t clock, struct timespec *time)
{
	static _Atomic(__typeof__(clock_gettime) *) real;

	if (is_stopped || is_stopped_for_all) {
		*time = stop_time;
		return 0;
	}
	if (!real)
		real = (__typeof__(clock_gettime) *)dlsym(RTLD_NEXT, "clock_gettime");
	return real(clock, time);
}

/* Without the vDSO, Shunt reads the clock through the function above. */
EXPORT unsigned long getauxval(unsigned long type)
{
	extern unsigned long __getauxval(unsigned long type);

	return type == AT_SYSINFO_EHDR ? 0 : __getauxval(type);
}

void clock_stop(void)
{
	clock_gettime(CLOCK_MONOTONIC, &stop_time);
	is_stopped = true;
}

void clock_stop_for_all(void)
{
	clock_stop();
	is_stopped_for_all = true;
}

void clock_restart(void)
{
	is_stopped = false;
	is_stopped_for_all = false;
}

/* The whole harness, for C and C++. Its functions fail the case instead of returning an error. */
#pragma once

#include "shunt.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "harness/check.h"
#include "harness/end.h"
#include "harness/filter.h"
#include "harness/kernel.h"
#include "harness/libc.h"
#include "harness/net.h"
#include "harness/pattern.h"
#include "harness/process.h"
#include "harness/proof.h"
#include "harness/runner.h"
#include "harness/setting.h"
#include "harness/shortage.h"
#include "harness/stamps.h"

#ifdef __cplusplus
}
#endif

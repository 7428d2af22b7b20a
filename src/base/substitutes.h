/*
 * Shunt exports its wrappers whatever libc has, so a program that probes for a newer function finds
 * one. Where libc lacks the function, these do its work.
 */
#pragma once

#include "base/real.h"

any_function substitute_for(enum real_function function);

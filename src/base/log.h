/* Timestamped lines for the operator. Silent unless a level is set; never on stdout. */
#pragma once

#include "base/compiler.h"

enum log_level {
	LOG_LEVEL_OFF,
	LOG_LEVEL_ERROR,
	LOG_LEVEL_INFO,
	LOG_LEVEL_DEBUG
};

extern enum log_level log_threshold;

/* For `file`, NULL means stderr and %p is the process id. It is opened at the first line. */
void log_configure(enum log_level threshold, const char *file);

/* Writes one bare line on stderr, without a timestamp. */
void log_to_stderr(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Writes one line whatever the threshold. Keeps errno, does not allocate, and raises no signal. */
void log_write(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Whether a line would be taken without a wait. */
bool log_has_room(void);

/* For a line that the operator has not asked for, and so must not hold the program up. */
#define log_alert(...) (log_has_room() ? log_write(LOG_LEVEL_ERROR, __VA_ARGS__) : (void)0)

#define log_at(level, ...)                              \
	do {                                            \
		if (unlikely(log_threshold >= (level))) \
			log_write(level, __VA_ARGS__);  \
	} while (0)
#define log_error(...) log_at(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_info(...) log_at(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_at(LOG_LEVEL_DEBUG, __VA_ARGS__)

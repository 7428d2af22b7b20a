/* A pcap filter for Ethernet frames. */
#pragma once

#include "base/compiler.h"

struct filter;

/* Exits if the expression is wrong, or libpcap is missing. */
struct filter *filter_compile(const char *expression);
bool filter_accepts(const struct filter *filter, const uint8_t *packet, size_t size, size_t length);

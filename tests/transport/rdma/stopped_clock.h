/*
 * Replaces clock_gettime for the whole program. Under emulation every call would fall in a new
 * tick, and do the upkeep that on a real machine comes once in thousands; and no spin would last.
 */
#pragma once

/* For the calling thread. */
void clock_stop(void);
/* For Shunt's own threads too, so that a lease neither lapses nor is renewed. */
void clock_stop_for_all(void);
void clock_restart(void);

// Work that is measured in CPU time, so that a busy machine changes no share and no count.
#pragma once
#include <time.h>

#define KEEP __attribute__((noinline, noclone))
// After a call, this keeps the compiler from turning it into a jump.
#define NO_TAIL_CALL() __asm__ volatile("")

static inline double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static inline __attribute__((always_inline)) void spin(unsigned long steps) {
    for (unsigned long step = 0; step < steps; step++) __asm__ volatile("" : "+r"(step));
}

static inline __attribute__((always_inline)) void burn(double seconds) {
    double end = cpu_seconds() + seconds;
    while (cpu_seconds() < end) spin(200000);
}

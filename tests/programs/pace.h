// Keeps probed calls well within the share of time that tracyd allows, however slow the machine.
#pragma once
#include <unistd.h>

#include "burn.h"

// Sleeps for many times the CPU time that the thread has used since the last call.
static inline void pace(void) {
    static __thread double before;
    double used = before ? cpu_seconds() - before : 0;
    usleep(used < 0.005 ? used * 50e6 : 250000);
    before = cpu_seconds();
}

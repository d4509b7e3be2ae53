// Spends its time in the vDSO.
#include "burn.h"

KEEP void read_clock(void) {
    struct timespec now;
    for (int round = 0; round < 100000; round++) clock_gettime(CLOCK_MONOTONIC, &now);
}

int main(void) {
    while (cpu_seconds() < 0.4) read_clock();
    return 0;
}

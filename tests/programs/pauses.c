// Reads the clock for a second below KIB of stack, and prints the RANK-th longest gap between two
// readings, in nanoseconds.
//
// Usage: pauses KIB RANK
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "timing.h"

#define MOST_GAPS (1 << 20)
#define LEAST_GAP_NS 500

static long gaps[MOST_GAPS];

static int longest_first(const void *left, const void *right) {
    return (*(long *)left < *(long *)right) - (*(long *)left > *(long *)right);
}

int main(int argc, char **argv) {
    char locals[atoi(argv[1]) << 10];
    memset(locals, 1, sizeof locals);
    __asm__ volatile("" : : "r"(locals) : "memory");
    int count = 0;
    for (long last = clock_ns(), end = last + 1000000000; last < end && count < MOST_GAPS;) {
        long now = clock_ns();
        if (now - last > LEAST_GAP_NS) gaps[count++] = now - last;
        last = now;
    }
    qsort(gaps, count, sizeof *gaps, longest_first);
    printf("%ld\n", gaps[atoi(argv[2])]);
}

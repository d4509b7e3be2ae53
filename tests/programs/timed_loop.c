// For each line of input, times short bursts of calls of one function, and prints the median
// nanoseconds of a call. It also has a thousand functions that it never calls.
#include <stdio.h>
#include <stdlib.h>

#include "pace.h"
#include "timing.h"

#define BURSTS 15
#define CALLS 50

// Its entry is a `push`, as that of most functions is, and its exit has a name for bpftrace.
__attribute__((naked)) void timed(void) { __asm__("push %rbp; pop %rbp; .type timed_exit, @function; timed_exit: ret; .size timed_exit, 1"); }

__asm__(".macro idle\n.type idle_\\@, @function\nidle_\\@: push %rbp; pop %rbp; ret\n.size idle_\\@, 3\n.endm\n"
        ".rept 1000\nidle\n.endr");

static int compare(const void *a, const void *b) { return *(const long *)a - *(const long *)b; }

int main(void) {
    puts("ready"), fflush(stdout);
    for (int line = 1; getchar() != EOF; line++) {
        long times[BURSTS];
        for (int burst = 0; burst < BURSTS; burst++) {
            long start = clock_ns();
            for (int call = 0; call < CALLS; call++) timed();
            times[burst] = (clock_ns() - start) / CALLS;
            pace();
        }
        qsort(times, BURSTS, sizeof(long), compare);
        printf("line %d took %ld\n", line, times[BURSTS / 2]), fflush(stdout);
    }
}

// Does a fixed amount of work in three functions. That of `render` is scaled by PERCENT.
//
// Usage: three_jobs ROUNDS PERCENT
#include <stdlib.h>
#include "burn.h"

// Each step waits for the last, so it takes 3 cycles on any processor, whatever the core's other
// hyperthread does. An empty loop's speed varies fourfold.
KEEP static void work(unsigned long steps) {
    for (unsigned long value = 3; steps > 0; steps--) {
        value *= value;
        __asm__ volatile("" : "+r"(value));
    }
}

KEEP void physics(unsigned long unit) { work(400 * unit); NO_TAIL_CALL(); }
KEEP void render(unsigned long unit, int percent) { work(3 * percent * unit); NO_TAIL_CALL(); }
KEEP void audio(unsigned long unit) { work(300 * unit); NO_TAIL_CALL(); }

int main(int count, char **arguments) {
    int rounds = atoi(arguments[1]), percent = atoi(arguments[2]);
    for (int round = 0; round < rounds; round++) {
        // Rounds of uneven length cannot fall into step with the sampling timer.
        unsigned long unit = 2000 + rand() % 2000;
        physics(unit);
        render(unit, percent);
        audio(unit);
    }
}

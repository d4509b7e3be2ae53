// Spends 60, 30 and 10 percent of its time in three functions, 40 frames deep, until it is killed.
#include <stdio.h>
#include <stdlib.h>
#include "burn.h"

// One loop serves all three, since a loop's speed depends on where it lies.
KEEP static void work(unsigned long steps) { spin(steps); }

KEEP void sixty(unsigned long unit) { work(6 * unit); NO_TAIL_CALL(); }
KEEP void thirty(unsigned long unit) { work(3 * unit); NO_TAIL_CALL(); }
KEEP void ten(unsigned long unit) { work(unit); NO_TAIL_CALL(); }

KEEP void descend(int depth) {
    volatile char locals[160];
    locals[0] = 0;
    if (depth > 1) {
        descend(depth - 1);
    } else {
        // Rounds of uneven length cannot fall into step with the sampling timer.
        unsigned long unit = 100000 + rand() % 100000;
        sixty(unit);
        thirty(unit);
        ten(unit);
    }
    (void)locals[0];
}

int main(void) {
    puts("ready");
    fflush(stdout);
    for (;;) descend(40);
}

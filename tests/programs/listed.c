// Spins in one function until a line of input, or crashes at once if it has an argument.
#include <poll.h>
#include "burn.h"

KEEP void seldom(void) { NO_TAIL_CALL(); }

KEEP void hot(int steps) {
    spin(steps);
    if (steps < 0) seldom();
    NO_TAIL_CALL();
}

KEEP void doomed(volatile int *nowhere) { *nowhere = 1; }

KEEP void only_calls(void) {
    struct pollfd input = {0, POLLIN};
    while (!poll(&input, 1, 1)) hot(20000000);
}

int main(int argc, char **argv) {
    if (argc > 1) doomed(0);
    only_calls();
    return !argv;
}

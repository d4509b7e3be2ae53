// One process of many on a host. It works and sleeps in turns, until it is killed.
//
// Usage: crowd WORK_MS SLEEP_MS
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "burn.h"

KEEP void serve(int depth, double seconds) {
    if (depth > 1) serve(depth - 1, seconds);
    else burn(seconds);
    NO_TAIL_CALL();
}

int main(int count, char **arguments) {
    srand(getpid());
    for (int round = 0;; round++) {
        serve(10 + rand() % 20, atof(arguments[1]) / 1000);
        if (round == 0) {
            puts("ready");
            fflush(stdout);
        }
        usleep(atoi(arguments[2]) * (500 + rand() % 1000));
    }
}

// Computes and sleeps in rounds until it has input or that ends, and then prints their number and its
// result. Input that begins with "!" says that its server has gone.
// A call that is interrupted makes it fail. With a Tracy client, each round is a zone.
#include <cstdint>
#include <cstdio>
#include <poll.h>
#include <unistd.h>
#ifdef TRACY_ENABLE
#include <tracy/Tracy.hpp>
#else
#define ZoneScopedN(name)
#endif
#include "settling.h"

constexpr int STEPS = 200000;
constexpr int SLEEP_MS = 4;

extern "C" __attribute__((noinline)) uint64_t add_up(uint64_t sum) {
    for (int step = 0; step < STEPS; step++) {
        sum = sum * 5 + 1;
        __asm__ volatile("" : "+r"(sum));
    }
    return sum;
}

int main() {
    puts("ready");
    fflush(stdout);
    uint64_t sum = 0, rounds = 0;
    int has_input = 0;
    for (pollfd input = {0, POLLIN, 0}; has_input == 0; rounds++) {
        ZoneScopedN("round");
        sum = add_up(sum);
        has_input = poll(&input, 1, SLEEP_MS);
    }
    if (getchar() == '!') {
        while (is_settling()) {
            usleep(10000);
        }
    }
    printf("result %lu %lu\n", rounds, sum);
    return has_input < 0;
}

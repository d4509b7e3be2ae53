#include <stdlib.h>

extern volatile long sink;

static __attribute__((noinline)) void helper(int addend) {
    if (sink == 8)
        abort();
    sink = sink + addend;
}

void second(void) { helper(5); }

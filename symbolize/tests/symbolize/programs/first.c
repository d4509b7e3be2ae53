// Both this file and second.c have a static function `helper`, with an unlikely part.
#include <stdlib.h>

volatile long sink;
void second(void);

static __attribute__((noinline)) void helper(int factor) {
    if (sink == 7)
        abort();
    sink = sink * factor;
}

int main(void) {
    helper(3);
    second();
}

// Spends its time in a comparator that libc calls.
#include <stdio.h>
#include <stdlib.h>
#include "burn.h"

KEEP static int compare(const void *left, const void *right) {
    spin(20000000);
    return *(const int *)left - *(const int *)right;
}

KEEP void b(void) {
    int numbers[] = {2, 1};
    qsort(numbers, 2, sizeof *numbers, compare);
    NO_TAIL_CALL();
}

KEEP void a(void) { b(); NO_TAIL_CALL(); }

int main(void) {
    puts("ready");
    fflush(stdout);
    for (;;) a();
}

// Burns CPU time at the bottom of a large or odd stack: `deep LEVELS|wide|odd SECONDS`.
#include <stdlib.h>
#include <string.h>
#include "burn.h"

static double seconds;

#define USE(memory) __asm__ volatile("" : : "r"(memory) : "memory")

KEEP void bottom(void) { burn(seconds); }

KEEP void descend(int levels) {
    char locals[1000];
    USE(locals);
    if (levels > 1) descend(levels - 1);
    else bottom();
    USE(locals);
}

KEEP void wide(void) {
    char untouched[128 << 10];
    USE(untouched);
    bottom();
    USE(untouched);
}

KEEP _Noreturn void leave(void) {
    bottom();
    exit(0);
}

KEEP void last_call(void) { leave(); }

KEEP void realign(int size) {
    _Alignas(64) char aligned[64];
    char varying[size];
    USE(aligned);
    USE(varying);
    last_call();
}

int main(int count, char **arguments) {
    seconds = atof(arguments[2]);
    if (!strcmp(arguments[1], "wide")) wide();
    else if (!strcmp(arguments[1], "odd")) realign(count);
    else descend(atoi(arguments[1]));
    return 0;
}

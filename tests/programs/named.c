// Prints "ready", and on a line of input burns CPU time in a static function called NAME.
#include <stdio.h>
#include "burn.h"

KEEP static void NAME(void) { burn(0.3); }

int main(void) {
    puts("ready");
    fflush(stdout);
    getchar();
    NAME();
    return 0;
}

// Spins openly, then makes itself undumpable if it has an argument, and spins again.
#include <stdio.h>
#include <sys/prctl.h>
#include "burn.h"

KEEP void open_work(void) { burn(0.1); }

KEEP void secret_work(void) { burn(0.1); }

int main(int argc, char **argv) {
    open_work();
    if (argc > 1) prctl(PR_SET_DUMPABLE, 0);
    secret_work();
    puts("done");
    return 0;
}

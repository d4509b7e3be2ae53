// Built with frame pointers, it spends much of its time between `pop %rbp` and `ret`.
#include "burn.h"

KEEP void leaf(void) { NO_TAIL_CALL(); }

KEEP void tiny(void) {
    leaf();
    NO_TAIL_CALL();
}

int main(void) {
    while (cpu_seconds() < 0.4)
        for (int round = 0; round < 100000; round++) tiny();
}

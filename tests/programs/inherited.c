// Prints the traces that a preloaded library could leave. With BARE it only exits, without a C library.
#ifdef BARE
void _start(void) {
    __asm__ volatile("int $0x80" : : "a"(1), "b"(0));
}
#else
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    printf("preload %s, descriptors", getenv("LD_PRELOAD") ? "set" : "unset");
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        if (fcntl(descriptor, F_GETFD) >= 0) printf(" %d", descriptor);
    puts("");
}
#endif

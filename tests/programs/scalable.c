// Spins for some seconds under a frame whose size depends on the length of SVE's vectors.
#include <arm_sve.h>
#include <time.h>
#include "burn.h"

KEEP void inner(void) {
    for (time_t start = time(0); time(0) < start + 5;) spin(100000);
}

KEEP svint32_t scalable(svint32_t vector) {
    inner();
    return svadd_x(svptrue_b32(), vector, 1);
}

int main(int argc, char **argv) { return svaddv(svptrue_b32(), scalable(svdup_s32(argc))) == !argv; }

#include "burn.h"

KEEP void after_exec(void) { burn(0.2); }

int main(void) {
    after_exec();
    return 0;
}

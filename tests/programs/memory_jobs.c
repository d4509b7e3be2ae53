// Does a fixed amount of work that waits for memory, so its speed depends on what else uses the
// caches. It takes the arguments of three_jobs.c, and `render` is scaled in the same way.
//
// Usage: memory_jobs ROUNDS PERCENT
#include <stdlib.h>
#include <string.h>
#include "burn.h"

#define WORDS (8ul << 20)

static unsigned long table[WORDS], place, cursor;

// Each address depends on the word that was read before.
KEEP void physics(unsigned long steps) {
    for (; steps > 0; steps--) place = place * 6364136223846793005ul + table[(place >> 32) % WORDS];
}

// The addresses are scattered, but several can be fetched at once.
KEEP void render(unsigned long steps) {
    for (; steps > 0; steps--) table[(cursor += 2654435761ul) % WORDS] += 2;
}

// The addresses follow each other.
KEEP void audio(unsigned long steps) {
    static unsigned long next;
    for (; steps > 0; steps--) table[(next += 8) % WORDS] += 2;
}

int main(int count, char **arguments) {
    int rounds = atoi(arguments[1]), percent = atoi(arguments[2]);
    memset(table, 1, sizeof table);
    for (int round = 0; round < rounds; round++) {
        unsigned long unit = 2000 + rand() % 2000;
        physics(4 * unit);
        render(percent * unit / 3);
        audio(100 * unit);
    }
}

// Keeps starting threads and processes. At a line of input it stops, each of them spins briefly,
// and it prints how many there were.
#include <pthread.h>
#include <poll.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"

#define MOST 400

static int gate[2];

KEEP void *wait_and_spin(void *unused) {
    char byte;
    if (read(gate[0], &byte, 1) == 1) burn(0.004);
    return unused;
}

int main(void) {
    pthread_t threads[MOST];
    int count = 0;
    if (pipe(gate)) return 1;
    puts("ready");
    fflush(stdout);
    struct pollfd input = {0, POLLIN};
    for (; count < MOST && !poll(&input, 1, 2); count++) {
        pthread_create(&threads[count], NULL, wait_and_spin, NULL);
        if (!fork()) _exit(wait_and_spin(NULL) != NULL);
    }
    poll(&input, 1, -1);
    static char bytes[2 * MOST];
    if (write(gate[1], bytes, 2 * count) < 0) return 1;
    for (int index = 0; index < count; index++) {
        pthread_join(threads[index], NULL);
        wait(NULL);
    }
    printf("started %d\n", 2 * count);
    return 0;
}

// A load of a chosen size. Every thread does ROUNDS of about 0.1 ms, each DEPTH frames deep on one
// of 2^BRANCHES call paths. Prints the nanoseconds that this took by the clock, those since a thread
// was last halfway, and those on CPUs.
//
// Usage: load PROCESSES THREADS DEPTH BRANCHES ROUNDS
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"
#include "timing.h"

// `work`, and the start of a thread with its outermost frames.
#define OTHER_FRAMES 4

static int depth, branches, rounds;
static _Atomic long halfway;

// Each step waits for the one before, so its speed depends little on what shares the core.
KEEP static void work(void) {
    unsigned long value = 3;
    for (int step = 0; step < 100000; step++) {
        value *= value;
        __asm__ volatile("" : "+r"(value));
    }
}

KEEP static void descend(int levels, unsigned path) {
    volatile char locals[160];
    locals[0] = 0;
    if (levels == 1) {
        work();
    } else if (path & 1) {
        descend(levels - 1, path >> 1);
        locals[1] = 0;
    } else {
        descend(levels - 1, path >> 1);
    }
    (void)locals[0];
}

KEEP static void *run(void *unused) {
    unsigned seed = clock_ns();
    for (int round = 0; round < rounds; round++) {
        if (round == rounds / 2) halfway = clock_ns();
        descend(depth - OTHER_FRAMES, rand_r(&seed) & ((1u << branches) - 1));
    }
    return unused;
}

static void run_threads(int count) {
    pthread_t threads[count];
    for (int index = 0; index < count; index++)
        if (pthread_create(&threads[index], NULL, run, NULL)) exit(1);
    for (int index = 0; index < count; index++) pthread_join(threads[index], NULL);
}

static double cpu_ns(int who) {
    struct rusage usage;
    getrusage(who, &usage);
    return (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1e9 +
           (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1e3;
}

int main(int count, char **arguments) {
    int processes = atoi(arguments[1]), threads = atoi(arguments[2]);
    depth = atoi(arguments[3]), branches = atoi(arguments[4]), rounds = atoi(arguments[5]);
    long start = clock_ns();
    for (int index = 1; index < processes; index++) {
        if (fork()) continue;
        run_threads(threads);
        _exit(0);
    }
    run_threads(threads);
    while (wait(NULL) > 0) {}
    long end = clock_ns();
    printf("%ld %ld %.0f\n", end - start, end - halfway, cpu_ns(RUSAGE_SELF) + cpu_ns(RUSAGE_CHILDREN));
}

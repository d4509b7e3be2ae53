// Two threads on one CPU pass a byte back and forth through pipes, in as many bursts as each line of
// input says. After each burst one of them passes as many to itself, which switches nothing and shows
// how fast the machine is just then. Prints the nanoseconds for a pass of each kind in each burst.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>
#include "timing.h"

#define PASSES 400

static int there[2], back[2], alone[2];

static void pass(int to, int from) {
    char ball = 0;
    if (write(to, &ball, 1) != 1 || read(from, &ball, 1) != 1) exit(1);
}

static void *pong(void *unused) {
    char ball;
    if (read(there[0], &ball, 1) != 1) exit(1);
    for (;;) pass(back[1], there[0]);
    return unused;
}

static void burst(void) {
    long start = clock_ns();
    for (int index = 0; index < PASSES / 2; index++) pass(there[1], back[0]);
    long middle = clock_ns();
    for (int index = 0; index < PASSES; index++) pass(alone[1], alone[0]);
    printf("%ld %ld\n", (middle - start) / PASSES, (clock_ns() - middle) / PASSES);
}

static long count_switches(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

int main(void) {
    cpu_set_t one = {};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    // With no preemption at a wake-up, each pass is one wake-up and one switch.
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    pthread_t thread;
    if (pipe(there) || pipe(back) || pipe(alone) || pthread_create(&thread, NULL, pong, NULL)) return 1;
    for (int bursts, line = 1; scanf("%d", &bursts) == 1; line++) {
        long switches = count_switches();
        while (bursts--) burst();
        printf("line %d switches %ld\n", line, count_switches() - switches);
        fflush(stdout);
    }
}

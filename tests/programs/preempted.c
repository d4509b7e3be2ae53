// Starts threads on one CPU from two others, of which one preempts the other again and again.
// Prints how many threads it has had.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static atomic_int threads = 1, is_over;

static void *nothing(void *unused) { return unused; }

static pthread_t start(void *(*work)(void *)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL)) abort();
    threads++;
    return thread;
}

static void *preempt(void *unused) {
    prctl(PR_SET_TIMERSLACK, 1);
    for (int round = 0; round < 3000; round++) {
        usleep(50 + round % 100);
        pthread_join(start(nothing), NULL);
    }
    is_over = 1;
    return unused;
}

int main(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    if (sched_setaffinity(0, sizeof one, &one)) abort();
    pthread_t rival = start(preempt);
    if (sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0})) abort();
    while (!is_over) pthread_join(start(nothing), NULL);
    pthread_join(rival, NULL);
    printf("threads %d\n", threads);
}

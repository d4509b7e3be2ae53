// One thread holds a mutex for 100 ms while another waits for it. Then two threads play ping-pong
// through pipes, 40,000 times a second, one of them blocking in two places, three to one.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>
#include "burn.h"

#define ROUNDS 40000

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int there[2], back[2];
static char ball;
static _Atomic int waiter;

static int is_asleep(int tid) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", tid);
    FILE *stat = fopen(path, "r");
    fscanf(stat, "%*d %*s %c", &state);
    fclose(stat);
    return state == 'S';
}

KEEP void *wait_for_mutex(void *unused) {
    pthread_setname_np(pthread_self(), "waiter");
    waiter = gettid();
    pthread_mutex_lock(&mutex);
    NO_TAIL_CALL();
    return unused;
}

KEEP void often(void) { read(there[0], &ball, 1); NO_TAIL_CALL(); }
KEEP void seldom(void) { read(there[0], &ball, 1); NO_TAIL_CALL(); }

KEEP void *pong(void *unused) {
    pthread_setname_np(pthread_self(), "pong");
    for (int round = 0; round < ROUNDS; round++) {
        if (round % 4) often(); else seldom();
        write(back[1], &ball, 1);
    }
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    printf("switches %ld\n", usage.ru_nvcsw + usage.ru_nivcsw);
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_setname_np(pthread_self(), "holder");
    pthread_mutex_lock(&mutex);
    pthread_create(&thread, NULL, wait_for_mutex, NULL);
    while (__atomic_load_n(&mutex.__data.__lock, __ATOMIC_RELAXED) < 2 || !is_asleep(waiter))
        usleep(1000);
    usleep(100000);
    pthread_mutex_unlock(&mutex);
    pthread_join(thread, NULL);

    // On one CPU, and with no preemption at a wake-up, each read blocks.
    cpu_set_t one = {};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    if (pipe(there) || pipe(back)) return 1;
    pthread_create(&thread, NULL, pong, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        // The pace bounds how far waits are thinned, and with that the error of their estimate.
        for (double end = cpu_seconds() + 25e-6; cpu_seconds() < end;) continue;
        write(there[1], &ball, 1);
        read(back[0], &ball, 1);
    }
    return pthread_join(thread, NULL);
}

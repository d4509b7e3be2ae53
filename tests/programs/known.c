// Programs whose profile is known. Each prints "truth NAME NANOSECONDS" by its own CPU clock.
//
// periodic PERIOD_US STEP_US SECONDS  three steps in each period, and then a sleep if time is left
// short                               half a millisecond in a new thread, then in the first
// fork                                the same function, five times as long in a child
// pingpong                            two threads take turns on one CPU, with little work between
// exits                               children whose exits have much memory to free
// uring                               work on the threads that the kernel runs for io_uring
// obey                                for each line "FUNCTION MILLISECONDS", with a large stack;
//                                     "deep" in the line makes that stack far larger;
//                                     "yield TIMES" has two threads yield, and then sleep
// hog CPU, ticker CPU                 rivals for a CPU, on a thread with a name of its own
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"

#define MS 1000000L
#define WALL CLOCK_MONOTONIC
#define CPU CLOCK_THREAD_CPUTIME_ID

static const char *const names[] = {"first", "second", "third"};
static long spent[3];

static long now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000 * MS + time.tv_nsec;
}

#define STEP(name, index)                                           \
    KEEP void name(clockid_t clock, long end) {                     \
        long start = now(CPU);                                      \
        while (now(clock) < end) spin(clock == CPU ? 50000 : 1000); \
        spent[index] += now(CPU) - start;                           \
    }
STEP(first, 0)
STEP(second, 1)
STEP(third, 2)
static void (*const steps[])(clockid_t, long) = {first, second, third};

static void periodic(long period, long step, long length) {
    int sleeps = 3 * step + 1000 < period;
    // On a busy machine it goes on until the last step has had half of its time.
    long least = length / period * step / 2;
    for (long start = now(WALL), due = start; due < start + length || spent[2] < least; due += period) {
        if (sleeps) clock_nanosleep(WALL, TIMER_ABSTIME, &(struct timespec){due / (1000 * MS), due % (1000 * MS)}, NULL);
        long base = sleeps ? now(WALL) : due;
        for (int index = 0; index < 3; index++) steps[index](WALL, base + (index + 1) * step);
    }
}

static void *briefly(void *unused) {
    second(CPU, now(CPU) + MS / 2);
    return unused;
}

static void short_threads(void) {
    for (int round = 0; round < 800; round++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, briefly, NULL)) abort();
        pthread_join(thread, NULL);
        first(CPU, now(CPU) + MS / 2);
    }
}

static void with_a_child(void) {
    pid_t child = fork();
    first(CPU, now(CPU) + (child ? 150 : 750) * MS);
    wait(NULL);
    printf("truth %s-pid %d\n", child ? "parent" : "child", getpid());
    printf("truth %s %ld\n", child ? "parent" : "child", spent[0]);
    exit(0);
}

static void uring(void) {
    static char buffer[1 << 20];
    struct io_uring_params setup = {0};
    int ring = syscall(SYS_io_uring_setup, 1, &setup), source = open("/dev/urandom", O_RDONLY);
    if (ring < 0) perror("io_uring_setup"), exit(1);
    char *queues = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *request = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    while (now(CLOCK_PROCESS_CPUTIME_ID) < 400 * MS) {
        *request = (struct io_uring_sqe){IORING_OP_READ, IOSQE_ASYNC, .fd = source, .addr = (long)buffer, .len = sizeof buffer};
        __sync_fetch_and_add((unsigned *)(queues + setup.sq_off.tail), 1);
        if (syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) != 1) abort();
        __sync_fetch_and_add((unsigned *)(queues + setup.cq_off.head), 1);
    }
    printf("truth workers %ld\n", now(CLOCK_PROCESS_CPUTIME_ID) - now(CPU));
}

static void *yield(void *times) {
    for (long left = (long)times; left > 0; left--) sched_yield();
    return NULL;
}

static void *yield_and_sleep(void *times) {
    for (yield(times);;) pause();
}

static void take_turns(long times) {
    if (pthread_create(&(pthread_t){0}, NULL, yield_and_sleep, (void *)times)) abort();
    yield((void *)times);
}

static void exits(void) {
    for (int round = 0; round < 6; round++) {
        if (!fork()) _exit(mmap(NULL, 200 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) == MAP_FAILED);
        wait(NULL);
    }
}

static long with_children(void) {
    struct rusage its;
    getrusage(RUSAGE_CHILDREN, &its);
    long seconds = its.ru_utime.tv_sec + its.ru_stime.tv_sec;
    return now(CLOCK_PROCESS_CPUTIME_ID) + seconds * 1000 * MS + (its.ru_utime.tv_usec + its.ru_stime.tv_usec) * 1000;
}

KEEP static void take_step(int index, const char *line) {
    char locals[strstr(line, "deep") ? 600 << 10 : 1];
    memset(locals, 1, sizeof locals);
    steps[index](CPU, now(CPU) + atol(strchr(line, ' ')) * MS);
    __asm__ volatile("" : : "r"(locals) : "memory");
}

static void obey(void) {
    char line[48 << 10];
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        for (int index = 0; index < 3; index++)
            if (strstr(line, names[index])) take_step(index, line);
        if (strstr(line, "yield")) take_turns(atol(strchr(line, ' ')));
        printf("did %s", line);
    }
}

static void *compete(void *name) {
    pthread_setname_np(pthread_self(), name);
    puts("ready");
    for (;;) strcmp(name, "ticker") ? spin(1000000) : (void)usleep(1000);
}

int main(int count, char **args) {
    setlinebuf(stdout);
    if (count == 3 || !strcmp(args[1], "short") || !strcmp(args[1], "obey") || !strcmp(args[1], "pingpong")) {
        cpu_set_t one = {0};
        CPU_SET(count == 3 ? atoi(args[2]) : sched_getcpu(), &one);
        if (sched_setaffinity(0, sizeof one, &one)) abort();
    }
    if (count == 3 && !pthread_create(&(pthread_t){0}, NULL, compete, args[1])) pause();
    if (!strcmp(args[1], "periodic")) periodic(atol(args[2]) * 1000, atol(args[3]) * 1000, atof(args[4]) * 1000 * MS);
    if (!strcmp(args[1], "short")) short_threads();
    if (!strcmp(args[1], "fork")) with_a_child();
    if (!strcmp(args[1], "uring")) uring();
    if (!strcmp(args[1], "obey")) obey();
    if (!strcmp(args[1], "pingpong")) take_turns(50000);
    if (!strcmp(args[1], "exits")) prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0), exits();
    printf("truth all %ld\n", with_children());
    for (int index = 0; index < 3; index++) printf("truth %s %ld\n", names[index], spent[index]);
}

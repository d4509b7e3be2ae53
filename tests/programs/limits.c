// Goes past tracyd's limits, as each line of its input says, and then prints "did LINE".
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <ucontext.h>
#include <unistd.h>
#include "burn.h"
#include "machine_code.h"

#define PAGE 4096
#define USE(memory) __asm__ volatile("" : : "r"(memory) : "memory")

static char own_stack[1 << 20];
static pthread_barrier_t all_deep;

KEEP void on_large_stack(void) {
    char locals[200 << 10];
    USE(locals);
    burn(0.05);
    USE(locals);
}

// arm64 keeps a return address below the locals, so only this frame lies beyond the copy there.
KEEP void enter(int unused) {
    on_large_stack();
    NO_TAIL_CALL();
}

KEEP void on_fiber(void) {
    ucontext_t fiber, home;
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = own_stack, .ss_size = sizeof own_stack};
    fiber.uc_link = &home;
    makecontext(&fiber, (void (*)(void))enter, 1, 0);
    swapcontext(&home, &fiber);
}

// About 140 KB of code.
KEEP void huge(void) {
    double end = cpu_seconds() + 0.05;
    while (cpu_seconds() < end) __asm__ volatile(NOPS(140000));
}

// Each is an ELF file of its own, at an address of its own.
static void map_plugins(int count, int unmaps) {
    static int number;
    int self = open("/proc/self/exe", O_RDONLY);
    char *place = mmap(NULL, 2L * PAGE * count, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (; count--; place += 2 * PAGE) {
        char name[32];
        sprintf(name, "plugin-%d.", number++);
        int file = open(name, O_RDWR | O_CREAT, 0600);
        if (sendfile(file, self, &(off_t){0}, 1 << 20) < PAGE) abort();
        if (mmap(place, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, file, 0) != place) abort();
        close(file);
        if (unmaps) mmap(place, PAGE, PROT_NONE, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0);
    }
    close(self);
}

static void *leave_at_once(void *unused) { return NULL; }

static void *wait_deep(void *unused) {
    char locals[512 << 10];
    memset(locals, 1, sizeof locals);
    USE(locals);
    pthread_barrier_wait(&all_deep);
    for (;;) pause();
}

static void stay_in_handler(int number) {
    pthread_barrier_wait(&all_deep);
    for (;;) pause();
}

KEEP void *fault(void *null) {
    *(volatile int *)null = 1;
    return NULL;
}

static void *yield(void *count) {
    for (long left = (long)count; left--;) sched_yield();
    return NULL;
}

static void obey(const char *verb, long count) {
    pthread_t thread;
    if (!strcmp(verb, "unload") || !strcmp(verb, "load")) map_plugins(count, *verb == 'u');
    if (!strcmp(verb, "huge")) huge();
    if (!strcmp(verb, "exec")) execl("/proc/self/exe", "limits", "did exec", NULL);
    if (!strcmp(verb, "fiber")) on_fiber();
    if (!strcmp(verb, "signal")) {
        sigaltstack(&(stack_t){.ss_sp = own_stack, .ss_size = sizeof own_stack}, NULL);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = enter, .sa_flags = SA_ONSTACK}, NULL);
        raise(SIGUSR1);
    }
    if (!strcmp(verb, "remap"))
        while (count--) munmap(mmap(NULL, PAGE, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), PAGE);
    if (!strcmp(verb, "threads"))
        while (count--) pthread_create(&thread, NULL, leave_at_once, NULL), pthread_join(thread, NULL);
    if (!strcmp(verb, "switch")) {
        pthread_create(&thread, NULL, yield, (void *)count);
        yield((void *)count);
        pthread_join(thread, NULL);
    }
    int faults = !strcmp(verb, "fault");
    if (faults || !strcmp(verb, "crash")) {
        signal(SIGSEGV, stay_in_handler);
        pthread_attr_t small;
        pthread_attr_init(&small);
        pthread_attr_setstacksize(&small, faults ? 128 << 10 : 1 << 20);
        pthread_barrier_init(&all_deep, NULL, count + 1);
        while (count--) pthread_create(&thread, &small, faults ? fault : wait_deep, NULL);
        pthread_barrier_wait(&all_deep);
        raise(SIGPIPE);
    }
}

int main(int argc, char **argv) {
    cpu_set_t one = {};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    setlinebuf(stdout);
    signal(SIGPIPE, SIG_DFL);
    puts(argc > 1 ? argv[1] : "ready");
    for (char line[64], verb[16]; fgets(line, sizeof line, stdin); printf("did %s", line)) {
        long count = 0;
        sscanf(line, "%15s %ld", verb, &count);
        obey(verb, count);
    }
    return 0;
}

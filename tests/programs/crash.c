// Starts threads that wait, works for a moment, and then ends in the way that is asked for.
//
// Usage: crash MODE [THREADS] [SECONDS_OF_WORK] [LIBRARY]
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/futex.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include "burn.h"

static pthread_barrier_t started;
static int *volatile nowhere;
static void (*volatile no_function)(void);
static volatile int zero;
static const char *mode;
static char *page;
static sigjmp_buf recovery;

static int is(const char *name) { return !strcmp(mode, name); }

KEEP void *bystander(void *unused) {
    pthread_barrier_wait(&started);
    for (;;) pause();
}

KEEP void warm_up(double seconds) { burn(seconds); }

KEEP void write_to_null(void) { *nowhere = 1; NO_TAIL_CALL(); }

KEEP void call_null(void) { no_function(); NO_TAIL_CALL(); }

KEEP void give_up(void) { abort(); }

// arm64 divides by zero without a fault, and its usual trap is a breakpoint.
#ifdef __aarch64__
KEEP int divide(int number) { return raise(SIGFPE) + number; }
#define __builtin_trap() __asm__ volatile("udf 0")
#else
KEEP int divide(int number) { return number / zero; }
#endif

KEEP void trap(void) { __builtin_trap(); }

KEEP void read_past_file(void) {
    zero = *(volatile char *)mmap(NULL, 4096, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);
}

KEEP int recurse(int depth) {
    volatile char locals[200];
    locals[0] = depth;
    return zero ? 0 : recurse(depth + 1) + locals[0];
}

KEEP void fill_memory(void) {
    for (;;) memset(mmap(NULL, 1 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 1 << 20);
}

KEEP void wait_for_signal(void) {
    puts("ready");
    fflush(stdout);
    for (;;) pause();
}

// Faults that the handler mends, as a garbage collector's do.
KEEP void fault_routinely(int times) {
    for (int round = 0; round < times; round++) {
        mprotect(page, 4096, PROT_NONE);
        *(volatile char *)page = 1;
    }
}

static void ignore(int number) {}

// Handles one SIGPIPE, and then blocks at the very place where it did.
KEEP void *write_twice(void *unused) {
    int closed[2], open[2];
    static char bytes[1 << 20];
    if (pipe(closed) || pipe(open) || close(closed[0])) exit(1);
    for (volatile int round = 0;; round++) zero = !write(round ? open[1] : closed[1], bytes, sizeof bytes);
}

KEEP void exit_from_deep(void) {
    volatile char locals[20000];
    locals[0] = 3;
    _exit(locals[0]);
}

// The kernel walks this list, with a page fault for each entry, after it has counted the thread as
// dead. Meanwhile the others exit.
static void slow_down_exit(void) {
    const long entries = 2000, size = entries * 4096;
    char *pages = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, 2 * size, MADV_NOHUGEPAGE);
    static struct robust_list_head head;
    head = (struct robust_list_head){{&head.list}, size};
    for (long offset = 0; offset < size; offset += 4096) {
        struct robust_list *entry = (void *)(pages + offset);
        entry->next = head.list.next;
        head.list.next = entry;
    }
    syscall(SYS_set_robust_list, &head, sizeof head);
}

KEEP static void handler(int number, siginfo_t *info, void *context) {
    if (info->si_addr == page) {
        mprotect(page, 4096, PROT_READ | PROT_WRITE);
    } else if (is("recover")) {
        siglongjmp(recovery, 1);
    } else if (strstr(mode, "handler-exit")) {
        _exit(3);
    } else if (is("handler-raise")) {
        signal(number, SIG_DFL);
        raise(number);
    } else {
        abort();
    }
}

int main(int argc, char **argv) {
    mode = argv[1];
    int threads = argc > 2 ? atoi(argv[2]) : 1;
    pthread_barrier_init(&started, NULL, threads);
    for (int index = 1; index < threads; index++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, bystander, NULL)) return 1;
    }
    pthread_barrier_wait(&started);
    if (argc > 3) warm_up(atof(argv[3]));
    if (strstr(mode, "handler") || strstr(mode, "routine") || is("recover")) {
        page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
    }
    if (getenv("PRINT_TIME")) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        printf("dying at %lld\n", now.tv_sec * 1000000000LL + now.tv_nsec);
        fflush(stdout);
    }

    if (is("handler-exit-last")) slow_down_exit();
    if (strstr(mode, "routine")) fault_routinely(2000);
    if (is("null") || strstr(mode, "handler")) write_to_null();
    if (is("null-call")) call_null();
    if (is("abort-after-pipe")) {
        signal(SIGPIPE, ignore);
        pthread_create(&(pthread_t){0}, NULL, write_twice, NULL);
        usleep(300000);
        give_up();
    }
    if (is("abort")) give_up();
    if (is("divide")) zero = divide(argc + 1);
    if (is("trap")) trap();
    if (is("bus")) read_past_file();
    if (is("overflow")) recurse(0);
    if (is("oom")) fill_memory();
    if (is("wait")) wait_for_signal();
    if (is("library")) ((void (*)(void))dlsym(dlopen(argv[4], RTLD_NOW), "fault_in_library"))();
    if (is("exec")) execlp("true", "true", NULL);
    if (is("recover") && !sigsetjmp(recovery, 1)) write_to_null();
    if (is("recover") || is("routine")) exit_from_deep();
    return !is("exit");
}

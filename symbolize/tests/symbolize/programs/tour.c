// Goes once through each kind of frame that an unwinder meets.
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#define KEEP __attribute__((noinline))

static volatile int sink = 3;

KEEP void touch(void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

KEEP int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

KEEP void sort(void) {
    int numbers[] = {4, 1, 3, 2};
    qsort(numbers, 4, sizeof *numbers, compare);
}

// With both, gcc describes the frame by DWARF expressions.
KEEP void realign(int size) {
    _Alignas(64) char aligned[64];
    char varying[size];
    touch(aligned);
    touch(varying);
}

KEEP void on_signal(int number) { touch(&number); }

KEEP void interrupt(void) {
    static char other_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);
}

KEEP void *worker(void *argument) {
    touch(argument);
    return NULL;
}

KEEP _Noreturn void leave(void) {
    touch(NULL);
    exit(0);
}

KEEP void last_call(void) { leave(); }

KEEP void on_null_call(int number) { last_call(); }

KEEP void call_null(void) {
    static void (*volatile nothing)(void);
    signal(SIGSEGV, on_null_call);
    nothing();
}

int main(void) {
    struct timespec now;
    pthread_t thread;
    sort();
    realign(sink);
    interrupt();
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    pthread_create(&thread, NULL, worker, NULL);
    pthread_join(thread, NULL);
    call_null();
}

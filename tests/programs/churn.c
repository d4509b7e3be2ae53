// Makes many threads or processes. It prints "passed" for every hundredth, then "done", and waits
// for a line of input before it ends.
//   brief N      N threads, a few at a time, that name themselves and live 1 ms
//   crowd N      N threads that stay, and more until a line of input; then each of them spins
//   children N   N processes, 200 a second, that run this program anew and live 20 ms
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"

#define AT_ONCE 16
#define MOST_LATE 500

static pthread_attr_t small_stack;
static int gate[2];

static void take_name(long number) {
    char name[16];
    snprintf(name, sizeof name, "n%ld", number);
    prctl(PR_SET_NAME, name);
}

static void say(const char *word, long number) {
    printf("%s %ld\n", word, number);
    fflush(stdout);
}

static void pass(long number) {
    if (number % 100 == 0) printf("passed %ld.\n", number);
    fflush(stdout);
}

static pthread_t start(void *(*work)(void *), long number) {
    pthread_t thread;
    if (pthread_create(&thread, &small_stack, work, (void *)number)) exit(1);
    return thread;
}

KEEP void *live_briefly(void *number) {
    take_name((long)number);
    usleep(1000);
    return NULL;
}

KEEP void *wait_and_work(void *number) {
    char byte;
    take_name((long)number);
    static _Atomic long finished;
    if (read(gate[0], &byte, 1) == 1) burn(0.006);
    pass(finished++);
    if (write(gate[1], "", 1) < 0) exit(1);
    return NULL;
}

KEEP void work_as_child(long number) {
    take_name(number);
    burn(0.004);
    usleep(16000);
    NO_TAIL_CALL();
}

static long brief(long count) {
    pthread_t threads[AT_ONCE];
    for (long number = 0; number < count + AT_ONCE; number++) {
        pass(number);
        if (number >= AT_ONCE) pthread_join(threads[number % AT_ONCE], NULL);
        if (number < count) threads[number % AT_ONCE] = start(live_briefly, number);
    }
    return count;
}

static long crowd(long early) {
    pthread_t *threads = calloc(early + MOST_LATE, sizeof *threads);
    struct pollfd input = {0, POLLIN};
    long count = 0;
    if (pipe(gate)) exit(1);
    for (; count < early; count++) threads[count] = start(wait_and_work, count);
    say("ready", count);
    for (; count < early + MOST_LATE && !poll(&input, 1, 5); count++)
        threads[count] = start(wait_and_work, count);
    getchar();
    // Each lets the next one in, so that only a few run at once.
    if (write(gate[1], "1234", 4) < 0) exit(1);
    for (long number = 0; number < count; number++) pthread_join(threads[number], NULL);
    return count;
}

static long children(const char *program, long count) {
    for (long number = 0; number < count; number++) {
        pass(number);
        char text[24];
        snprintf(text, sizeof text, "%ld", number);
        if (!fork()) _exit(execl(program, program, "child", text, NULL));
        usleep(5000);
        if (number >= AT_ONCE) wait(NULL);
    }
    while (wait(NULL) > 0) continue;
    return count;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    long count = atol(argv[2]);
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 64 << 10);
    if (!strcmp(argv[1], "child")) {
        work_as_child(count);
        return 0;
    }
    if (!strcmp(argv[1], "brief")) count = brief(count);
    else if (!strcmp(argv[1], "crowd")) count = crowd(count);
    else count = children(argv[0], count);
    say("done", count);
    getchar();
    return 0;
}

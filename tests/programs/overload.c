// Obeys lines of input on one CPU, with 48 KiB of stack in use, and answers each with "did LINE".
//
// wait: sleeps 100 times.  work: takes 15 ms of CPU.  flood: takes 250 ms.  crash: does so.
// calm: takes 250 ms in that function.  deep: takes 800 ms, with 600 KiB more of stack.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include "burn.h"

static int *volatile nowhere;

KEEP void *bystander(void *unused) {
    for (;;) pause();
}

KEEP void calm(void) { burn(0.25); }

KEEP void deep(void) {
    char locals[600 << 10];
    memset(locals, 1, sizeof locals);
    burn(0.8);
    __asm__ volatile("" : : "r"(locals) : "memory");
}

KEEP void obey(const char *line) {
    char locals[48 << 10];
    memset(locals, 1, sizeof locals);
    __asm__ volatile("" : : "r"(locals) : "memory");
    for (int round = 0; round < 100 && strstr(line, "wait"); round++) usleep(5000);
    if (strstr(line, "work")) burn(0.015);
    if (strstr(line, "flood")) burn(0.25);
    if (strstr(line, "calm")) calm();
    if (strstr(line, "deep")) deep();
    if (strstr(line, "crash")) *nowhere = 1;
}

int main(void) {
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    for (int index = 1; index < 20; index++) pthread_create(&(pthread_t){0}, NULL, bystander, NULL);
    setlinebuf(stdout);
    puts("ready");
    for (char line[100]; fgets(line, sizeof line, stdin); printf("did %s", line)) obey(line);
}

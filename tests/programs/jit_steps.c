// A JIT that does what its arguments say. Its code lies in numbered slots, at the same addresses
// in every process. Each run has a caller of its own, so a stack shows which name it should have.
//
//   list SLOT NAME   appends a line to the map       run SLOT   runs the slot's code
//   truncate         empties the map in place        remove     removes the map
//   aside            starts a map under another name rename     puts that one in the map's place
//   many COUNT       lists functions that never run  wait       waits for a line of input
//   fork             leaves the next steps, up to "exit", to a child that first waits for input
//   exec             leaves the next steps to a new program
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"

#define CODE 0x10000000ul
#define SLOT_SIZE 64
// push %rbp; mov %rsp,%rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret
static const unsigned char LOOP[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};

#define CALLER(name)                                                                   \
    KEEP static void name(void (*code)(long)) {                                        \
        for (double end = cpu_seconds() + 0.15; cpu_seconds() < end;) code(300000);    \
        __asm__ volatile("# " #name);                                                  \
    }
CALLER(run_0) CALLER(run_1) CALLER(run_2) CALLER(run_3) CALLER(run_4) CALLER(run_5)
static void (*const CALLERS[])(void (*)(long)) = {run_0, run_1, run_2, run_3, run_4, run_5};

static const char *path(const char *suffix) {
    static char paths[2][64];
    char *text = paths[*suffix != 0];
    snprintf(text, sizeof paths[0], "/tmp/perf-%d.map%s", getpid(), suffix);
    return text;
}

int main(int count, char **args) {
    char *code = mmap((void *)CODE, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    int map = -1, runs = getenv("RUNS") ? atoi(getenv("RUNS")) : 0;
    for (int at = 1; at < count; at++) {
        const char *step = args[at];
        if (map < 0 && (!strcmp(step, "list") || !strcmp(step, "truncate") || !strcmp(step, "many")))
            map = open(path(""), O_WRONLY | O_CREAT | O_APPEND, 0644);
        if (!strcmp(step, "list")) {
            dprintf(map, "%lx %x %s\n", CODE + atoi(args[at + 1]) * SLOT_SIZE, SLOT_SIZE, args[at + 2]);
            at += 2;
        } else if (!strcmp(step, "many")) {
            for (int left = atoi(args[++at]); left > 0; left--)
                dprintf(map, "%lx %x idle_%d\n", 2 * CODE + left * SLOT_SIZE, SLOT_SIZE, left);
        } else if (!strcmp(step, "run")) {
            CALLERS[runs++](memcpy(code + atoi(args[++at]) * SLOT_SIZE, LOOP, sizeof LOOP));
        } else if (!strcmp(step, "truncate")) {
            if (ftruncate(map, 0)) return 1;
        } else if (!strcmp(step, "aside")) {
            map = open(path(".new"), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND, 0644);
        } else if (!strcmp(step, "rename")) {
            rename(path(".new"), path(""));
        } else if (!strcmp(step, "remove")) {
            unlink(path(""));
        } else if (!strcmp(step, "wait")) {
            printf("ready %d\n", runs);
            fflush(stdout);
            getchar();
        } else if (!strcmp(step, "fork") && fork() == 0) {
            map = -1;
            getchar();
        } else if (!strcmp(step, "fork")) {
            while (strcmp(args[++at], "exit")) runs += !strcmp(args[at], "run");
        } else if (!strcmp(step, "exec")) {
            setenv("RUNS", (char[]){'0' + runs, 0}, 1);
            args[at] = args[0];
            execv(args[0], args + at);
        } else if (!strcmp(step, "exit")) {
            break;
        }
    }
    // This leaves time to open a map that was only just written.
    usleep(100000);
    unlink(path(""));
    while (wait(0) > 0) {}
    return 0;
}

// A JIT that does what its arguments say. Its code lies in numbered slots, at the same addresses
// in every process. Each run has a caller of its own, so a stack shows which name it should have.
//
//   list SLOT NAME   appends a line to the map       run SLOT   runs the slot's code
//   truncate         empties the map in place        remove     removes the map
//   aside            starts a map under another name rename     puts that one in the map's place
//   many COUNT       lists functions that never run  wait       waits for a line of input
//   fork             leaves the next steps, up to "exit", to a child that first waits for input
//   exec             leaves the next steps to a new program
//
//   dump CLOCK       starts a jitdump, with times that are "monotonic", "cycles" or "wrong"
//   load SLOT NAME   records a function with lines   move A B   records a move between slots
//   hold             buffers further records         flush      writes those
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"
#include "machine_code.h"

#define CODE 0x10000000ul
#define SLOT_SIZE 64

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

static FILE *dump;
static const char *dump_clock;

#define PUT(type, ...) fwrite((type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}), 1, dump)

static void begin_record(uint32_t kind, uint32_t body_size) {
    struct timespec now;
    clock_gettime(!strcmp(dump_clock, "wrong") ? CLOCK_REALTIME : CLOCK_MONOTONIC, &now);
    PUT(uint32_t, kind, 16 + body_size);
    PUT(uint64_t, !strcmp(dump_clock, "cycles") ? CYCLES() : now.tv_sec * 1000000000ul + now.tv_nsec);
}

static void start_dump(const char *clock) {
    char name[64];
    snprintf(name, sizeof name, "jit-%d.dump", getpid());
    dump = fopen(name, "w+");
    dump_clock = clock;
    mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0);
    PUT(uint32_t, 0x4a695444, 1, 40, 62, 0, getpid());
    PUT(uint64_t, 0, !strcmp(clock, "cycles"));
}

// The code before the loop is line 10 of NAME.src, the loop is line 20, and the rest is line 30.
static void record_load(uint64_t start, const char *name) {
    begin_record(2, 16 + 3 * (16 + strlen(name) + sizeof ".src"));
    PUT(uint64_t, start, 3);
    for (int index = 0; index < 3; index++) {
        PUT(uint64_t, start + (int[]){0, 4, 9}[index], 10 * (index + 1));
        fprintf(dump, "%s.src%c", name, 0);
    }
    begin_record(0, 40 + strlen(name) + 1 + sizeof LOOP);
    PUT(uint64_t, getpid(), start, start, sizeof LOOP, 0);
    fprintf(dump, "%s%c", name, 0);
    fwrite(LOOP, sizeof LOOP, 1, dump);
}

int main(int count, char **args) {
    char *code = mmap((void *)CODE, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    int map = -1, is_held = 0, runs = getenv("RUNS") ? atoi(getenv("RUNS")) : 0;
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
        } else if (!strcmp(step, "dump")) {
            start_dump(args[++at]);
        } else if (!strcmp(step, "load")) {
            record_load(CODE + atoi(args[at + 1]) * SLOT_SIZE, args[at + 2]);
            at += 2;
        } else if (!strcmp(step, "move")) {
            uint64_t from = CODE + atoi(args[at + 1]) * SLOT_SIZE, to = CODE + atoi(args[at + 2]) * SLOT_SIZE;
            begin_record(1, 48);
            PUT(uint64_t, getpid(), to, from, to, sizeof LOOP, 0);
            at += 2;
        } else if (!strcmp(step, "hold") || !strcmp(step, "flush")) {
            is_held = !strcmp(step, "hold");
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
        if (dump && !is_held) fflush(dump);
    }
    // This leaves time to open a map that was only just written.
    usleep(100000);
    unlink(path(""));
    while (wait(0) > 0) {}
    return 0;
}

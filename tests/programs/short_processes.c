// Runs /bin/true COUNT times. After each it takes some page faults, which no profiler sees and which
// show how fast the machine is just then. Prints the mean nanoseconds of each.
//
// Usage: short_processes COUNT
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include "timing.h"

#define PAGE 4096
#define BYTES (200 * PAGE)

int main(int argc, char **arguments) {
    // The wake-up of an idle virtual CPU takes long, and varies more than all else here.
    cpu_set_t one = {};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    char *pages = mmap(NULL, BYTES, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    long count = atol(arguments[1]), processes = 0, faults = 0;
    for (long index = 0; index < count; index++) {
        long start = clock_ns();
        int status;
        if (!fork()) _exit(execl("/bin/true", "true", NULL));
        if (wait(&status) < 0 || status) return 1;
        long middle = clock_ns();
        for (int offset = 0; offset < BYTES; offset += PAGE) pages[offset] = 1;
        madvise(pages, BYTES, MADV_DONTNEED);
        processes += middle - start;
        faults += clock_ns() - middle;
    }
    printf("%ld %ld\n", processes / count, faults / count);
}

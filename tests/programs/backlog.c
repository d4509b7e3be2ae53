// Takes the Nth of its CPUs. After a line of input it spins on a large stack, and then runs COMMAND.
//
// Usage: backlog N COMMAND...
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "burn.h"

KEEP void before_exec(void) {
    char locals[6 << 10] = {};
    __asm__ volatile("" : : "r"(locals) : "memory");
    burn(0.1);
}

int main(int count, char **arguments) {
    cpu_set_t allowed, one = {};
    sched_getaffinity(0, sizeof allowed, &allowed);
    int cpu = -1;
    for (int left = atoi(arguments[1]) % CPU_COUNT(&allowed); left >= 0;)
        if (cpu++, CPU_ISSET(cpu, &allowed)) left--;
    CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
    puts("ready");
    fflush(stdout);
    getchar();
    before_exec();
    return execv(arguments[2], arguments + 2);
}

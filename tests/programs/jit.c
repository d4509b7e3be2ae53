// Runs generated code, and lists it in a perf map: one function before a line of input, one after.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include "burn.h"
#include "machine_code.h"

static void list(void *code, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    fprintf(map, "%lx %zx %s\n", (unsigned long)code, sizeof LOOP, name);
    fclose(map);
}

KEEP static void run(void *code) {
    memcpy(code, LOOP, sizeof LOOP);
    __builtin___clear_cache(code, (char *)code + sizeof LOOP);
    for (double end = cpu_seconds() + 0.3; cpu_seconds() < end;) ((void (*)(long))code)(1000000);
}

int main(void) {
    char *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    list(code, "early");
    printf("ready %lx\n", (unsigned long)code >> 12);
    fflush(stdout);
    getchar();
    run(code);
    run(code + 64);
    list(code + 64, "late");
    run(code + 128);
    return 0;
}

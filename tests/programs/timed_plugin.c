// A library with one function and, with HOST defined, a program that loads each of its arguments in
// turn under one name, as a game does that reloads its code.
#include "machine_code.h"
#include "pace.h"

#ifdef HOST
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/sendfile.h>

int main(int count, char **arguments) {
    for (int index = 1; index < count; index++) {
        int source = open(arguments[index], O_RDONLY), copy = creat("plugin.so", 0755);
        sendfile(copy, source, NULL, 1 << 30);
        close(copy), close(source);
        void *library = dlopen("./plugin.so", RTLD_NOW);
        long (*update)(long) = dlsym(library, "plugin_update"), sum = 0;
        // It waits until a breakpoint is in the function.
        for (int tries = 0; tries < 1000 && !IS_PROBED(update); tries++) usleep(10000);
        // Before Linux 6.6, the probe that reports its hits is attached a moment later.
        usleep(500000);
        for (int round = 0; round < 10; round++) sum += update(round), pace();
        printf("sum %ld\n", sum);
        dlclose(library);
    }
}
#elif defined(__aarch64__) && defined(SECOND)
ASSEMBLY(plugin_update, "mov x0, 2; sub x0, x0, 1; ret");
#elif defined(__aarch64__)
ASSEMBLY(plugin_update, "add x0, x0, 0; ret");
#elif defined(SECOND)
// Each byte at which the first version has a probe is inside this instruction.
__attribute__((naked)) long plugin_update(long value) { __asm__("movabs $0x0101010101010101, %rax; shr $56, %rax; ret"); }
#else
__attribute__((naked)) long plugin_update(long value) { __asm__("mov %rdi, %rax; ret"); }
#endif

// Loads a PE image without imports as Wine does: it maps the headers and copies the sections. Then
// it calls the entry point with the number in its second argument, or with 1 after a breakpoint.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FIELD(type, address) (*(type *)(address))

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDONLY);
    char *start = mmap(0, 4096, PROT_READ, MAP_PRIVATE, file, 0);
    char *headers = start + FIELD(uint32_t, start + 60), *base = FIELD(char *, headers + 48);
    int flags = MAP_PRIVATE | MAP_FIXED;
    mmap(base, FIELD(uint32_t, headers + 80), PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    mmap(base, 4096, PROT_READ, flags, file, 0);
    char *section = headers + 24 + FIELD(uint16_t, headers + 20);
    for (int left = FIELD(uint16_t, headers + 6); left--; section += 40) {
        char *address = base + FIELD(uint32_t, section + 12);
        size_t size = FIELD(uint32_t, section + 16);
        if (pread(file, address, size, FIELD(uint32_t, section + 20)) < 0) return 1;
        if (FIELD(uint32_t, section + 36) & 0x20000000) mprotect(address, size, PROT_READ | PROT_EXEC);
    }
    __attribute__((ms_abi)) void (*entry)(int) = (void *)(base + FIELD(uint32_t, headers + 40));
    if (argc < 3) __asm__ volatile("int3");
    entry(argc < 3 ? 1 : atoi(argv[2]));
    return 0;
}

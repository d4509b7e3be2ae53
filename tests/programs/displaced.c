// Runs `hot` from somewhere other than a plain mapping of this program's file, in the way that the
// first argument names. It spins for SPIN_MS, or with a second argument for that long after each line of input.
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>
#include "burn.h"
#include "machine_code.h"

#define PAGE 4096
#define CODE (PROT_READ | PROT_EXEC)
#define DATA (PROT_READ | PROT_WRITE)
#define MEMORY (MAP_PRIVATE | MAP_ANONYMOUS)

extern const ElfW(Ehdr) __ehdr_start;

// It has a page to itself, and works at any address.
KEEP __attribute__((section("alone"), aligned(PAGE))) void hot(unsigned long steps) { spin(steps); }
KEEP __attribute__((section("alone"), aligned(PAGE))) void next_page(void) {}

static void *checked(void *address) {
    if (address == MAP_FAILED) abort();
    return address;
}

static void *replace(const void *bytes, size_t size) {
    memcpy(checked(mmap(hot, PAGE, DATA, MEMORY | MAP_FIXED, -1, 0)), bytes, size);
    mprotect(hot, PAGE, CODE);
    return hot;
}

// Maps the code of a copy of this program, which begins at `start` of a file.
static void *load(int file, off_t start) {
    const char *own = (const char *)&__ehdr_start;
    const ElfW(Phdr) *segment = (const void *)(own + __ehdr_start.e_phoff);
    while (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) segment++;
    char *code = checked(mmap(0, segment->p_filesz, CODE, MAP_PRIVATE, file, start + segment->p_offset));
    return code + ((char *)hot - own - segment->p_vaddr);
}

static off_t append_program(int file) {
    off_t start = lseek(file, (lseek(file, 0, SEEK_END) + PAGE - 1) & -PAGE, SEEK_SET);
    sendfile(file, open("/proc/self/exe", O_RDONLY), 0, 1 << 30);
    return start;
}

static void *displace(const char *way) {
    static char page[PAGE];
    memcpy(page, hot, PAGE);
    if (!strcmp(way, "copy")) return replace(page, PAGE);
    if (!strcmp(way, "crash")) {
        memcpy(page, UNDEFINED, sizeof UNDEFINED);
        return replace(page, PAGE);
    }
    if (!strcmp(way, "other")) return replace(BARE_LOOP, sizeof BARE_LOOP);
    if (!strcmp(way, "move")) {
        void *room = checked(mmap(0, PAGE, PROT_NONE, MEMORY, -1, 0));
        return checked(mremap(hot, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, room));
    }
    if (!strcmp(way, "raw")) {
        int file = open("raw.bin", O_RDWR | O_CREAT, 0600);
        if (pwrite(file, page, PAGE, PAGE) < 0) abort();
        return checked(mmap(0, PAGE, CODE, MAP_PRIVATE, file, PAGE));
    }
    int file = memfd_create("code", 0);
    if (!strcmp(way, "copy-to-file")) {
        // As on hugetlbfs, the copy is in a file, and begins with the ELF header.
        size_t size = (char *)next_page - (char *)&__ehdr_start;
        if (write(file, &__ehdr_start, size) < 0) abort();
        checked(mmap((void *)&__ehdr_start, size, CODE, MAP_PRIVATE | MAP_FIXED, file, 0));
        return hot;
    }
    if (!strcmp(way, "archive") && write(file, "PK", 2) < 0) abort();
    if (!strcmp(way, "appended")) append_program(file);
    return load(file, append_program(file));
}

KEEP void drive(void (*work)(unsigned long)) {
    for (double end = cpu_seconds() + SPIN_MS / 1e3; cpu_seconds() < end;) work(2000000);
}

KEEP void serve(void *work) {
    char line[64];
    for (puts("ready"); !fflush(stdout) && fgets(line, sizeof line, stdin); printf("done %s", line)) drive(work);
}

int main(int argc, char **argv) {
    void *work = displace(argv[1]);
    if (argc > 2) serve(work);
    else drive(work);
    return 0;
}

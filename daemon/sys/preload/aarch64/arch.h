// The parts of the preloaded library that are specific to arm64.
#pragma once
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

#define OWN_MACHINE EM_AARCH64
#define GLIBC_LOADER "/lib/ld-linux-aarch64.so.1"
#define MUSL_LOADER "/lib/ld-musl-aarch64.so.1"
#define PAGE_BYTES ((size_t)getpagesize())

// No other library can intercept these system calls.
#define RAW_STAT(path, status) syscall(SYS_newfstatat, AT_FDCWD, path, status, 0)
#define RAW_READLINK(path, buffer, size) syscall(SYS_readlinkat, AT_FDCWD, path, buffer, size)
#define RAW_ACCESS(path, mode) syscall(SYS_faccessat, AT_FDCWD, path, mode)

// The clock advances by 2^this in about a tenth of a second.
#define WINDOW_BITS 28

// A program may have replaced the C library's clocks with ones that allocate. Machines differ in their
// counter's frequency, so it is scaled.
static inline uint64_t read_clock(void)
{
	uint64_t ticks, frequency;
	__asm__ volatile("mrs %0, cntvct_el0; mrs %1, cntfrq_el0" : "=r"(ticks), "=r"(frequency));
	return ticks * ((10ull << WINDOW_BITS) / (frequency | 1) + 1);
}

// Reads a page with a message in the registers. `read_heap_message` in `ebpf/probes/aarch64/arch.h` takes it.
static inline void fault_with(const char *page, uint64_t address, uint64_t size, uint64_t weight, uint64_t detail)
{
	register const char *x0 __asm__("x0") = page;
	register uint64_t x1 __asm__("x1") = weight, x2 __asm__("x2") = address;
	register uint64_t x3 __asm__("x3") = size, x4 __asm__("x4") = detail;
	// The mark is cleared at once, or the program's next fault could pass for a message.
	__asm__ volatile("movz x5, 0x7472, lsl 48; movk x5, 0x6163, lsl 32; movk x5, 0x7964, lsl 16; movk x5, 0x6870;"
			 "ldrb w5, [x0]"
			 :
			 : "r"(x0), "r"(x1), "r"(x2), "r"(x3), "r"(x4)
			 : "x5", "memory");
}

// The parts of the preloaded library that are specific to x86-64.
#pragma once
#include <stdint.h>

#define OWN_MACHINE EM_X86_64
#define GLIBC_LOADER "/lib64/ld-linux-x86-64.so.2"
#define MUSL_LOADER "/lib/ld-musl-x86_64.so.1"
#define PAGE_BYTES 4096

// No other library can intercept these system calls.
#define RAW_STAT(path, status) syscall(SYS_stat, path, status)
#define RAW_READLINK(path, buffer, size) syscall(SYS_readlink, path, buffer, size)
#define RAW_ACCESS(path, mode) syscall(SYS_access, path, mode)

// The clock advances by 2^this in about a tenth of a second.
#define WINDOW_BITS 28

// A program may have replaced the C library's clocks with ones that allocate.
static inline uint64_t read_clock(void)
{
	return __builtin_ia32_rdtsc();
}

// Reads a page with a message in the registers. `read_heap_message` in `ebpf/probes/x86_64/arch.h` takes it.
static inline void fault_with(const char *page, uint64_t address, uint64_t size, uint64_t weight, uint64_t detail)
{
	register uint64_t r8 __asm__("r8") = detail;
	// The mark is cleared at once, or the program's next fault could pass for a message.
	__asm__ volatile("movabsq $0x7472616379646870, %%rcx; movzbl (%0), %%ecx"
			 :
			 : "a"(page), "D"(address), "S"(size), "d"(weight), "r"(r8)
			 : "rcx", "memory");
}

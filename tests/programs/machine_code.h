// The little machine code that test programs need, for each architecture.
#pragma once
#include <stdint.h>

#ifdef __aarch64__
// stp x29, x30, [sp, #-16]!; mov x29, sp; 1: subs x0, x0, #1; b.ne 1b; ldp x29, x30, [sp], #16; ret
static const uint32_t LOOP[] = {0xa9bf7bfd, 0x910003fd, 0xf1000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0};
// 1: sub x0, x0, #1; cbnz x0, 1b; ret
static const uint32_t BARE_LOOP[] = {0xd1000400, 0xb5ffffe0, 0xd65f03c0};
static const uint32_t UNDEFINED[] = {0};
#define NOPS(bytes) ".fill " #bytes " / 4, 4, 0xd503201f"
// The probe goes on the second instruction if that is cheaper.
#define IS_PROBED(function) (((volatile uint32_t *)(function))[0] >> 21 == 0x6a1 || ((volatile uint32_t *)(function))[1] >> 21 == 0x6a1)
#define CYCLES() ({ uint64_t ticks_; __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks_)); ticks_; })
#else
// push %rbp; mov %rsp,%rbp; 1: dec %rdi; jnz 1b; pop %rbp; ret
static const uint8_t LOOP[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};
// xchg %rdi, %rcx; loop .; ret
static const uint8_t BARE_LOOP[] = {0x48, 0x87, 0xf9, 0xe2, 0xfe, 0xc3};
static const uint8_t UNDEFINED[] = {0x0f, 0x0b};
#define NOPS(bytes) ".skip " #bytes ", 0x90"
#define IS_PROBED(function) (*(volatile uint8_t *)(function) == 0xcc)
#define CYCLES() __builtin_ia32_rdtsc()
#endif

// Defines a function by its instructions alone.
#define ASSEMBLY(name, code) \
    __asm__(".text; .globl " #name "; .type " #name ", %function; " #name ": .cfi_startproc\n" code "\n.cfi_endproc; .size " #name ", . - " #name)

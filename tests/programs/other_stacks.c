// Works on stacks that continue in other memory, or that a probe cannot read in full.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "burn.h"
#include "machine_code.h"

#define STACK_BYTES (256 << 10)
#define PAGE 4096
#define AUTODISARM (1u << 31)

static const char *mode;
static double seconds;

static int is_mode(const char *name)
{
	return !strcmp(mode, name);
}

KEEP void work(void)
{
	burn(seconds);
	if (getenv("CRASH"))
		*(volatile int *)0 = 0;
}

// Calls a function on another stack, as libraries that grow a stack do.
void on_stack(void (*function)(void), void *top);
#ifdef __aarch64__
ASSEMBLY(on_stack, "stp x29, x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8\n"
		   "mov x29, sp; .cfi_def_cfa_register x29; mov sp, x1; blr x0; mov sp, x29; ldp x29, x30, [sp], 16\n"
		   ".cfi_def_cfa sp, 0; .cfi_restore x29; .cfi_restore x30; ret");
#else
ASSEMBLY(on_stack, "push %rbp; .cfi_def_cfa_offset 16; .cfi_offset %rbp, -16; mov %rsp, %rbp; .cfi_def_cfa_register %rbp\n"
		   "mov %rsi, %rsp; call *%rdi; mov %rbp, %rsp; pop %rbp; .cfi_def_cfa %rsp, 8; ret");
#endif

KEEP void huge_frame(void)
{
	char local[3 << 20];
	__asm__ volatile("" ::"r"(local) : "memory");
	work();
	NO_TAIL_CALL();
}

static void handle(int signal)
{
	work();
	NO_TAIL_CALL();
}

// The pages of the callers are taken away, and come back before they are needed.
KEEP void below_cold_pages(char *caller)
{
	char *cold = (char *)((uintptr_t)caller & -PAGE) - PAGE;
	// This leaves the same entries in the page table as NUMA balancing does.
	if (is_mode("hidden") && mprotect(cold, 2 * PAGE, PROT_NONE))
		abort();
	// The stack of this mode is shared memory, so the pages keep their contents, as in swap.
	if (is_mode("unmapped") && madvise(cold, 2 * PAGE, MADV_DONTNEED))
		abort();
	work();
	mprotect(cold, 2 * PAGE, PROT_READ | PROT_WRITE);
}

KEEP void padding(void)
{
	char local[4 * PAGE];
	memset(local, 1, sizeof(local));
	__asm__ volatile("" ::"r"(local) : "memory");
	below_cold_pages(local + sizeof(local) + 64);
	NO_TAIL_CALL();
}

KEEP void *caller(void *other_stack)
{
	stack_t signal_stack = { other_stack, AUTODISARM, STACK_BYTES };
	struct sigaction action = { .sa_handler = handle, .sa_flags = SA_ONSTACK };
	if (is_mode("switched")) {
		on_stack(work, (char *)other_stack + STACK_BYTES);
	} else if (is_mode("huge")) {
		huge_frame();
	} else if (is_mode("autodisarm")) {
		sigaltstack(&signal_stack, NULL);
		sigaction(SIGUSR1, &action, NULL);
		raise(SIGUSR1);
	} else {
		// This keeps the thread's own variables out of the pages that are taken away.
		char *above = __builtin_alloca(2 * PAGE);
		__asm__ volatile("" ::"r"(memset(above, 1, 2 * PAGE)) : "memory");
		padding();
	}
	NO_TAIL_CALL();
	return NULL;
}

// The arguments are a mode and a time. The work is done first on the main thread, with the other stack
// below its own, and then on a second thread, with the other stack above.
int main(int count, char **arguments)
{
	mode = arguments[1];
	seconds = atof(arguments[2]);
	int sharing = is_mode("unmapped") ? MAP_SHARED : MAP_PRIVATE;
	char *other = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *own = mmap(NULL, 8 << 20, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
	if (is_mode("switched") || is_mode("huge") || is_mode("autodisarm"))
		caller(other);
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstack(&attributes, own, 8 << 20);
	pthread_t thread;
	pthread_create(&thread, &attributes, caller, other);
	return pthread_join(thread, NULL);
}

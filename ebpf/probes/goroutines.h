// Finds the stack of the goroutine for which a thread works.
#pragma once
#include "arch.h"

#define LOWEST_ADDRESS (64 << 10)
// The size of a goroutine's stack is a power of two between these, and its start is as aligned as the least.
#define GO_STACK_UNIT 2048
#define MAX_GO_STACK_BYTES (4ull << 30)
// The current goroutine is among this many thread-local words, and a thread's record has the user's
// goroutine among these words. Both places vary from program to program.
#define GO_LOCAL_WORDS 8
#define GO_FIRST_THREAD_WORD 20
#define GO_THREAD_WORDS 8

// These places in Go's record of a goroutine are the same in all releases. The last is where it has left
// its stack for the thread's own.
#define GOROUTINE_THREAD 48
#define GOROUTINE_SAVED_SP 56

INLINE u64 read_user_word(u64 address)
{
	u64 word = 0;
	if (address >= LOWEST_ADDRESS)
		bpf_probe_read_user(&word, sizeof(word), address);
	return word;
}

// Go keeps the running goroutine in a register. Returns the top of its stack if `sp` lies in that, or 0.
INLINE u64 goroutine_top(u64 goroutine, u64 sp)
{
	struct {
		u64 low, high;
	} stack;
	if (goroutine < LOWEST_ADDRESS || bpf_probe_read_user(&stack, sizeof(stack), goroutine))
		return 0;
	// In other code, the register may well point to two words that enclose the stack pointer.
	u64 size = stack.high - stack.low;
	if ((stack.low | size) & (GO_STACK_UNIT - 1) || size & (size - 1) || size > MAX_GO_STACK_BYTES)
		return 0;
	return sp - stack.low < size ? stack.high : 0;
}

// Returns the goroutine that has called C or the runtime on the thread's own stack, or 0. The current
// one is then the thread's, with which the thread's record begins.
INLINE u64 calling_goroutine(struct task_struct *task)
{
	u64 thread = 0;
#pragma nounroll
	for (u64 index = 0; index <= GO_LOCAL_WORDS && !thread; index++) {
		// On arm64, only a program that calls C has it in thread-local storage too.
		u64 own = index < GO_LOCAL_WORDS ? read_user_word(thread_local_word(thread_pointer(task), index)) :
						   goroutine_register(task);
		thread = own ? read_user_word(own + GOROUTINE_THREAD) : 0;
		thread = read_user_word(thread) == own ? thread : 0;
	}
#pragma nounroll
	for (u64 index = 0; index < GO_THREAD_WORDS && thread; index++) {
		u64 goroutine = read_user_word(thread + (GO_FIRST_THREAD_WORD + index) * sizeof(u64));
		if (goroutine && read_user_word(goroutine + GOROUTINE_THREAD) == thread && goroutine != read_user_word(thread))
			return goroutine;
	}
	return 0;
}

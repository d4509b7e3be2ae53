// Takes the kernel's frames of a sample or a wait. A restricted session gets none.
#pragma once
#include "records.h"

// The tracepoint's own frames, which lie inside the scheduler's, are no more than this.
#define MAX_PROBE_FRAMES 8

struct kernel_stack {
	u64 frames[MAX_PROBE_FRAMES + KERNEL_STACK_BYTES / sizeof(u64)];
	// The frames that count start at this index.
	u32 first;
	u32 bytes;
	// Where the tracepoint returns to the scheduler, once that is known.
	u64 in_scheduler;
};
// There is one for each CPU, which belongs to the probe that has claimed the ring for stacks.
struct map kernel_stacks SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct kernel_stack) };

INLINE struct kernel_stack *own_kernel_stack(void)
{
	u32 cpu = bpf_get_smp_processor_id();
	return bpf_map_lookup_elem(&kernel_stacks, &cpu);
}

INLINE void take_kernel_stack(void *context, bool is_wanted)
{
	struct kernel_stack *stack = own_kernel_stack();
	if (stack) {
		long bytes = is_wanted && !is_restricted() ? bpf_get_stack(context, stack->frames, KERNEL_STACK_BYTES, 0) : 0;
		stack->first = 0;
		stack->bytes = bytes > 0 ? bytes : 0;
	}
}

// Drops the frames of the probe on the scheduler's tracepoint. It is a global function so that the
// verifier goes through it once, and its stack does not add to that of the rest.
__attribute__((noinline)) int drop_probe_frames(void)
{
	static const char format[] = "%ps", wanted[] = "__schedule";
	struct kernel_stack *stack = own_kernel_stack();
	if (!stack)
		return 0;
#pragma nounroll
	for (u32 index = 0; index < MAX_PROBE_FRAMES && index * sizeof(u64) < stack->bytes; index++) {
		if (!stack->in_scheduler) {
			char name[sizeof(wanted) + 1] = {};
			bpf_snprintf(name, sizeof(name), format, &stack->frames[index], sizeof(u64));
			if (!bpf_strncmp(name, sizeof(name), wanted))
				stack->in_scheduler = stack->frames[index];
		}
		if (stack->frames[index] == stack->in_scheduler) {
			stack->first = index;
			stack->bytes -= index * sizeof(u64);
			return 0;
		}
	}
	stack->bytes = 0;
	return 0;
}

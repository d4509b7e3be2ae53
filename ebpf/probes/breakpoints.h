// Finds where a thread really is while the kernel takes it through a uprobe. A sample would otherwise
// show it one byte into the probed instruction, or in the page where a copy of that is stepped.
#pragma once
#include "cpus.h"

#define MAX_INSTRUCTION_BYTES 15

// How hits of uprobes are seen. `src/probes.rs` mirrors it.
struct hit_source {
	// The address of the kernel's function that takes each breakpoint for uprobes, once it is known.
	u64 notifier;
	// The probe `consumer` has run, so no probe sees the traps themselves.
	u64 has_consumer;
	u64 lost_hits;
};
struct map hit_source SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct hit_source), 1, 0 };

INLINE struct hit_source *the_hit_source(void)
{
	u32 index = 0;
	return bpf_map_lookup_elem(&hit_source, &index);
}

static __attribute__((noinline)) u64 program_address(struct task_struct *task, u64 ip, u64 sp)
{
	// Only a thread that has hit a uprobe has this state.
	struct uprobe_task *state = HAS_FIELD(task->utask) ? READ_KERNEL(task->utask) : 0;
	if (!state)
		return ip;
	u64 slot = READ_KERNEL(state->xol_vaddr);
	if (slot && ip - slot <= MAX_INSTRUCTION_BYTES)
		return READ_KERNEL(state->vaddr) + (ip - slot);
	struct cpu_state *cpu = cpu_state(bpf_get_smp_processor_id());
	struct hit_source *source = the_hit_source();
	if (!cpu || !source || slot)
		return ip;
	bool is_in_trap = source->has_consumer ? task->thread_info.flags & THREAD_AT_UPROBE :
						 cpu->trap_ip == ip && cpu->trap_sp == sp;
	return is_in_trap ? ip - BREAKPOINT_BYTES : ip;
}

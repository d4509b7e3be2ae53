// Describes a thread from outside, without disturbing it. `src/inspect.rs` mirrors the record.
#pragma once
#include "stacks.h"

// This flag shares its field with the STACK_ flags.
#define THREAD_ON_CPU 0x100

struct thread_record {
	u64 task;
	u64 switches;
	u64 registers[REGISTER_COUNT];
	u64 syscall;
	u32 tid;
	u32 own_tid;
	u16 state;
	u16 flags;
	u32 padding;
};

INLINE u64 count_switches(struct task_struct *task)
{
	return READ_KERNEL(task->nvcsw) + READ_KERNEL(task->nivcsw);
}

// The scheduler counts a switch before it clears `on_cpu`. So a thread that two records show off
// its CPU with the same count has not run between them.
INLINE void describe_thread(struct thread_record *record, struct task_struct *task)
{
	*record = (struct thread_record){
		.task = task_key(task),
		.switches = count_switches(task),
		.tid = visible_id(task),
		.own_tid = own_id(task),
	};
	if (READ_KERNEL(task->on_cpu) || count_switches(task) != record->switches) {
		record->flags = THREAD_ON_CPU;
	} else if (has_user_context(task)) {
		record->flags = read_user_registers(task, record->registers);
		record->syscall = user_registers(task)->syscall;
	} else {
		record->flags = STACK_NO_USER_CONTEXT;
	}
}

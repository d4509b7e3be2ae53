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
	u64 futex;
	u64 thread_pointer;
	// The distance from the stack pointer to the nearest top that the stack could have.
	u64 stack_depth;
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
	__builtin_memset(record, 0, sizeof(*record));
	record->task = task_key(task);
	record->switches = count_switches(task);
	record->tid = visible_id(task);
	record->own_tid = own_id(task);
	ORDER_LOADS();
	bool is_on_cpu = READ_KERNEL(task->on_cpu);
	ORDER_LOADS();
	if (is_on_cpu || count_switches(task) != record->switches) {
		record->flags = THREAD_ON_CPU;
	} else if (has_user_context(task)) {
		record->flags = read_user_registers(task, record->registers);
		record->syscall = current_system_call(task).number;
		record->futex = awaited_futex(task);
		record->thread_pointer = thread_pointer(task);
		record->stack_depth = stack_depth(task, user_stack_pointer(task));
	} else {
		record->flags = STACK_NO_USER_CONTEXT;
	}
}

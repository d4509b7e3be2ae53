// What the probes write and the loader sets. `src/record.rs` and `src/load.rs` mirror it.
#pragma once
#include "kernel.h"

struct config {
	// Scramble task addresses into keys, so that no kernel address leaves the kernel.
	u64 key_mask;
	u64 key_multiplier;
	u64 ring_bytes;
	// The inode of the pid namespace whose numbers the records carry.
	u32 pid_namespace;
	// Never followed, even as a descendant: tracyd would profile its own profiling.
	u32 own_pid;
};
const volatile struct config config = {};

enum kind { SAMPLE = 1, SWITCH, WAKEUP, TASK_FOUND, TASK_START, TASK_EXEC, PROCESS_EXIT };

struct header {
	u64 time;
	u32 size;
	u16 kind;
	u16 flags;
};

#define REGISTER_COUNT 17
#define REGION_PAGES 256
#define REGION_BYTES (REGION_PAGES * PAGE_SIZE)
#define SIGNAL_STACK_BYTES (32 * PAGE_SIZE)

// A copied range of stack. `holes` has a bit for each of its pages that was unreadable.
struct region {
	u64 address;
	u64 size;
	u8 holes[REGION_PAGES / 8];
};

#define STACK_NO_USER_CONTEXT 1
#define STACK_TRUNCATED 2
#define STACK_32_BIT 4

// Followed by the bytes of both regions.
struct stack_record {
	struct header header;
	u64 task;
	u64 registers[REGISTER_COUNT];
	struct region signal_stack;
	struct region stack;
};

struct foreign_task {
	u32 pid;
	u32 tid;
	char name[16];
};

// The other flags hold the state of a task that leaves the CPU.
#define SCHED_FOREIGN 0x8000

// A switch from `first` to `second`, or `first` waking `second`. A key of 0 is no task.
// With SCHED_FOREIGN, `foreign` is present and describes the waker, or the task switched in.
struct sched_record {
	struct header header;
	u64 first;
	u64 second;
	struct foreign_task foreign;
};

#define TASK_NEWLY_FOLLOWED 1

struct task_record {
	struct header header;
	u64 task;
	u64 start_time;
	u64 process_start_time;
	u32 pid;
	u32 tid;
	// The thread id as the task itself sees it.
	u32 own_tid;
	// The process that forked it.
	u32 parent_pid;
	// The scheduler's state for a found task, the wait status for an exit.
	u32 status;
	u32 padding;
	char name[16];
};

// What the probes write and the loader sets. `src/record.rs` and `src/config.rs` mirror it.
#pragma once
#include "kernel.h"

struct config {
	// These two scramble task addresses into keys, so that no kernel address leaves the kernel.
	u64 key_mask;
	u64 key_multiplier;
	u64 ring_bytes;
	// A death by any other signal is not captured, unless a fault or the kernel led to it.
	u64 kept_signals;
	u32 events_bytes;
	u32 last_stacks_bytes;
	u32 hits_bytes;
	// The inode of the pid namespace whose numbers the records carry.
	u32 pid_namespace;
	// The reader's process is never followed, even as a descendant: tracyd would profile its
	// own profiling.
	u32 own_pid;
	// A restricted session follows only the processes of this user and group.
	u32 uid;
	u32 gid;
	u32 is_restricted;
	u8 follows_all;
	u8 traces_switches;
	u8 wakes_reader;
	u8 wakes_at_exec;
	u32 padding;
};
const volatile struct config config = {};

enum kind {
	SAMPLE = 1,
	SWITCH,
	WAKEUP,
	TASK_FOUND,
	TASK_START,
	TASK_EXEC,
	PROCESS_EXIT,
	SIGNAL_SENT,
	HANDLED_FAULT,
	FATAL_SIGNAL,
	THREAD_KILLED,
	EXIT_AFTER_FAULT,
	THREAD_EXIT,
	PROCESS_LEFT,
	IDENTITY,
	WAIT,
	LOST_SAMPLE,
	MIGRATION,
	FOUND_RUNNING,
	SWITCH_GAP,
	HIT,
};

struct header {
	u64 time;
	u32 size;
	u16 kind;
	u16 flags;
};

#define REGISTER_COUNT 17
// At most this many pages of a stack are copied, since each copy takes time in a probe and room in
// a ring. A deeper stack is marked as truncated.
#define REGION_PAGES 256
#define REGION_BYTES (REGION_PAGES * PAGE_SIZE)
// The same limit, for a signal stack.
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

// A sample has at most 127 kernel frames, which is the kernel's default limit. Outer ones are cut.
#define KERNEL_STACK_BYTES (127 * sizeof(u64))

// A sample or a wait. It is followed by the bytes of both regions, and then by the addresses of the
// kernel's frames.
struct stack_record {
	struct header header;
	u64 task;
	// How many waits it stands for.
	u32 weight;
	u32 kernel_bytes;
	u64 registers[REGISTER_COUNT];
	struct region signal_stack;
	struct region stack;
};

#define HIT_ON_THREAD_STACK 1
#define HIT_STACK_PAGES 3

// A thread at a uprobe. On a stack that is not plainly the thread's own, the record is followed by
// HIT_STACK_PAGES pages, from the stack pointer's on.
struct hit_record {
	struct header header;
	u64 task;
	u64 registers[REGISTER_COUNT];
	u64 status_flags;
	// The word at the stack pointer.
	u64 return_address;
	// The top of the thread's own stack, or 0 if the stack pointer is too far from it.
	u64 thread_top;
	// The top of the goroutine's stack, or 0 if no goroutine runs.
	u64 goroutine_top;
	// How many hits have been lost so far.
	u64 lost;
	// How many of the pages were readable.
	u64 pages;
};

#define SIGNAL_ON_OWN_STACK 1
#define SIGNAL_HANDLER_REENTRANT 2
#define SIGNAL_FROM_OTHER_PROCESS 4
#define SIGNAL_OUT_OF_MEMORY 8

struct signal_facts {
	u32 number;
	int code;
	// The address of a fault. For a signal that was sent, it holds the sender's pid and uid.
	u64 address;
	u64 blocked;
	// The top of the thread's stack, or 0 if it is unknown.
	u64 stack_top;
	u32 group_exit_code;
	u32 flags;
};

// A thread at a signal. It is followed by the bytes of both regions, which are whole pages.
struct signal_record {
	struct header header;
	u64 task;
	struct signal_facts signal;
	u64 registers[REGISTER_COUNT];
	struct region signal_stack;
	struct region stack;
};

struct foreign_task {
	u32 pid;
	u32 tid;
	char name[16];
	char process_name[16];
};

// The record has a fixed size, so a deeper cgroup path keeps only its innermost 16 levels. A name
// in the 17th shows that the path was cut.
#define CGROUP_LEVELS 17
#define CGROUP_NAME_BYTES 256

// The credentials of a dying process. The header's flags are 1 if this user and group could ptrace
// it.
struct identity_record {
	struct header header;
	u32 pid;
	u32 uid;
	u32 gid;
	u32 real_uid;
	// The names in the cgroup's path, innermost first.
	char cgroup[CGROUP_LEVELS][CGROUP_NAME_BYTES];
};

#define SENT_BY_KERNEL 1
#define SENT_BY_ITSELF 2

struct sender_record {
	struct header header;
	u32 pid;
	u32 signal;
	u32 uid;
	u32 padding;
	struct foreign_task sender;
};

// The other flags hold the state of a task that leaves the CPU.
#define SCHED_FOREIGN 0x8000
// The CPU goes to tasks outside the session, which are not told apart.
#define SCHED_TO_OTHERS 0x4000

// A switch from `first` to `second`, or `first` waking `second`. A key of 0 is no task.
// With SCHED_FOREIGN, `foreign` is present and describes the waker, or the task switched in.
// In the other kinds `first` is the task. `second` is the time since when it was found running, or
// the two CPUs of its migration.
struct sched_record {
	struct header header;
	u64 first;
	u64 second;
	struct foreign_task foreign;
};

#define TASK_NEWLY_FOLLOWED 1
#define TASK_OUT_OF_MEMORY 2
#define TASK_DEATH_KEPT 4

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
	// The effective user.
	u32 uid;
	char name[16];
};

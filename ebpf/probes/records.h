// What the probes write and the loader sets. `src/record.rs` and `src/config.rs` mirror it.
#pragma once
#include "kernel.h"
#include "readers.h"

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
	u8 may_restrict;
	u8 follows_all;
	// Kernel threads and the reader are followed too, and stacks come with their cgroups.
	u8 profiles_host;
	u8 traces_switches;
	u8 wakes_reader;
	u8 wakes_at_exec;
	u8 has_hidden_pages;
	u8 samples_heap;
	// Tracepoints give the address of each fault.
	u8 traces_faults;
	// The size of the kernel's pages is 2^this.
	u8 page_shift;
	u8 padding[6];
};
const volatile struct config config = {};

// Whom the records are for. It is set after the verifier has run, before the probes are attached.
struct audience {
	// Only a profile of the host follows the reader's process. Others would profile their own profiling.
	u32 reader_pid;
	// The memory of the service and of its workers is never copied for a profile of the host.
	u32 service_pid;
	// A restricted session follows only the processes of this user and group.
	u32 is_restricted;
	u32 uid;
	u32 gid;
	// Varies the choice of samples from one session to the next.
	u32 sampling_seed;
};
volatile struct audience audience SEC(".data.audience") = {};

INLINE bool is_restricted(void)
{
	return config.may_restrict && audience.is_restricted;
}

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
	MESSAGE_MEMORY,
	PERF_EVENT,
	GROWTH,
	ALLOCATION,
	MEMORY_CHANGE,
	CGROUP,
};

// The cookie of a perf event's link says where a sample comes from. `src/links.rs` mirrors it.
#define MAX_PERF_EVENTS 8
enum source { TIMER, MINOR_FAULT, FIRST_PERF_EVENT, SOURCES = FIRST_PERF_EVENT + MAX_PERF_EVENTS };
#define COOKIE_SOURCE 0x7f
// The kernel counts the event, and runs the probe once in each period.
#define COOKIE_COUNTED 0x80
// Otherwise the probe sees each occurrence, and these bits have the period that the user chose, or 0.
#define COOKIE_PERIOD_SHIFT 8

struct header {
	u64 time;
	u32 size;
	u16 kind;
	u16 flags;
};

#define REGISTER_COUNT SCRIPT_REGISTERS
// At most this many pages of a stack are copied, since each copy takes time in a probe and room in
// a ring. A deeper stack is marked as truncated.
#define REGION_PAGES 256
#define REGION_BYTES (REGION_PAGES * PAGE_SIZE)
// The same limit, for a signal stack and for the outer part.
#define SIGNAL_STACK_BYTES (32 * PAGE_SIZE)
#define OUTER_PART_BYTES (16 * PAGE_SIZE)

// A copied range of stack. `holes` has a bit for each of its pages that was unreadable.
struct region {
	u64 address;
	u64 size;
	u8 holes[REGION_PAGES / 8];
};

#define STACK_NO_USER_CONTEXT 1
#define STACK_TRUNCATED 2
#define STACK_32_BIT 4
// The stack was searched for script frames.
#define STACK_SEARCHED 8
// The ring had no room for the stack.
#define STACK_LOST 16

// A sample has at most 127 kernel frames, which is the kernel's default limit. Outer ones are cut.
#define KERNEL_STACK_BYTES (127 * sizeof(u64))

// What a thread has used since it started, and the memory of its process. Sizes are in bytes.
struct usage {
	u64 cpu_ns;
	u64 faults;
	u64 read;
	u64 written;
	// This is 0 for a thread that has let go of its memory.
	u64 resident;
	// The most that the process has had, also before an exec or the session.
	u64 peak;
};

// What a stack stands for.
struct quantity {
	// A number of ticks, waits, events or bytes.
	u64 weight;
	// The memory that was touched or allocated.
	u64 address;
	u64 size;
	// The index of a perf event, or the number and the operation of a heap message.
	u64 detail;
};

// A sample of any kind, or a wait. It is followed by the bytes of the three regions, the script frames, and the
// addresses of the kernel's frames.
struct stack_record {
	struct header header;
	u64 task;
	struct quantity quantity;
	struct usage usage;
	u64 kernel_bytes;
	u64 registers[REGISTER_COUNT];
	struct region signal_stack;
	struct region outer_part;
	struct region stack;
};

struct system_call {
	// It is negative outside a system call.
	long number;
	u64 arguments[4];
};

// The preloaded library has this in a register while it sends a message.
#define HEAP_MESSAGE_MARK 0x7472616379646870ull

// The flags of a memory record.
enum memory_change { PAGES_RELEASED, PAGES_MOVED, HEAP_MESSAGE };

// A change that needs no stack. The `detail` of a move is the new address.
struct memory_record {
	struct header header;
	u64 task;
	struct quantity quantity;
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
	u64 word_at_sp;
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
	// For a system call that seccomp refused, it holds the call's number and architecture.
	u64 address;
	u64 blocked;
	// The top of the thread's stack, or 0 if it is unknown.
	u64 stack_top;
	u32 group_exit_code;
	u32 flags;
};

// A thread at a signal. It is followed by the bytes of the three regions, which are whole pages, and by
// the script frames.
struct signal_record {
	struct header header;
	u64 task;
	struct signal_facts signal;
	u64 registers[REGISTER_COUNT];
	struct region signal_stack;
	struct region outer_part;
	struct region stack;
};

// A message that lies in further pages is cut or missing.
#define MESSAGE_PAGES 32

// What may be the message of a thread that aborts. It comes after the thread's `signal_record`, and
// is followed by the bytes of the first of the pages.
struct message_record {
	struct header header;
	u64 task;
	u64 abort_message;
	u64 exception;
	u64 caught_as;
	u64 pages[MESSAGE_PAGES];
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

// The cgroup in which a process takes its next samples. It is followed by CGROUP_LEVELS names, innermost first,
// each of which ends in a zero.
struct cgroup_record {
	struct header header;
	u64 pid;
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
// In the other kinds `first` is the task. `second` is the time since when it was found running, the two
// CPUs of its migration, or the number of ticks that a lost sample stands for.
struct sched_record {
	struct header header;
	u64 first;
	u64 second;
	struct foreign_task foreign;
};

#define TASK_NEWLY_FOLLOWED 1
#define TASK_OUT_OF_MEMORY 2
#define TASK_DEATH_KEPT 4
#define TASK_OF_KERNEL 8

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
	struct usage usage;
};

// The parts of the probes that are specific to arm64.
#pragma once
#include "records.h"

// `struct user_pt_regs`, whose layout is ABI.
struct user_registers {
	u64 x[31], sp, ip, pstate;
};

// The start of `struct pt_regs`.
struct saved_registers {
	u64 x[31], sp, ip, pstate;
	// A system call's first argument, whose register gets the result.
	u64 original_x0;
	// Negative when an interrupt or a fault entered the kernel.
	int syscall;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct thread_struct {
	struct {
		unsigned long tp_value;
	} uw;
};
struct thread_info___aarch64 {
	u64 preempt_count;
};
struct task_struct___aarch64 {
	struct thread_info___aarch64 thread_info;
	int *clear_child_tid;
	void *robust_list;
	struct thread_struct thread;
};
// Newer kernels keep the list with the rest of a task's futex state.
struct futex_sched_data {
	void *robust_list;
};
struct task_struct___with_futex {
	struct futex_sched_data futex;
};
#pragma clang attribute pop

// Kernels have pages of 4, 16 or 64 KiB.
#define HOST_PAGE_SHIFT config.page_shift
#define STACK_POINTER 31
#define INSTRUCTION_POINTER 32
// A breakpoint's trap leaves the program counter at the breakpoint.
#define BREAKPOINT_BYTES 0
// This status flag is set while the kernel steps an instruction.
#define STEPPING_FLAG (1 << 21)
#define THREAD_AT_UPROBE 0
// There is no red zone, but Go saves its frame pointer right below the stack pointer.
#define RED_ZONE 16
#define PSTATE_EXCEPTION_LEVEL 0xc
#define PSTATE_32_BIT 0x10

// An atomic operation that stores and returns a value orders all memory accesses around it. eBPF has had
// nothing weaker for most of the kernels that tracyd runs on.
#define STORE_RELEASE(place, value) ((void)__sync_lock_test_and_set(&(place), value))
#define LOAD_ACQUIRE(place) __sync_fetch_and_or(&(place), 0)
#define ORDER_LOADS()                          \
	({                                     \
		u64 unused_ = 0;               \
		STORE_RELEASE(*(volatile u64 *)&unused_, 0); \
	})

// The registers are read in place, since a copy would take half of the stack that a probe may use.
INLINE volatile struct saved_registers *user_registers(struct task_struct *task)
{
	return bpf_task_pt_regs(task);
}

// Copies the task's user registers in DWARF order, and returns stack flags.
INLINE u16 read_user_registers(struct task_struct *task, u64 *out)
{
	volatile struct saved_registers *saved = user_registers(task);
	bpf_probe_read_kernel(out, REGISTER_COUNT * sizeof(u64), (void *)saved);
	return saved->pstate & PSTATE_32_BIT ? STACK_32_BIT : 0;
}

// `struct bpf_perf_event_data`, whose layout is ABI.
struct perf_context {
	struct user_registers registers;
	u64 period;
	u64 address;
};

// Whether the perf event occurred in kernel code.
INLINE bool interrupted_kernel(struct perf_context *context)
{
	return context->registers.pstate & PSTATE_EXCEPTION_LEVEL;
}

INLINE u64 user_stack_pointer(struct task_struct *task)
{
	return user_registers(task)->sp;
}

INLINE u64 status_flags(struct task_struct *task)
{
	return user_registers(task)->pstate;
}

INLINE u64 goroutine_register(struct task_struct *task)
{
	return user_registers(task)->x[28];
}

#define SYSCALL_FUTEX 98
#define SYSCALL_BRK 214
#define SYSCALL_MUNMAP 215
#define SYSCALL_MREMAP 216
#define SYSCALL_MMAP 222
#define SYSCALL_MPROTECT 226
#define SYSCALL_MLOCK 228
#define SYSCALL_MLOCKALL 230
#define SYSCALL_MADVISE 233
#define SYSCALL_MLOCK2 284

INLINE struct system_call current_system_call(struct task_struct *task)
{
	volatile struct saved_registers *saved = user_registers(task);
	return (struct system_call){ saved->syscall, { saved->original_x0, saved->x[1], saved->x[2], saved->x[3] } };
}

// Reads the message that the preloaded library sends by a fault at `address`, if this is one.
// `daemon/sys/preload/aarch64/arch.h` writes it.
INLINE bool read_heap_message(struct task_struct *task, u64 address, struct quantity *message)
{
	volatile struct saved_registers *saved = user_registers(task);
	if (saved->x[5] != HEAP_MESSAGE_MARK || saved->x[0] != address)
		return 0;
	*message = (struct quantity){ saved->x[1], saved->x[2], saved->x[3], saved->x[4] };
	return 1;
}

// The futex that the task's system call is about, or 0. On the way to a signal, the kernel forgets
// the call's number and sets the registers up to repeat it.
INLINE u64 awaited_futex(struct task_struct *task)
{
	volatile struct saved_registers *saved = user_registers(task);
	u64 address = saved->original_x0;
	return saved->x[8] == SYSCALL_FUTEX && saved->x[0] == address ? address : 0;
}

// glibc and musl put a thread's record right above its stack, and the thread pointer above that.
// The kernel notes this register only when it starts the thread or switches away from it.
INLINE u64 thread_pointer(struct task_struct *task)
{
	return ((struct task_struct___aarch64 *)task)->thread.uw.tp_value;
}

// glibc's record has the list of robust mutexes this far above the thread's id.
#define ROBUST_LIST_ABOVE_TID 16
// The record ends between these distances from the id, and has no pointer in that part.
#define LEAST_RECORD_REST 1328
#define MOST_RECORD_REST 2560

INLINE u64 robust_list(struct task_struct___aarch64 *task)
{
	if (HAS_FIELD(task->robust_list))
		return (u64)READ_KERNEL(task->robust_list);
	struct task_struct___with_futex *newer = (void *)task;
	return HAS_FIELD(newer->futex.robust_list) ? (u64)READ_KERNEL(newer->futex.robust_list) : 0;
}

// Returns the current thread's thread pointer, even if its program has set that since its last switch.
// It is a global function so that the verifier goes through it once.
__attribute__((noinline)) u64 own_thread_pointer(void)
{
	struct task_struct___aarch64 *task = (void *)bpf_get_current_task_btf();
	u64 noted = thread_pointer((void *)task), tid = (u64)READ_KERNEL(task->clear_child_tid);
	if (noted - tid <= MOST_RECORD_REST || robust_list(task) != tid + ROBUST_LIST_ABOVE_TID)
		return noted;
#pragma nounroll
	for (u64 rest = LEAST_RECORD_REST; rest <= MOST_RECORD_REST; rest += 16) {
		u64 vector;
		bpf_probe_read_user(&vector, sizeof(vector), tid + rest);
		if (vector >= 16 * PAGE_SIZE && !bpf_probe_read_user(&vector, sizeof(vector), vector))
			return tid + rest;
	}
	return noted;
}

// Returns the address of a word of the program's thread-local storage. They count from the thread pointer.
INLINE u64 thread_local_word(u64 thread_pointer, u64 index)
{
	return thread_pointer + (index + 2) * sizeof(u64);
}

// The control block has the address of the dynamic thread vector here.
#define DTV_ABOVE_THREAD_POINTER 0

// Windows code is not unwound on arm64.
INLINE u64 windows_thread_block(struct task_struct *task)
{
	return 0;
}

// These bits of the preemption count stand for hard, soft and non-maskable interrupts.
#define IN_INTERRUPT 0xff0100

// Whether the probe runs in an interrupt rather than on behalf of `task`.
INLINE bool in_interrupt(struct task_struct *task, void *probe_context)
{
	return ((struct task_struct___aarch64 *)task)->thread_info.preempt_count & IN_INTERRUPT;
}

// A signal frame lies below a frame record. It has at least the first of these sizes, and grows with
// the CPU's scalable vectors and matrices.
#define SIGNAL_FRAME_MIN 4688
#define SIGNAL_FRAME_MAX (80 * 1024)
#define FRAME_RECORD_BYTES 16
// These are in a signal frame.
#define SIGNAL_STACK_IN_FRAME 144
#define SAVED_SP_IN_FRAME 560

struct frame_search {
	u64 top;
	u64 sp;
};

static long try_signal_frame(u32 step, struct frame_search *search)
{
	u64 frame = (search->top & ~15ull) - FRAME_RECORD_BYTES - SIGNAL_FRAME_MIN - step * 16ull;
	struct {
		u64 start, flags, size;
	} stack;
	if (bpf_probe_read_user(&stack, sizeof(stack), frame + SIGNAL_STACK_IN_FRAME))
		return 1;
	if (stack.start + stack.size != search->top || stack.start > frame)
		return 0;
	bpf_probe_read_user(&search->sp, sizeof(u64), frame + SAVED_SP_IN_FRAME);
	return 1;
}

// The stack pointer of the code that the outermost handler on a signal stack interrupted, or 0.
INLINE u64 interrupted_stack_pointer(u64 signal_stack_top)
{
	struct frame_search search = { signal_stack_top, 0 };
	bpf_loop(SIGNAL_FRAME_MAX / 16, try_signal_frame, &search, 0);
	return search.sp;
}

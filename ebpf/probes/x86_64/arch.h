// The parts of the probes that are specific to x86-64.
#pragma once
#include "records.h"

// `struct pt_regs`, whose layout is ABI.
struct saved_registers {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	// Negative when an interrupt or a fault entered the kernel.
	u64 syscall;
	u64 ip;
	u16 cs;
	u64 flags, sp, ss;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct thread_struct {
	unsigned long fsbase;
	unsigned long gsbase;
};
struct task_struct___x86_64 {
	struct thread_struct thread;
};
#pragma clang attribute pop

#define HOST_PAGE_SHIFT 12
#define STACK_POINTER 7
#define INSTRUCTION_POINTER 16
// A breakpoint's trap leaves the instruction pointer this far behind it.
#define BREAKPOINT_BYTES 1
// This status flag is set while the kernel steps an instruction.
#define STEPPING_FLAG 0x100
// Before Linux 6.18, this flag of a thread is set from a breakpoint's trap until its uprobe runs.
#define THREAD_AT_UPROBE (1 << 12)
// Functions keep data this far below the stack pointer, and epilogues leave saved registers there.
#define RED_ZONE 128
#define USER_CODE_SEGMENT_32 0x23
// A task's stack in the kernel. The user's registers are saved at its top.
#define KERNEL_STACK_SIZE (4 * PAGE_SIZE)

// x86-64 only lets a load pass an earlier store, so holding the compiler back suffices.
#define STORE_RELEASE(place, value)                    \
	({                                             \
		asm volatile("" ::: "memory");         \
		*(volatile u64 *)&(place) = (value);   \
	})
#define LOAD_ACQUIRE(place)                              \
	({                                               \
		u64 value_ = *(volatile u64 *)&(place);  \
		asm volatile("" ::: "memory");           \
		value_;                                  \
	})
#define ORDER_LOADS() asm volatile("" ::: "memory")

// The registers are read in place, since a copy would take a third of the stack that a probe may
// use.
INLINE volatile struct saved_registers *user_registers(struct task_struct *task)
{
	return bpf_task_pt_regs(task);
}

// Copies the task's user registers in DWARF order, and returns stack flags.
INLINE u16 read_user_registers(struct task_struct *task, u64 *out)
{
	volatile struct saved_registers *r = user_registers(task);
	out[0] = r->ax, out[1] = r->dx, out[2] = r->cx, out[3] = r->bx;
	out[4] = r->si, out[5] = r->di, out[6] = r->bp, out[7] = r->sp;
	out[8] = r->r8, out[9] = r->r9, out[10] = r->r10, out[11] = r->r11;
	out[12] = r->r12, out[13] = r->r13, out[14] = r->r14, out[15] = r->r15;
	out[16] = r->ip;
	return r->cs == USER_CODE_SEGMENT_32 ? STACK_32_BIT : 0;
}

// `struct bpf_perf_event_data`, whose layout is ABI.
struct perf_context {
	struct saved_registers registers;
	u64 period;
	u64 address;
};

// Whether the perf event occurred in kernel code.
INLINE bool interrupted_kernel(struct perf_context *context)
{
	return (long)context->registers.ip < 0;
}

INLINE u64 user_stack_pointer(struct task_struct *task)
{
	return user_registers(task)->sp;
}

INLINE u64 status_flags(struct task_struct *task)
{
	return user_registers(task)->flags;
}

INLINE u64 goroutine_register(struct task_struct *task)
{
	return user_registers(task)->r14;
}

#define SYSCALL_MMAP 9
#define SYSCALL_MPROTECT 10
#define SYSCALL_MUNMAP 11
#define SYSCALL_BRK 12
#define SYSCALL_MREMAP 25
#define SYSCALL_MADVISE 28
#define SYSCALL_MLOCK 149
#define SYSCALL_MLOCKALL 151
#define SYSCALL_FUTEX 202
#define SYSCALL_MLOCK2 325

INLINE struct system_call current_system_call(struct task_struct *task)
{
	volatile struct saved_registers *saved = user_registers(task);
	return (struct system_call){ saved->syscall, { saved->di, saved->si, saved->dx, saved->r10 } };
}

// Reads the message that the preloaded library sends by a fault at `address`, if this is one.
// `daemon/sys/preload/x86_64/arch.h` writes it.
INLINE bool read_heap_message(struct task_struct *task, u64 address, struct quantity *message)
{
	volatile struct saved_registers *saved = user_registers(task);
	if (saved->cx != HEAP_MESSAGE_MARK || saved->ax != address)
		return 0;
	*message = (struct quantity){ saved->dx, saved->di, saved->si, saved->r8 };
	return 1;
}

// The futex that the task's system call is about, or 0.
INLINE u64 awaited_futex(struct task_struct *task)
{
	volatile struct saved_registers *saved = user_registers(task);
	return saved->syscall == SYSCALL_FUTEX ? saved->di : 0;
}

// glibc and musl put a thread's control block right above its stack.
INLINE u64 thread_pointer(struct task_struct *task)
{
	return ((struct task_struct___x86_64 *)task)->thread.fsbase;
}

INLINE u64 own_thread_pointer(void)
{
	return thread_pointer(bpf_get_current_task_btf());
}

// Returns the address of a word of the program's thread-local storage. They count from the thread pointer.
INLINE u64 thread_local_word(u64 thread_pointer, u64 index)
{
	return thread_pointer - (index + 1) * sizeof(u64);
}

// The control block has the address of the dynamic thread vector here.
#define DTV_ABOVE_THREAD_POINTER 8

// A thread of a Windows program under Wine has this block.
INLINE u64 windows_thread_block(struct task_struct *task)
{
	return ((struct task_struct___x86_64 *)task)->thread.gsbase;
}

// Whether the probe runs in an interrupt rather than on behalf of `task`. An interrupt of kernel
// code moves to a stack of its own, and one of user code saves no system call number. Neither does
// a page fault of user code, which therefore counts as an interrupt.
INLINE bool in_interrupt(struct task_struct *task, void *probe_context)
{
	volatile struct saved_registers *saved = user_registers(task);
	if (bytes_between(probe_context, saved) >= KERNEL_STACK_SIZE)
		return 1;
	if (task->flags & (PF_KTHREAD | PF_WORKER | PF_EXITING))
		return 0;
	return (long)saved->syscall < 0;
}

// A signal frame lies right below the saved vector state, which it points to, and which is
// 64-byte aligned and as large as the CPU needs.
#define VECTOR_STATE_MIN 512
#define VECTOR_STATE_MAX (12 * 1024)
#define SAVED_SP_BELOW_VECTOR_STATE 288
#define POINTER_BELOW_VECTOR_STATE 224

struct frame_search {
	u64 highest;
	u64 sp;
};

static long try_signal_frame(u32 step, struct frame_search *search)
{
	u64 candidate = search->highest - step * 64ull, pointer;
	bpf_probe_read_user(&pointer, sizeof(pointer), candidate - POINTER_BELOW_VECTOR_STATE);
	if (pointer != candidate)
		return 0;
	bpf_probe_read_user(&search->sp, sizeof(u64), candidate - SAVED_SP_BELOW_VECTOR_STATE);
	return 1;
}

// The stack pointer of the code that the outermost handler on a signal stack interrupted, or 0.
INLINE u64 interrupted_stack_pointer(u64 signal_stack_top)
{
	struct frame_search search = { (signal_stack_top - VECTOR_STATE_MIN) & ~63ull, 0 };
	bpf_loop(VECTOR_STATE_MAX / 64, try_signal_frame, &search, 0);
	return search.sp;
}

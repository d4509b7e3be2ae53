// Copies the current task's registers and the live part of its stack.
#pragma once
#include "access.h"
#include "breakpoints.h"

// A stack top further above the stack pointer than this belongs to some other stack, so the top
// counts as unknown.
#define MAX_STACK_BYTES (64ull << 20)
// This much is copied where the top is unknown, as for fibers and goroutines. Frames beyond it are
// cut.
#define UNKNOWN_STACK_BYTES (16 * PAGE_SIZE)
// The copy includes the entry point's words above the top: the argument count, or a thread's start
// routine.
#define ABOVE_STACK_TOP 16

struct range {
	u64 start;
	u64 size;
};

struct stack_plan {
	struct range signal_stack;
	struct range stack;
	// The top of the stack, or 0 if it is unknown.
	u64 top;
	u16 flags;
};

INLINE struct range plan_range(u64 sp, u64 top, u64 limit, u16 *flags)
{
	u64 start = (sp - RED_ZONE) & ~7ull;
	u64 end = (top + 7) & ~7ull;
	u64 furthest = (start & ~(PAGE_SIZE - 1)) + limit;
	if (end > furthest) {
		end = furthest;
		*flags |= STACK_TRUNCATED;
	}
	return (struct range){ start, end - start };
}

// With SS_AUTODISARM, the kernel forgets the signal stack while a handler runs on it.
INLINE bool on_signal_stack(struct task_struct *task, u64 sp)
{
	return sp - task->sas_ss_sp < task->sas_ss_size;
}

// The distance to the nearest top that a stack of the thread's own could have.
INLINE u64 stack_depth(struct task_struct *task, u64 sp)
{
	u64 to_process_top = task->mm->start_stack - sp;
	// The first thread of a program has its control block elsewhere, perhaps above a fiber's stack.
	u64 to_thread_top = task->flags & PF_FORKNOEXEC ? thread_pointer(task) - sp : ~0ull;
	return to_process_top < to_thread_top ? to_process_top : to_thread_top;
}

INLINE void plan_stack(struct stack_plan *plan, struct task_struct *task, u64 sp)
{
	if (on_signal_stack(task, sp)) {
		u64 top = task->sas_ss_sp + task->sas_ss_size;
		plan->signal_stack = plan_range(sp, top, SIGNAL_STACK_BYTES, &plan->flags);
		sp = interrupted_stack_pointer(top);
		if (!sp)
			return;
	}
	u64 depth = stack_depth(task, sp);
	if (depth > MAX_STACK_BYTES) {
		depth = UNKNOWN_STACK_BYTES;
		plan->flags |= STACK_TRUNCATED;
	} else {
		plan->top = sp + depth;
	}
	plan->stack = plan_range(sp, sp + depth + ABOVE_STACK_TOP, REGION_BYTES, &plan->flags);
}

struct page_copy {
	struct region *region;
	u8 *bytes;
	struct range range;
};

static long copy_page(u32 index, struct page_copy *copy)
{
	u64 page = index;
	u64 start = (copy->range.start & ~(PAGE_SIZE - 1)) + page * PAGE_SIZE;
	u64 end = start + PAGE_SIZE, last = copy->range.start + copy->range.size;
	if (start >= last)
		return 1;
	start = start < copy->range.start ? copy->range.start : start;
	u64 offset = start - copy->range.start, size = (end < last ? end : last) - start;
	OPAQUE(offset);
	OPAQUE(size);
	OPAQUE(page);
	if (offset > REGION_BYTES || size > PAGE_SIZE || page >= REGION_PAGES)
		return 1;
	if (bpf_probe_read_user(copy->bytes + offset, size, start))
		copy->region->holes[page / 8] |= 1 << (page % 8);
	return 0;
}

INLINE void copy_region(struct region *region, u8 *bytes, struct range range)
{
	*region = (struct region){ range.start, range.size };
	u64 size = range.size;
	OPAQUE(size);
	if (!size || size > REGION_BYTES || !bpf_probe_read_user(bytes, size, range.start))
		return;
	// A large local that was never touched leaves pages that are not there.
	struct page_copy copy = { region, bytes, range };
	bpf_loop(REGION_PAGES, copy_page, &copy, 0);
}

// Returns whether the ring had room. With a `kernel_context`, the kernel's frames come too.
INLINE bool send_stack(struct ring *ring, enum kind kind, u64 time, struct task_struct *task,
		       u32 weight, void *kernel_context)
{
	if (!ring_has_room(ring, sizeof(struct stack_record)))
		return 0;
	struct stack_record *record = ring_next(ring);
	struct stack_plan plan = { .flags = STACK_NO_USER_CONTEXT };
	if (has_user_context(task)) {
		u64 *registers = record->registers;
		plan.flags = read_user_registers(task, registers);
		plan_stack(&plan, task, registers[STACK_POINTER]);
		if (kind == SAMPLE)
			registers[INSTRUCTION_POINTER] =
				program_address(task, registers[INSTRUCTION_POINTER], registers[STACK_POINTER]);
	}
	// A truncated stack is copied only in small part, since it is more likely a fiber's than
	// really that deep.
	if ((plan.flags & STACK_TRUNCATED) && plan.stack.size > UNKNOWN_STACK_BYTES)
		plan.stack.size = UNKNOWN_STACK_BYTES;
	u64 signal_bytes = plan.signal_stack.size;
	u64 size = sizeof(*record) + signal_bytes + plan.stack.size;
	OPAQUE(signal_bytes);
	// The last eighth of a ring is for the small records that say whose samples were lost.
	// Once that is full too, the time of lost samples goes to a thread named `[unknown]`.
	if (signal_bytes > SIGNAL_STACK_BYTES || !ring_has_room(ring, size + KERNEL_STACK_BYTES + config.ring_bytes / 8))
		return 0;
	long kernel_bytes = 0;
	OPAQUE(size);
	if (kernel_context && size <= sizeof(*record) + SIGNAL_STACK_BYTES + REGION_BYTES)
		kernel_bytes = bpf_get_stack(kernel_context, (u8 *)record + size, KERNEL_STACK_BYTES, 0);
	record->kernel_bytes = kernel_bytes > 0 ? kernel_bytes : 0;
	size += record->kernel_bytes;
	record->header = (struct header){ time, size, kind, plan.flags };
	record->task = task_key(task);
	record->weight = weight;
	u8 *bytes = (u8 *)(record + 1);
	copy_region(&record->signal_stack, bytes, plan.signal_stack);
	copy_region(&record->stack, bytes + signal_bytes, plan.stack);
	ring_publish(ring, size);
	return 1;
}

// Copies the current task's registers and the live part of its stack.
#pragma once
#include "access.h"
#include "breakpoints.h"
#include "cgroups.h"
#include "goroutines.h"
#include "kernel_stacks.h"
#include "scripts.h"
#include "thinning.h"

// A stack top further above the stack pointer than this belongs to some other stack, so the top
// counts as unknown.
#define MAX_STACK_BYTES (64ull << 20)
// This much is copied where the top is unknown, as for fibers. Frames beyond it are
// cut.
#define UNKNOWN_STACK_BYTES (16 * PAGE_SIZE)
// The copy includes the entry point's words above the top: the argument count, or a thread's start
// routine.
#define ABOVE_STACK_TOP 16
#define MAX_COPY_BYTES (sizeof(struct stack_record) + SIGNAL_STACK_BYTES + OUTER_PART_BYTES + REGION_BYTES)

struct range {
	u64 start;
	u64 size;
};

struct stack_plan {
	struct range signal_stack;
	struct range outer_part;
	struct range stack;
	// The stack pointer in `stack`.
	u64 sp;
	// The top of the stack, or 0 if it is unknown.
	u64 top;
	// The size of the script frames, which wait in the CPU's reader.
	u32 script_bytes;
	u16 flags;
};

// There is one for each CPU, which belongs to the probe that has claimed the ring for stacks. On their stack, it would
// leave too little room for the readers of script frames.
struct map stack_plans SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct stack_plan) };

INLINE struct stack_plan *own_plan(void)
{
	u32 cpu = bpf_get_smp_processor_id();
	return bpf_map_lookup_elem(&stack_plans, &cpu);
}

INLINE u64 planned_bytes(struct stack_plan *plan)
{
	return plan->signal_stack.size + plan->outer_part.size + plan->stack.size;
}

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

// The top of the stack that the kernel or the C library has given the thread.
INLINE u64 own_stack_top(struct task_struct *task)
{
	return task->pid == task->tgid ? task->mm->start_stack : thread_pointer(task);
}

// A Windows thread's block points to itself, and bounds its stack.
#define WINDOWS_STACK_TOP 8
#define WINDOWS_SELF 0x30

// Returns the top of the stack that a thread of a Windows program has besides its own, or 0.
INLINE u64 windows_stack_top(struct task_struct *task)
{
	u64 block = windows_thread_block(task);
	return block && read_user_word(block + WINDOWS_SELF) == block ? read_user_word(block + WINDOWS_STACK_TOP) : 0;
}

// Plans the outer part as the pages below `top` that the thread has used, which spares reading the rest.
INLINE void plan_used_pages(struct stack_plan *plan, u64 top)
{
	u64 end = (top + ABOVE_STACK_TOP + 7) & ~7ull, start = (end - 1) & ~(PAGE_SIZE - 1), word;
#pragma nounroll
	for (u32 page = 1; page < OUTER_PART_BYTES / PAGE_SIZE && !read_user(&word, sizeof(word), start - PAGE_SIZE); page++)
		start -= PAGE_SIZE;
	plan->outer_part = (struct range){ start, end - start };
}

// Plans the copy of the current thread's stacks. The probe cannot unwind, so where the stack may continue
// in other memory, it adds the likeliest place as the outer part. A stack that is deeper than a region
// keeps `inner_bytes` at its inner end. It is a global function so that the verifier goes through it once.
__attribute__((noinline)) int plan_stack(struct stack_plan *plan, u64 inner_bytes)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u64 sp = user_stack_pointer(task);
	if (!plan)
		return 0;
	if (on_signal_stack(task, sp)) {
		u64 top = task->sas_ss_sp + task->sas_ss_size;
		plan->signal_stack = plan_range(sp, top, SIGNAL_STACK_BYTES, &plan->flags);
		sp = interrupted_stack_pointer(top);
		if (!sp)
			return 0;
	}
	bool may_be_go = languages_of(task) & GO;
	u64 depth = stack_depth(task, sp), windows_top = windows_stack_top(task);
	u64 other_top = may_be_go ? goroutine_top(goroutine_register(task), sp) : 0;
	if (windows_top - sp < depth && windows_top - sp <= MAX_STACK_BYTES)
		other_top = windows_top;
	plan->sp = sp;
	plan->top = other_top ?: depth <= MAX_STACK_BYTES ? sp + depth : 0;
	u64 end = plan->top ? plan->top + ABOVE_STACK_TOP : sp + UNKNOWN_STACK_BYTES;
	u16 flags = plan->top ? 0 : STACK_TRUNCATED;
	plan->stack = plan_range(sp, end, REGION_BYTES, &flags);
	plan->flags |= flags;
	if (flags && plan->stack.size > inner_bytes)
		plan->stack.size = inner_bytes;
	// Another stack leads back to the thread's own, and the callers of one huge frame are at its top.
	u64 outer_top = plan->top == other_top || flags ? own_stack_top(task) : 0;
	// Under Wine the root is on the Windows stack, and even the first thread has left its own.
	if (windows_top)
		outer_top = plan->top == windows_top && !flags ? 0 : windows_top;
	u64 goroutine = may_be_go && !other_top ? calling_goroutine(task) : 0;
	u64 saved_sp = goroutine ? read_user_word(goroutine + GOROUTINE_SAVED_SP) : 0;
	u64 goroutines_top = goroutine_top(goroutine, saved_sp);
	if (goroutines_top)
		plan->outer_part = plan_range(saved_sp, goroutines_top, OUTER_PART_BYTES, &plan->flags);
	else if (outer_top)
		plan_used_pages(plan, outer_top);
	return 0;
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
	if (read_user(copy->bytes + offset, size, start))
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

// Has the CPU's reader find the script frames of a planned stack.
INLINE void plan_scripts(struct stack_plan *plan, bool is_waiting)
{
	int size = read_scripts(plan->sp, plan->top ?: plan->stack.start + plan->stack.size, is_waiting);
	plan->flags |= size < 0 ? 0 : STACK_SEARCHED;
	plan->script_bytes = size < 0 ? 0 : size;
}

// The last eighth of a ring is for the small records that say whose samples were lost.
// Once that is full too, the time of lost samples goes to a thread named `[unknown]`.
INLINE bool has_room_for_stack(struct ring *ring, u64 size)
{
	return ring && ring_has_room(ring, size + config.ring_bytes / 8);
}

// Writes the record of the CPU's plan, quantity and kernel stack, and returns whether the ring had room.
__attribute__((noinline)) int write_stack(u32 kind, u64 time)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct ring *ring = own_ring(STACK_RING);
	struct stack_plan *plan = own_plan();
	struct kernel_stack *kernel = own_kernel_stack();
	struct reader *reader = own_reader();
	struct writer *writer = own_writer();
	if (!ring || !plan || !kernel || !reader || !writer)
		return 0;
	struct stack_record *record = ring_next(ring);
	u64 scripts_at = sizeof(*record) + planned_bytes(plan), kernel_at = scripts_at + plan->script_bytes;
	u64 size = kernel_at + kernel->bytes;
	if (!has_room_for_stack(ring, size))
		return 0;
	record->header = (struct header){ time, size, kind, plan->flags };
	record->task = task_key(task);
	record->quantity = writer->quantity;
	read_usage(&record->usage, task);
	record->kernel_bytes = kernel->bytes;
	if (!(plan->flags & STACK_NO_USER_CONTEXT)) {
		u64 *registers = record->registers;
		record->header.flags |= read_user_registers(task, registers);
		if (kind != WAIT)
			registers[INSTRUCTION_POINTER] =
				program_address(task, registers[INSTRUCTION_POINTER], registers[STACK_POINTER]);
	}
	bpf_probe_read_kernel(AT_MOST(record, kernel_at, MAX_COPY_BYTES + OUTPUT_BYTES), LIMITED(kernel->bytes, KERNEL_STACK_BYTES),
			      kernel->frames + LIMITED(kernel->first, MAX_PROBE_FRAMES));
	bpf_probe_read_kernel(AT_MOST(record, scripts_at, MAX_COPY_BYTES), LIMITED(plan->script_bytes, OUTPUT_BYTES),
			      reader->output);
	copy_region(&record->signal_stack, (u8 *)(record + 1), plan->signal_stack);
	copy_region(&record->outer_part, AT_MOST(record + 1, plan->signal_stack.size, SIGNAL_STACK_BYTES), plan->outer_part);
	copy_region(&record->stack,
		    AT_MOST(record + 1, plan->signal_stack.size + plan->outer_part.size, SIGNAL_STACK_BYTES + OUTER_PART_BYTES),
		    plan->stack);
	ring_publish(ring, size);
	return 1;
}

// Sends the current thread's stack unless it is a sample that is thinned out, and returns whether the ring had room.
// The ring has to be claimed, and the kernel's frames taken.
INLINE bool send_stack(enum kind kind, u64 time, struct task_struct *task)
{
	struct stack_plan *plan = own_plan();
	if (!plan)
		return 0;
	*plan = (struct stack_plan){ .flags = STACK_NO_USER_CONTEXT };
	if (config.profiles_host)
		send_cgroup(time);
	if (has_user_context(task) && !is_of_service(task)) {
		plan->flags = 0;
		// A stack that is too deep is copied only in small part, since it is more likely a fiber's
		// than really that deep.
		plan_stack(plan, UNKNOWN_STACK_BYTES);
		// The search for scripts costs the most, and would be in vain.
		if (!has_room_for_stack(own_ring(STACK_RING), planned_bytes(plan)))
			return 0;
		if (kind == SAMPLE && !keeps_tick(time))
			return 1;
		plan_scripts(plan, kind == WAIT);
	}
	return write_stack(kind, time);
}

// Samples of memory and of perf events leave a quarter of the ring to those of CPU time.
INLINE bool has_room_for_weighted_stack(void)
{
	struct ring *ring = own_ring(STACK_RING);
	return ring && ring_has_room(ring, config.ring_bytes / 4);
}

// Sends the CPU's quantity without its stack, so that the totals stay true. It is a global function so that
// its stack does not add to that of the rest.
__attribute__((noinline)) int send_without_stack(u32 kind, u64 time)
{
	struct stack_plan *plan = own_plan();
	struct kernel_stack *kernel = own_kernel_stack();
	if (!plan || !kernel)
		return 0;
	*plan = (struct stack_plan){ .flags = STACK_NO_USER_CONTEXT | STACK_LOST };
	kernel->bytes = 0;
	if (!write_stack(kind, time))
		count_rare_loss(kind == PERF_EVENT ? LOST_PERF_EVENTS : LOST_MEMORY_EVENTS);
	return 0;
}

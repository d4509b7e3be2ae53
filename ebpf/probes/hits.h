// Reports a thread that has hit a uprobe. The probes know nothing about the probed places: the
// reader finds them by the address.
#pragma once
#include "stacks.h"

// This close to a thread's control block, a stack is taken for the thread's own. Further down it
// may be a fiber's, which was allocated next to it.
#define NEAR_THREAD_TOP_BYTES (128 << 10)

// All CPUs share this buffer, since a uprobe's own program runs with interrupts on.
struct map hits SEC("maps") = { MAP_RINGBUF };

INLINE u64 copy_innermost_pages(u8 *bytes, u64 sp)
{
#pragma unroll
	for (u64 page = 0; page < HIT_STACK_PAGES; page++)
		if (bpf_probe_read_user(bytes + page * PAGE_SIZE, PAGE_SIZE, (sp & ~(PAGE_SIZE - 1)) + page * PAGE_SIZE))
			return page;
	return HIT_STACK_PAGES;
}

INLINE void send_hit(struct task_struct *task, u64 address)
{
	struct hit_source *source = the_hit_source();
	struct map *buffer = of_session(&hits);
	if (!source || !buffer)
		return;
	u64 time = bpf_ktime_get_ns(), sp = user_stack_pointer(task), depth = stack_depth(task, sp);
	bool is_on_main_stack = task->mm->start_stack - sp <= MAX_STACK_BYTES;
	bool is_own = is_on_main_stack || (depth <= NEAR_THREAD_TOP_BYTES && task->pid != task->tgid);
	u64 goroutine = is_on_main_stack ? 0 : goroutine_top(goroutine_register(task), sp);
	// Without the pages, calls on a fiber are still counted and timed, but may not be nested.
	bool has_pages = !is_own && !goroutine &&
			 bpf_ringbuf_query(buffer, RINGBUF_WAITING_BYTES) < config.hits_bytes / 2;
	struct hit_record *record;
	if (has_pages) {
		record = bpf_ringbuf_reserve(buffer, sizeof(*record) + HIT_STACK_PAGES * PAGE_SIZE, 0);
		if (record)
			record->pages = copy_innermost_pages((u8 *)(record + 1), sp);
	} else {
		record = bpf_ringbuf_reserve(buffer, sizeof(*record), 0);
		if (record)
			record->pages = 0;
	}
	if (!record) {
		__sync_fetch_and_add(&source->lost_hits, 1);
		return count_rare_loss(LOST_HITS);
	}
	record->lost = source->lost_hits;
	record->header = (struct header){ time, sizeof(*record), HIT, is_own ? HIT_ON_THREAD_STACK : 0 };
	record->task = task_key(task);
	read_user_registers(task, record->registers);
	record->registers[INSTRUCTION_POINTER] = address;
	record->status_flags = status_flags(task);
	bpf_probe_read_user(&record->word_at_sp, sizeof(u64), sp);
	record->thread_top = depth <= MAX_STACK_BYTES ? sp + depth : 0;
	record->goroutine_top = goroutine;
	bpf_ringbuf_submit(record, RINGBUF_NO_WAKEUP);
}

// Whether `callback` is the function to which the kernel offers each trap for uprobes. It is looked
// up by its name only until it has been found.
INLINE bool is_uprobe_notifier(u64 callback)
{
	static const char format[] = "%ps", wanted[] = "arch_uprobe_exception_notify";
	struct hit_source *source = the_hit_source();
	if (!source)
		return 0;
	if (!source->notifier) {
		char name[sizeof(wanted) + 3] = {};
		bpf_snprintf(name, sizeof(name), format, &callback, sizeof(callback));
		if (!bpf_strncmp(name, sizeof(name), wanted))
			source->notifier = callback;
	}
	return callback == source->notifier;
}

// Samples the anonymous and shared memory that a process touches, and reports what it gives back.
//
// No single event of the kernel tells all. The tracepoint `rss_stat` says that a process's count of pages has
// changed. If the change comes from a system call, the call's arguments give the range. If it comes from a
// fault, a tracepoint at the fault's start has given the address. Where the kernel lacks that, or counts pages
// by thread, a perf event at the fault's end takes the sample, at several times the cost.
#pragma once
#include "stacks.h"
#include "thinning.h"

// The pages in this file are the kernel's own.
#define HOST_PAGE_SIZE (1ull << HOST_PAGE_SHIFT)
// One page in so many bytes is sampled, or fewer at a site that faults often.
#define GROWTH_PERIOD_BYTES (128ull << 10)
#define GROWTH_PERIOD_PAGES (GROWTH_PERIOD_BYTES >> HOST_PAGE_SHIFT)
// A huge page stands for one page of a page table's entries.
#define HUGE_PAGES (HOST_PAGE_SIZE / sizeof(u64))
// The kernel adds a pending count to the total once it has reached this, or more on a large host.
#define MIN_BATCH_PAGES 32
// A smaller change than this is no huge page.
#define NEARLY_HUGE_PAGES (HUGE_PAGES - 64)

// What is remembered of a process. One that shares its slot with another loses the size of a few faults.
struct growth_slot {
	u64 owner;
	// The anonymous and shared pages that its totals had at the last look.
	long long counted;
	u64 highest_break;
	// The address that the kernel has last chosen for one of its mappings.
	u64 last_area;
};
#define GROWTH_SLOTS 8192
struct map growth_slots SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct growth_slot), GROWTH_SLOTS };

#define PENDING_SLOTS 64
struct cpu_growth {
	// The thread whose current fault has added pages, and their number.
	u64 faulting_task;
	u64 faulted_pages;
	// How many pages system calls have populated.
	u64 populated_pages;
	// The distance of the kernel's per-CPU data on this CPU from its pointers to them.
	u64 percpu_offset;
	// The last pending count of a process on this CPU. Before Linux 6.2 it is that of a thread.
	struct pending_count {
		u64 owner;
		long long pages;
		// Where the kernel keeps it, or 0.
		u64 address;
	} pending[PENDING_SLOTS];
};
struct map cpu_growths SEC("maps") = { MAP_PERCPU_ARRAY, sizeof(u32), sizeof(struct cpu_growth), 1 };

// The address of a thread's current fault. Each fills a cache line, since threads fault at the same time.
struct fault_slot {
	u64 thread;
	u64 address;
	u64 padding[6];
};
#define FAULT_SLOTS 4096
struct map fault_slots SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct fault_slot), FAULT_SLOTS };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct bpf_array {
	char value[1];
};
struct vm_unmapped_area_info {
	unsigned long length;
};
#pragma clang attribute pop

INLINE struct cpu_growth *own_growth(void)
{
	u32 index = 0;
	return bpf_map_lookup_elem(&cpu_growths, &index);
}

INLINE struct fault_slot *fault_slot(struct task_struct *task)
{
	u32 index = (u32)task->pid % FAULT_SLOTS;
	return bpf_map_lookup_elem(&fault_slots, &index);
}

INLINE void note_fault_address(struct task_struct *task, u64 address)
{
	struct fault_slot *slot = fault_slot(task);
	if (slot) {
		slot->thread = task->pid;
		slot->address = address;
	}
}

INLINE long long counted_growth(struct mm_struct *mm)
{
	return COUNTED_PAGES(mm, ANONYMOUS_PAGES) + COUNTED_PAGES(mm, SHARED_PAGES);
}

// It differs after a fork and after an exec.
INLINE u64 memory_key(struct task_struct *task)
{
	return bytes_between(&config, task->mm) + task->mm->start_stack + task->tgid;
}

INLINE struct growth_slot *growth_slot(struct task_struct *task)
{
	u32 index = (u32)task->tgid % GROWTH_SLOTS;
	struct growth_slot *slot = bpf_map_lookup_elem(&growth_slots, &index);
	if (slot && slot->owner != memory_key(task))
		*slot = (struct growth_slot){ memory_key(task), counted_growth(task->mm) };
	return slot;
}

INLINE struct pending_count *pending_count(struct cpu_growth *cpu, u64 owner)
{
	struct pending_count *last = &cpu->pending[LIMITED(scramble(owner) % PENDING_SLOTS, PENDING_SLOTS - 1)];
	if (last->owner != owner)
		*last = (struct pending_count){ owner };
	return last;
}

INLINE u64 pending_count_address(struct cpu_growth *cpu, struct mm_struct___by_cpu *mm, int member)
{
	if (!cpu->percpu_offset) {
		// A per-CPU map has a per-CPU pointer, and a lookup gives this CPU's address for it.
		struct bpf_array *map = (void *)kernel_address(&cpu_growths);
		u64 pointer;
		bpf_probe_read_kernel(&pointer, sizeof(pointer), &map->value);
		cpu->percpu_offset = kernel_address(cpu) - pointer;
	}
	return cpu->percpu_offset + (member == ANONYMOUS_PAGES ? (u64)READ_KERNEL(mm->rss_stat[ANONYMOUS_PAGES].counters) :
								 (u64)READ_KERNEL(mm->rss_stat[SHARED_PAGES].counters));
}

// By how many pages the count `member` of the current process has just changed.
INLINE long long changed_pages(struct task_struct *task, struct cpu_growth *cpu, struct growth_slot *slot, int member)
{
	long long before = 0;
	if (COUNTS_BY_CPU) {
		struct pending_count *last = pending_count(cpu, memory_key(task) + member);
		bool is_known = last->address;
		if (!is_known)
			last->address = pending_count_address(cpu, (void *)task->mm, member);
		int pending;
		bpf_probe_read_kernel(&pending, sizeof(pending), (void *)last->address);
		before = last->pages;
		last->pages = pending;
		if (pending)
			return is_known ? pending - before : 1;
	}
	long long counted = counted_growth(task->mm);
	long long pages = counted - __sync_lock_test_and_set(&slot->counted, counted) - before;
	// One page has completed the batch. Anything more is another CPU's batch.
	return before >= MIN_BATCH_PAGES - 1 && pages > 0 && pages < NEARLY_HUGE_PAGES ? 1 : pages;
}

// Before Linux 6.2, a fault on a small page shows only in its thread's pending count.
INLINE bool thread_has_added_page(struct cpu_growth *cpu, struct task_struct *task)
{
	struct task_struct___by_thread *thread = (void *)task;
	if (!HAS_FIELD(thread->rss_stat.count[0]))
		return 0;
	struct pending_count *last = pending_count(cpu, task_key(task));
	long long before = last->pages;
	last->pages = thread->rss_stat.count[ANONYMOUS_PAGES] + thread->rss_stat.count[SHARED_PAGES];
	return last->pages != before && last->pages > 0;
}

// Takes the first step in choosing among `pages` aligned pages from number `first` on. The choice goes by that
// number, so a page that faults again replaces its own earlier sample.
INLINE bool may_sample(u64 first, u64 pages)
{
	// Nearly all faults are of one page, and division by a constant is quicker.
	if (pages == 1)
		return is_chosen(first, GROWTH_PERIOD_PAGES, 1);
	return pages >= GROWTH_PERIOD_PAGES || is_chosen(first / pages, GROWTH_PERIOD_PAGES / pages, 1);
}

// Takes the second step, and sets the CPU's quantity if the pages are sampled.
INLINE bool sample_pages(struct writer *writer, u64 first, u64 pages)
{
	u64 units = pages > GROWTH_PERIOD_PAGES ? pages / GROWTH_PERIOD_PAGES : 1;
	u64 weight = (u64)thin(MINOR_FAULT, first / GROWTH_PERIOD_PAGES, units) * GROWTH_PERIOD_BYTES;
	writer->quantity = (struct quantity){ weight, first * HOST_PAGE_SIZE, pages * HOST_PAGE_SIZE };
	struct task_struct *task = bpf_get_current_task_btf();
	struct growth_slot *slot = weight ? growth_slot(task) : 0;
	if (slot && task->mm->brk > slot->highest_break)
		slot->highest_break = task->mm->brk;
	return weight;
}

// A fault maps a power of two of pages, so any other number is a little off.
INLINE u64 nearest_folio(u64 pages)
{
	return pages == 1 ? 1 : pages >= NEARLY_HUGE_PAGES ? HUGE_PAGES : 1ull << (bit_length(pages + pages / 3) - 1);
}

// Sends the CPU's quantity as a change that needs no stack. The ring has to be claimed.
INLINE void send_memory_change(struct writer *writer, enum memory_change change)
{
	struct ring *ring = own_ring(STACK_RING);
	if (!ring || !ring_has_room(ring, sizeof(struct memory_record) + config.ring_bytes / 16))
		return count_rare_loss(LOST_MEMORY_EVENTS);
	struct memory_record *record = ring_next(ring);
	record->header = (struct header){ bpf_ktime_get_ns(), sizeof(*record), MEMORY_CHANGE, change };
	record->task = task_key(bpf_get_current_task_btf());
	record->quantity = writer->quantity;
	ring_publish(ring, sizeof(*record));
}

// Handles the end of a minor fault, with the ring claimed. Returns the kind of stack to send, or 0.
__attribute__((noinline)) int note_fault(u64 address)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct cpu_growth *cpu = own_growth();
	struct writer *writer = own_writer();
	if (!cpu || !writer || !has_user_context(task))
		return 0;
	if (config.samples_heap && read_heap_message(task, address, &writer->quantity)) {
		if (writer->quantity.weight)
			return ALLOCATION;
		if (stays_followed(task))
			send_memory_change(writer, HEAP_MESSAGE);
		return 0;
	}
	u64 pages = thread_has_added_page(cpu, task);
	if (cpu->faulting_task == task_key(task))
		pages = cpu->faulted_pages;
	cpu->faulting_task = 0;
	u64 first = address / HOST_PAGE_SIZE & -pages;
	return pages && may_sample(first, pages) && sample_pages(writer, first, pages) ? GROWTH : 0;
}

#define MAP_FIXED 0x10
#define MAP_LOCKED 0x2000
#define MAP_POPULATE 0x8000
#define VM_LOCKED 0x2000
#define VM_LOCKONFAULT 0x80000
// These are DONTNEED, REMOVE and DONTNEED_LOCKED, and then POPULATE_READ, POPULATE_WRITE and COLLAPSE.
#define RELEASING_ADVICE (1 << 4 | 1 << 9 | 1 << 24)
#define POPULATING_ADVICE (1 << 22 | 1 << 23 | 1 << 25)

INLINE bool is_advice(u64 advice, u32 set)
{
	return (u32)advice < 32 && set >> (advice & 31) & 1;
}

// The range whose pages the current system call gives back, if any. `is_falling` settles it for the calls
// that may also add pages.
INLINE struct range released_range(struct task_struct *task, struct growth_slot *slot, bool is_falling)
{
	struct system_call call = current_system_call(task);
	u64 start = call.arguments[0], size = call.arguments[1];
	if (call.number == SYSCALL_MUNMAP || (call.number == SYSCALL_MADVISE && is_advice(call.arguments[2], RELEASING_ADVICE)) ||
	    (call.number == SYSCALL_MMAP && (call.arguments[3] & MAP_FIXED) && is_falling))
		return (struct range){ start, size };
	if (call.number == SYSCALL_MREMAP && call.arguments[2] < size)
		return (struct range){ start + call.arguments[2], size - call.arguments[2] };
	if (call.number == SYSCALL_BRK && start < slot->highest_break)
		return (struct range){ start, is_falling ? slot->highest_break - start : 0 };
	return (struct range){};
}

// The range into which the current system call puts pages without faults, if any. Where only the process
// is known, it is the first page, which no call will release.
INLINE struct range populated_range(struct task_struct *task, struct growth_slot *slot)
{
	struct system_call call = current_system_call(task);
	u64 start = call.arguments[0], size = call.arguments[1];
	bool locks = task->mm->locked_vm;
	if (call.number == SYSCALL_MLOCK || call.number == SYSCALL_MLOCK2 || (call.number == SYSCALL_MPROTECT && locks) ||
	    (call.number == SYSCALL_MADVISE && is_advice(call.arguments[2], POPULATING_ADVICE)))
		return (struct range){ start, size };
	if (call.number == SYSCALL_MMAP && (locks || (call.arguments[3] & (MAP_POPULATE | MAP_LOCKED))))
		return (struct range){ call.arguments[3] & MAP_FIXED ? start : slot->last_area, size };
	if (call.number == SYSCALL_BRK && locks)
		return (struct range){ start - HOST_PAGE_SIZE, HOST_PAGE_SIZE };
	return (struct range){ 0, call.number == SYSCALL_MLOCKALL ? HOST_PAGE_SIZE : 0 };
}

INLINE void report_pages(enum memory_change change, struct range range, u64 new_address)
{
	struct writer *writer = claim_stacks();
	if (!writer)
		return count_rare_loss(LOST_MEMORY_EVENTS);
	writer->quantity = (struct quantity){ 0, range.start, range.size, new_address };
	send_memory_change(writer, change);
	leave(writer);
}

// Handles a change of the current process's count `member`. If it returns 1, it has claimed the ring, and
// the CPU's quantity needs a stack.
__attribute__((noinline)) int note_page_count(int member)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct cpu_growth *cpu = own_growth();
	struct growth_slot *slot = growth_slot(task);
	if (!cpu || !slot)
		return 0;
	long long pages = changed_pages(task, cpu, slot, member);
	bool is_in_call = current_system_call(task).number >= 0;
	struct range range = is_in_call ? populated_range(task, slot) : (struct range){};
	// Before Linux 6.2, any fault or call may add the pages that a populating call has left pending. Where all new
	// memory is populated, the next such call gets them, and what rounding has left over.
	if (!COUNTS_BY_CPU && pages > 0 && pages < NEARLY_HUGE_PAGES &&
	    (task->mm->def_flags & (VM_LOCKED | VM_LOCKONFAULT)) == VM_LOCKED)
		slot->counted -= pages - (range.size ? nearest_folio(pages) : 0);
	if (is_in_call) {
		struct range released = released_range(task, slot, pages <= 0 || !range.size);
		if (released.size && stays_followed(task))
			report_pages(PAGES_RELEASED, released, 0);
		if (released.size)
			return 0;
	}
	// Before Linux 6.2, a smaller change in a fault is a thread's pending count, whose pages have been seen.
	if (pages <= 0 || (!COUNTS_BY_CPU && !range.size && pages < NEARLY_HUGE_PAGES))
		return 0;
	pages = nearest_folio(pages);
	u64 page;
	if (range.size) {
		cpu->populated_pages += pages;
		page = cpu->populated_pages + HUGE_PAGES;
	} else if (config.traces_faults) {
		struct fault_slot *fault = fault_slot(task);
		if (!fault || fault->thread != task->pid)
			return 0;
		fault->thread = 0;
		page = fault->address / HOST_PAGE_SIZE;
	} else {
		cpu->faulting_task = task_key(task);
		cpu->faulted_pages = pages;
		return 0;
	}
	struct writer *writer = may_sample(page & -pages, pages) && stays_followed(task) ? claim_stacks() : 0;
	if (!writer)
		return 0;
	if (!sample_pages(writer, page & -pages, pages)) {
		leave(writer);
		return 0;
	}
	if (range.size) {
		// The page is somewhere in the range, so a random byte stands for it.
		writer->quantity.address = range.start + ((u64)bpf_get_prandom_u32() << 16 ^ bpf_get_prandom_u32()) % range.size;
		writer->quantity.size = 1;
	}
	return 1;
}

// Handles the kernel's choice of `address` for a mapping. It has looked for `length` bytes.
INLINE void note_area(struct task_struct *task, u64 address, u64 length)
{
	struct system_call call = current_system_call(task);
	struct growth_slot *slot = growth_slot(task);
	u64 wanted = call.number == SYSCALL_MREMAP ? call.arguments[2] : call.arguments[1], huge = HUGE_PAGES * HOST_PAGE_SIZE;
	// To make room for huge pages, the kernel looks for one more, and then aligns the address.
	if (length >= wanted + huge)
		address = (address + huge) & -huge;
	if (slot)
		slot->last_area = address;
	if (call.number == SYSCALL_MREMAP)
		report_pages(PAGES_MOVED, (struct range){ call.arguments[0], call.arguments[1] }, address);
}

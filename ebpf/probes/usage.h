// Reads the kernel's own counts of what a thread and its process have used.
#pragma once
#include "arch.h"

// These index a process's counts of resident pages.
#define FILE_PAGES 0
#define ANONYMOUS_PAGES 1
#define SHARED_PAGES 3

// The counts lag behind by what has not been added yet. From Linux 6.2 on each CPU keeps such a pending
// part, and before that each thread does.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct percpu_counter {
	long long count;
	int *counters;
};
struct mm_struct___by_cpu {
	struct percpu_counter rss_stat[4];
};
struct mm_struct___by_thread {
	struct {
		struct {
			long long counter;
		} count[4];
	} rss_stat;
};
struct task_struct___by_thread {
	struct {
		int count[4];
	} rss_stat;
};
#pragma clang attribute pop

#define COUNTS_BY_CPU HAS_FIELD(((struct mm_struct___by_cpu *)0)->rss_stat[0].counters)
#define COUNTS_BY_THREAD HAS_FIELD(((struct mm_struct___by_thread *)0)->rss_stat.count[0].counter)

// It is a macro because a relocation cannot hold a variable index. Linux 6.1's verifier refuses a direct
// read from an array of a typedef.
#define COUNTED_PAGES(mm, member)                                                            \
	(COUNTS_BY_CPU	  ? ((struct mm_struct___by_cpu *)(mm))->rss_stat[member].count :    \
	 COUNTS_BY_THREAD ? READ_KERNEL(((struct mm_struct___by_thread *)(mm))->rss_stat.count[member].counter) : 0)

INLINE void read_usage(struct usage *usage, struct task_struct *task)
{
	struct mm_struct *mm = task->mm;
	usage->cpu_ns = task->se.sum_exec_runtime;
	usage->faults = task->min_flt + task->maj_flt;
	usage->read = HAS_FIELD(task->ioac.read_bytes) ? task->ioac.read_bytes : 0;
	usage->written = HAS_FIELD(task->ioac.write_bytes) ? task->ioac.write_bytes : 0;
	long long pages = COUNTED_PAGES(mm, FILE_PAGES) + COUNTED_PAGES(mm, ANONYMOUS_PAGES) + COUNTED_PAGES(mm, SHARED_PAGES);
	usage->resident = (pages & ~(pages >> 63)) << HOST_PAGE_SHIFT;
	u64 peak = mm->hiwater_rss, earlier = task->signal->maxrss;
	usage->peak = (peak > earlier ? peak : earlier) << HOST_PAGE_SHIFT;
}

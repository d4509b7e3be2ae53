// What a walk of the page tables starts from. The architecture's `page_tables.h` does the walk.
#pragma once
#include "arch.h"

// Where the kernel maps all memory, or 0 until that is known.
struct map direct_map SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(u64), 1 };

INLINE u64 *direct_map_start(void)
{
	u32 index = 0;
	return bpf_map_lookup_elem(&direct_map, &index);
}

INLINE u64 page_table(struct task_struct *task)
{
	struct mm_struct *mm = READ_KERNEL(task->mm);
	return (u64)READ_KERNEL(mm->pgd);
}

// Reads pages that are in memory, but hidden.
//
// NUMA balancing takes away the access to a page, to learn who uses it next. So does every fork, on arm64
// CPUs that cannot note accesses themselves. A page that nobody uses stays hidden, as do the outer
// frames of a stack and an interpreter's names. A probe cannot take the fault that would restore the
// access, so it walks the page table and reads the kernel's own mapping.
#pragma once
#include "page_tables.h"

// A larger read of hidden pages fails. Only the line table of a very long function is larger.
#define MAX_HIDDEN_BYTES (2 * PAGE_SIZE)

struct hidden_copy {
	u64 done;
	u8 bytes[MAX_HIDDEN_BYTES + PAGE_SIZE];
};
// There is one for each CPU, which belongs to the probe that has claimed the ring for stacks. On a host that hides
// no pages, the loader leaves it at one that is not used.
struct map hidden_copies SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct hidden_copy), 1 };

INLINE struct hidden_copy *own_hidden_copy(void)
{
	u32 cpu = bpf_get_smp_processor_id();
	return bpf_map_lookup_elem(&hidden_copies, &cpu);
}

// Copies a range of the current task's memory to the CPU's copy. Returns whether all of it was readable
// or hidden. It is a global function so that the verifier goes through it once.
__attribute__((noinline)) int copy_with_hidden_pages(u64 address, u64 size)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct hidden_copy *copy = own_hidden_copy();
	u64 *start = direct_map_start(), table = page_table(task);
	if (!copy || !start || !*start || (address | (address + size)) >> POINTER_BITS)
		return 0;
	copy->done = 0;
#pragma nounroll
	for (u32 page = 0; page <= MAX_HIDDEN_BYTES / PAGE_SIZE && copy->done < size; page++) {
		// Read anew, so that the verifier has no count to follow.
		u64 done = *(volatile u64 *)&copy->done, at = address + done, part = PAGE_SIZE - at % PAGE_SIZE;
		part = part < size - done ? part : size - done;
		OPAQUE(part);
		OPAQUE(done);
		if (part > PAGE_SIZE || done > MAX_HIDDEN_BYTES)
			return 0;
		OPAQUE(done);
		copy->done += part;
		if (!bpf_probe_read_user(copy->bytes + done, part, at))
			continue;
		u64 from = translate_hidden(table, *start, at);
		if (!from || bpf_probe_read_kernel(copy->bytes + done, part, (void *)from))
			return 0;
		// The second walk shows that the page has not moved meanwhile, and become another process's.
		ORDER_LOADS();
		if (translate_hidden(table, *start, at) != from)
			return 0;
	}
	return copy->done == size;
}

// Reads the current task's memory as bpf_probe_read_user does, and hidden pages too. Copies of this function are a
// quarter of the code that the verifier has to check, so they are made only where it allows no further call.
#ifdef WALK_TAKES_A_CALL
INLINE
#else
static __attribute__((noinline))
#endif
long read_user(void *to, u64 size, u64 address)
{
	long error = bpf_probe_read_user(to, size, address);
	if (!config.has_hidden_pages || !error || !copy_with_hidden_pages(address, size))
		return error;
	struct hidden_copy *copy = own_hidden_copy();
	return copy ? bpf_probe_read_kernel(to, size, copy->bytes) : error;
}

// Walks x86-64's page tables.
#pragma once
#include "direct_map.h"

#define ENTRY_PRESENT 0x1
#define ENTRY_HUGE 0x80
#define ENTRY_HIDDEN 0x100
// Memory encryption uses the bits above these.
#define PHYSICAL_ADDRESS ((1ull << 46) - PAGE_SIZE)
#define TABLE_BITS 9
#define PAGE_BITS 12
// The kernel maps all memory from a multiple of this size on. Only with five levels of tables is that
// below LOWEST_WITH_FOUR_LEVELS.
#define DIRECT_MAP_UNIT (1ull << 30)
#define LOWEST_WITH_FOUR_LEVELS 0xffff800000000000ull

// Returns the kernel's address of the memory at `address`, or 0 unless its page is in the given `state`.
INLINE u64 translate(u64 table, u64 start, u64 address, u64 state)
{
	u32 shift = PAGE_BITS + TABLE_BITS * (table < LOWEST_WITH_FOUR_LEVELS ? 4 : 3);
#pragma nounroll
	for (u32 level = 0; level < 5; level++, shift -= TABLE_BITS) {
		u64 entry;
		bpf_probe_read_kernel(&entry, sizeof(entry), (u64 *)table + (address >> shift) % (1 << TABLE_BITS));
		if (shift == PAGE_BITS || (entry & ENTRY_HUGE)) {
			// An entry that is not present has its address inverted, against speculation.
			u64 within = (1ull << shift) - 1, page = entry & ENTRY_PRESENT ? entry : ~entry;
			u64 found = entry & ENTRY_PRESENT ?: entry & ENTRY_HIDDEN;
			return found == state ? start + (page & PHYSICAL_ADDRESS & ~within) + (address & within) : 0;
		}
		if (!(entry & ENTRY_PRESENT))
			return 0;
		table = start + (entry & PHYSICAL_ADDRESS);
	}
	return 0;
}

static long try_direct_map(u32 index, u64 *table)
{
	u64 start = (*table & ~(DIRECT_MAP_UNIT - 1)) - index * DIRECT_MAP_UNIT, *known = direct_map_start();
	if (!known || translate(*table, start, *table, ENTRY_PRESENT) != *table)
		return 0;
	*known = start;
	return 1;
}

// The direct map starts at a random address. It is the one with which a page table leads to itself.
INLINE void find_direct_map(struct task_struct *task)
{
	u64 *known = config.has_hidden_pages ? direct_map_start() : 0;
	u64 table = known && !*known ? page_table(task) : 0;
	if (table)
		bpf_loop(PHYSICAL_ADDRESS / DIRECT_MAP_UNIT + 1, try_direct_map, &table, 0);
}

INLINE u64 translate_hidden(u64 table, u64 start, u64 address)
{
	return translate(table, start, address, ENTRY_HIDDEN);
}

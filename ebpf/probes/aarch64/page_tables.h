// Walks arm64's page tables. The low bits of the direct map's start hold the shift of their top level.
#pragma once
#include "direct_map.h"

// The walk is a function of its own, which is the eighth and last call that the verifier allows.
#define WALK_TAKES_A_CALL

// The two low bits of an entry. At the last level, a valid table is a page.
#define ENTRY_KIND 3
#define ENTRY_BLOCK 1
#define ENTRY_INACCESSIBLE_PAGE 2
#define ENTRY_TABLE 3
#define ENTRY_FOR_USER 0x40
#define ENTRY_ACCESSED 0x400
#define PHYSICAL_ADDRESS ((1ull << 50) - PAGE_SIZE)
#define TABLE_BITS (HOST_PAGE_SHIFT - 3)
#define LEVEL_CHOICES 4
// The kernel maps all memory at a distance that is a multiple of this.
#define DIRECT_MAP_UNIT (512ull << 20)
// Two page tables of a process are no more than this many units apart, which is 64 TiB.
#define MAX_UNITS_APART (1 << 17)

// Returns the kernel's address of the memory at `address`, or 0 unless its page `is_hidden` or not, as asked.
// It is a global function so that the verifier goes through it once.
__attribute__((noinline)) u64 translate(u64 table, u64 layout, u64 address, bool is_hidden)
{
	u64 start = layout & -DIRECT_MAP_UNIT, shift = layout % 64, index = address >> shift;
#pragma nounroll
	for (u32 level = 0; level <= LEVEL_CHOICES; level++) {
		u64 entry, within = (1ull << shift) - 1;
		bpf_probe_read_kernel(&entry, sizeof(entry), (u64 *)table + index);
		u64 kind = entry & ENTRY_KIND, next = start + (entry & PHYSICAL_ADDRESS);
		bool is_last = shift <= HOST_PAGE_SHIFT;
		if (kind == (is_last ? ENTRY_TABLE : ENTRY_BLOCK)) {
			u64 wanted = is_hidden ? ENTRY_FOR_USER : ENTRY_FOR_USER | ENTRY_ACCESSED;
			return (entry & (ENTRY_FOR_USER | ENTRY_ACCESSED)) == wanted ? next + (address & within) : 0;
		}
		if (is_last)
			return is_hidden && kind == ENTRY_INACCESSIBLE_PAGE ? next + (address & within) : 0;
		if (kind != ENTRY_TABLE)
			return 0;
		table = next;
		shift -= TABLE_BITS;
		index = (address & within) >> shift;
	}
	return 0;
}

INLINE u64 translate_hidden(u64 table, u64 layout, u64 address)
{
	return translate(table, layout, address, 1);
}

// A word of the current task's memory, which the right layout leads to.
struct known_word {
	u64 table;
	u64 address;
	u64 value;
};

// Tries each number of levels, with the next table at each distance from the top one, the nearest first.
static long try_direct_map(u32 step, struct known_word *word)
{
	u64 shift = HOST_PAGE_SHIFT + TABLE_BITS * (1 + step % LEVEL_CHOICES), entry, found;
	u64 distance = step / LEVEL_CHOICES, units = distance % 2 ? ~(distance / 2) : distance / 2;
	u64 index = word->address >> shift, *known = direct_map_start();
	if (!known || shift > POINTER_BITS || index >> TABLE_BITS)
		return 0;
	bpf_probe_read_kernel(&entry, sizeof(entry), (u64 *)word->table + index);
	u64 start = (word->table & -DIRECT_MAP_UNIT) - (entry & PHYSICAL_ADDRESS & -DIRECT_MAP_UNIT) + units * DIRECT_MAP_UNIT;
	u64 place = (entry & ENTRY_KIND) == ENTRY_TABLE ? translate(word->table, start | shift, word->address, 0) : 0;
	if (!place || bpf_probe_read_kernel(&found, sizeof(found), (void *)place) || found != word->value)
		return 0;
	*known = start | shift;
	return 1;
}

// Neither the direct map's start nor the number of levels is told, so they are found with tracyd's own
// memory. The word is the first pointer on the stack of the thread that iterates, whose page is in use.
INLINE void find_direct_map(struct task_struct *task)
{
	struct task_struct *own = bpf_get_current_task_btf();
	u64 *known = direct_map_start();
	if (!known || *known || own->pid != task->pid)
		return;
	struct known_word word = { page_table(own), user_stack_pointer(own) };
#pragma nounroll
	for (u32 skipped = 0; skipped < 64; skipped++, word.address += sizeof(u64))
		if (!bpf_probe_read_user(&word.value, sizeof(word.value), word.address) && word.value >> 32 && ~word.value)
			break;
	if (word.value)
		bpf_loop(2 * MAX_UNITS_APART * LEVEL_CHOICES, try_direct_map, &word, 0);
}

// Chooses which waits get a stack. Each is kept with a chance of one in its weight, so that sums of
// weights are unbiased, and a rare wait keeps its stack beside frequent ones.
#pragma once
#include "thinning.h"

#define WINDOW_SHIFT 27 // about 134 ms
// A stack for every wait would flood the rings. In each window, this many waits of a thread at one
// depth get one, and then the chance halves whenever their count doubles.
#define FREE_WAITS 32
// The chance also halves for each 2^this stacks that a CPU has kept in the window.
#define CPU_WAITS_SHIFT 8
// The chance never falls below 1 in 2^this, which bounds the weight of one stack.
#define MAX_WEIGHT_SHIFT 20
#define WAIT_COUNTERS 4096

// Waits are counted by thread and stack depth, which tells most call sites apart. Those that share
// a counter only lose their stacks sooner.
struct map wait_counters SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct window_counter), WAIT_COUNTERS };

// How many waits this one stands for, or 0 if it goes without a stack.
INLINE u32 wait_weight(struct ring *ring, struct task_struct *task, u64 time)
{
	u32 index = (task->pid * 31ull + user_stack_pointer(task) / 16) % WAIT_COUNTERS;
	struct window_counter *own = bpf_map_lookup_elem(&wait_counters, &index);
	struct window_counter *kept = (struct window_counter *)&ring->waits_kept;
	if (!own)
		return 0;
	u32 count = count_in_window(own, time >> WINDOW_SHIFT);
	own->count = count + 1;
	u32 shift = bit_length(count / FREE_WAITS) + (count_in_window(kept, time >> WINDOW_SHIFT) >> CPU_WAITS_SHIFT);
	u32 weight = 1u << (shift < MAX_WEIGHT_SHIFT ? shift : MAX_WEIGHT_SHIFT);
	if (scramble(time + count) & (weight - 1))
		return 0;
	kept->count++;
	// When the daemon falls behind, wait stacks go first and leave the room to samples.
	if (!ring_has_room(ring, config.ring_bytes / 4 * 3)) {
		ring->lost[LOST_WAIT_STACKS]++;
		return 0;
	}
	return weight;
}

// Chooses which waits get a stack. Each is kept with a chance of one in its weight, so that sums of
// weights are unbiased, and a rare wait keeps its stack beside frequent ones.
#pragma once
#include "rings.h"

#define WINDOW_SHIFT 27 // about 134 ms
// A stack for every wait would flood the rings. In each window, this many waits of a thread at one
// depth get one, and then the chance halves whenever their count doubles.
#define FREE_WAITS 32
// The chance also halves for each 2^this stacks that a CPU has kept in the window.
#define CPU_WAITS_SHIFT 8
// The chance never falls below 1 in 2^this, which bounds the weight of one stack.
#define MAX_WEIGHT_SHIFT 20
#define WAIT_COUNTERS 4096

struct wait_counter {
	u32 window;
	u32 count;
};

// Waits are counted by thread and stack depth, which tells most call sites apart. Those that share
// a counter only lose their stacks sooner.
struct map wait_counters SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct wait_counter), WAIT_COUNTERS };

INLINE u32 count_in_window(struct wait_counter *counter, u64 time)
{
	u32 window = time >> WINDOW_SHIFT;
	if (counter->window != window)
		*counter = (struct wait_counter){ window, 0 };
	return counter->count;
}

INLINE u32 bit_length(u32 value)
{
	u32 length = 0;
#pragma unroll
	for (u32 step = 16; step; step /= 2) {
		// This avoids branches, of which the verifier would follow every combination.
		u32 shift = (-(u64)(value >> step) >> 63) * step;
		value >>= shift;
		length += shift;
	}
	return length + value;
}

// Hashes a time in nanoseconds. That is random enough, and quicker than a call into the kernel.
INLINE u32 scramble(u64 value)
{
	value *= 0x9e3779b97f4a7c15ull;
	return (value ^ value >> 32) * 0x9e3779b97f4a7c15ull >> 32;
}

// How many waits this one stands for, or 0 if it goes without a stack.
INLINE u32 wait_weight(struct ring *ring, struct task_struct *task, u64 time)
{
	u32 index = (task->pid * 31ull + user_stack_pointer(task) / 16) % WAIT_COUNTERS;
	struct wait_counter *own = bpf_map_lookup_elem(&wait_counters, &index);
	struct wait_counter *kept = (struct wait_counter *)&ring->waits_kept;
	if (!own)
		return 0;
	u32 count = count_in_window(own, time);
	own->count = count + 1;
	u32 shift = bit_length(count / FREE_WAITS) + (count_in_window(kept, time) >> CPU_WAITS_SHIFT);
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

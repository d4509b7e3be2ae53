// Lowers the chance of a stack where something happens often. A kept stack weighs the inverse of its chance.
#pragma once
#include "rings.h"

struct window_counter {
	u32 window;
	u32 count;
};

INLINE u32 count_in_window(struct window_counter *counter, u32 window)
{
	if (counter->window != window)
		*counter = (struct window_counter){ window, 0 };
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

// Hashes a number. For a time in nanoseconds that is random enough, and quicker than a call into the kernel.
INLINE u32 scramble(u64 value)
{
	value *= 0x9e3779b97f4a7c15ull;
	return (value ^ value >> 32) * 0x9e3779b97f4a7c15ull >> 32;
}

// Chooses one of each `period` successive numbers, at a random place. Totals are then nearly exact, and no
// loop falls in step with the choice.
INLINE bool is_chosen(u64 number, u64 period, u64 salt)
{
	return number % period == scramble(number / period + (period << 44) + (salt << 32) + audience.sampling_seed) % period;
}

// Once a ring is fuller than this, each further sixteenth halves the share of the timers' ticks that get a stack.
#define LAST_WHOLE_SIXTEENTH 4
#define MAX_STRIDE_SHIFT 6
// A stride is given up after this long, so that a CPU which has since been idle gets the full rate at once.
#define MAX_STRIDE_NS 1000000000

// Decides whether this tick gets a stack, and makes the CPU's quantity the number of ticks that it stands for. The
// stride changes only between two strides, so that the weights add up to the ticks. The ring has to be claimed.
__attribute__((noinline)) int keeps_tick(u64 time)
{
	struct ring *ring = own_ring(STACK_RING);
	struct writer *writer = own_writer();
	if (!ring || !writer)
		return 0;
	if (!writer->ticks_left || time - writer->stride_start > MAX_STRIDE_NS) {
		writer->stride_start = time;
		u64 used = used_sixteenths(ring), shift = used > LAST_WHOLE_SIXTEENTH ? used - LAST_WHOLE_SIXTEENTH : 0;
		writer->ticks_left = writer->stride = 1 << (shift < MAX_STRIDE_SHIFT ? shift : MAX_STRIDE_SHIFT);
		writer->chosen_tick = shift ? bpf_get_prandom_u32() & (writer->stride - 1) : 0;
	}
	writer->quantity.weight = writer->stride;
	return --writer->ticks_left == writer->chosen_tick;
}

#define SITE_WINDOW_SHIFT 30 // about 1.07 s
// In each window, this many occurrences at one site are all kept. The chance then halves whenever their
// count doubles, and whenever the CPU has kept 2^CPU_SAMPLES_SHIFT more.
#define FREE_OCCURRENCES 512
#define CPU_SAMPLES_SHIFT 10
#define MAX_SITE_SHIFT 20
#define SITE_COUNTERS 4096

// A site is a source of samples and a stack pointer. Those that share a counter are only thinned sooner.
struct map site_counters SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct window_counter), SITE_COUNTERS };
// How many samples of each source a CPU has kept.
struct map kept_samples SEC("maps") = { MAP_PERCPU_ARRAY, sizeof(u32), sizeof(struct window_counter), SOURCES };

// Counts an occurrence at the current thread's site. Returns how many it stands for, or 0 if it is passed
// over. The choice goes by `number`, or by the site's own count if that is 0. `count` successive numbers
// occur at once, which is a power of two.
__attribute__((noinline)) u32 thin(u32 source, u64 number, u32 count)
{
	u32 window = bpf_ktime_get_ns() >> SITE_WINDOW_SHIFT;
	u32 index = scramble(user_stack_pointer(bpf_get_current_task_btf()) + source) % SITE_COUNTERS;
	struct window_counter *site = bpf_map_lookup_elem(&site_counters, &index);
	struct window_counter *kept = bpf_map_lookup_elem(&kept_samples, &source);
	if (!site || !kept)
		return 0;
	u32 earlier = count_in_window(site, window);
	site->count = earlier + 1;
	u32 shift = bit_length(earlier / FREE_OCCURRENCES) + (count_in_window(kept, window) >> CPU_SAMPLES_SHIFT);
	u32 period = 1u << (shift < MAX_SITE_SHIFT ? shift : MAX_SITE_SHIFT);
	if (period > count && !is_chosen(number ? number / count : earlier, period / count, number ? 0 : index + window))
		return 0;
	kept->count++;
	return period > count ? period : count;
}

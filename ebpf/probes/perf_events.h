// Chooses which occurrences of the user's perf events get a stack.
#pragma once
#include "thinning.h"

// How often each event has occurred on a CPU, in the session's processes.
struct map occurrences SEC("maps") = { MAP_PERCPU_ARRAY, sizeof(u32), sizeof(u64), SOURCES };

// Sets the CPU's quantity. Returns PERF_EVENT, or 0 if this occurrence is passed over. `counted` is the
// period that has just ended, if the kernel counts the event.
__attribute__((noinline)) int note_perf_event(u64 cookie, u64 counted)
{
	u32 source = cookie & COOKIE_SOURCE;
	u64 period = cookie >> COOKIE_PERIOD_SHIFT, weight = counted;
	u64 *count = bpf_map_lookup_elem(&occurrences, &source);
	struct writer *writer = own_writer();
	if (!count || !writer)
		return 0;
	if (!(cookie & COOKIE_COUNTED))
		weight = !period ? thin(source, 0, 1) : is_chosen(++*count, period, bpf_get_smp_processor_id()) ? period : 0;
	writer->quantity = (struct quantity){ .weight = weight, .detail = source - FIRST_PERF_EVENT };
	return weight ? PERF_EVENT : 0;
}

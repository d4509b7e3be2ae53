// Each CPU has one ring for stacks and one for scheduling. The daemon polls them, so they cost no
// wake-up. The ring for scheduling needs no lock, since its writers run with interrupts off. The
// exception is `sched_waking` for a task that wakes itself. Only that same probe can interrupt it there,
// and the kernel skips a `tp_btf` probe that is already running on the CPU: other kinds lack that guard.
// The ring for stacks has writers in every context, so each claims it first.
// `tests/models/ring.pml` checks how a writer and the reader order their accesses.
// A record never wraps: it runs on into spare room, and as much of the ring's start is skipped.
#pragma once
#include "arch.h"

enum ring_kind { STACK_RING, SCHED_RING, RINGS_PER_CPU };
enum loss {
	LOST_SAMPLES,
	LOST_SWITCHES,
	LOST_LIFECYCLE,
	LOST_LAST_STACKS,
	LOST_WAIT_STACKS,
	LOST_HITS,
	LOST_MEMORY_EVENTS,
	LOST_PERF_EVENTS,
	LOSS_KINDS
};

struct ring {
	u64 head;
	u64 lost[LOSS_KINDS];
	u64 waits_kept;
	u64 writer_padding[6];
	u64 tail;
	u64 reader_padding[7];
	u8 data[];
};

// The loader sets the sizes of both maps.
struct map rings SEC("maps") = { MAP_ARRAY, sizeof(u32), 0, 0, MAP_MMAPABLE };
// All CPUs share this buffer for starts, execs and exits, which any context may write.
struct map events SEC("maps") = { MAP_RINGBUF };
// Crashes have a buffer to themselves, so that no flood of samples displaces one.
struct map last_stacks SEC("maps") = { MAP_RINGBUF };

INLINE struct ring *own_ring(enum ring_kind kind)
{
	u32 index = bpf_get_smp_processor_id() * RINGS_PER_CPU + kind;
	struct map *all = of_session(&rings);
	return all ? bpf_map_lookup_elem(all, &index) : 0;
}

// The probe that has claimed a CPU's ring for stacks, and with it the CPU's buffers for copying them.
struct writer {
	u64 claims;
	// What the next stack stands for.
	struct quantity quantity;
	// One of `stride` ticks of the timers gets a stack. `ticks_left` counts down, and meets `chosen_tick`.
	u32 stride;
	u32 ticks_left;
	u32 chosen_tick;
	u64 stride_start;
};
struct map writers SEC("maps") = { MAP_PERCPU_ARRAY, sizeof(u32), sizeof(struct writer), 1 };

INLINE struct writer *own_writer(void)
{
	u32 index = 0;
	return bpf_map_lookup_elem(&writers, &index);
}

// Only probes on the same CPU compete, and each ends before the one that it has interrupted goes on.
INLINE void enter(struct writer *writer)
{
	writer->claims++;
	asm volatile("" ::: "memory");
}

INLINE void leave(struct writer *writer)
{
	asm volatile("" ::: "memory");
	writer->claims--;
}

// Returns 0 if this probe has interrupted another writer. Otherwise the caller has to `leave`.
INLINE struct writer *claim_stacks(void)
{
	struct writer *writer = own_writer();
	if (!writer || writer->claims)
		return 0;
	enter(writer);
	return writer;
}

INLINE bool ring_has_room(struct ring *ring, u64 size)
{
	return ring->head + size - LOAD_ACQUIRE(ring->tail) <= config.ring_bytes;
}

INLINE u64 used_sixteenths(struct ring *ring)
{
	return (ring->head - LOAD_ACQUIRE(ring->tail)) * 16 / config.ring_bytes;
}

INLINE void *ring_next(struct ring *ring)
{
	return ring->data + (ring->head & (config.ring_bytes - 1));
}

INLINE void ring_publish(struct ring *ring, u64 size)
{
	STORE_RELEASE(ring->head, ring->head + size);
}

INLINE void count_rare_loss(enum loss kind)
{
	struct ring *ring = own_ring(SCHED_RING);
	if (ring)
		__sync_fetch_and_add(&ring->lost[kind], 1);
}

// A session's reader polls. A crash monitor sleeps until something is urgent, or much is waiting.
INLINE void send_event(struct header *header, u64 size, bool is_urgent)
{
	struct map *buffer = of_session(&events);
	if (!buffer)
		return;
	bool wakes = config.wakes_reader &&
		     (is_urgent || bpf_ringbuf_query(buffer, RINGBUF_WAITING_BYTES) > config.events_bytes / 4);
	if (bpf_ringbuf_output(buffer, header, size, wakes ? RINGBUF_FORCE_WAKEUP : RINGBUF_NO_WAKEUP))
		count_rare_loss(LOST_LIFECYCLE);
}

// Each CPU has one ring for stacks and one for scheduling. The daemon polls them, so they cost no
// wake-up. They need no lock, since their writers run with interrupts off. The exception is
// `sched_waking` for a task that wakes itself. Only that same probe can interrupt it there, and the
// kernel skips a `tp_btf` probe that is already running on the CPU: other kinds lack that guard.
// A record never wraps: it runs on into spare room, and as much of the ring's start is skipped.
#pragma once
#include "x86_64.h"

enum ring_kind { STACK_RING, SCHED_RING, RINGS_PER_CPU };
enum loss { LOST_SAMPLES, LOST_SWITCHES, LOST_LIFECYCLE, LOST_LAST_STACKS, LOST_WAIT_STACKS, LOST_HITS, LOSS_KINDS };

struct ring {
	u64 head;
	u64 lost[LOSS_KINDS];
	u64 waits_kept;
	u64 tail;
	u64 reader_padding[7];
	u8 data[];
};

// The loader sets the sizes of both maps.
struct map rings SEC("maps") = { MAP_ARRAY, sizeof(u32), 0, 0, MAP_MMAPABLE };
// All CPUs share this buffer for starts, execs and exits, which any context may write.
struct map events SEC("maps") = { MAP_RINGBUF };

INLINE struct ring *own_ring(enum ring_kind kind)
{
	u32 index = bpf_get_smp_processor_id() * RINGS_PER_CPU + kind;
	return bpf_map_lookup_elem(&rings, &index);
}

INLINE bool ring_has_room(struct ring *ring, u64 size)
{
	return ring->head + size - LOAD_ACQUIRE(ring->tail) <= config.ring_bytes;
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
	bool wakes = config.wakes_reader &&
		     (is_urgent || bpf_ringbuf_query(&events, RINGBUF_WAITING_BYTES) > config.events_bytes / 4);
	if (bpf_ringbuf_output(&events, header, size, wakes ? RINGBUF_FORCE_WAKEUP : RINGBUF_NO_WAKEUP))
		count_rare_loss(LOST_LIFECYCLE);
}

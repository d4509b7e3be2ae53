// Decides how much is recorded of the tasks outside the session. While a followed thread waits for
// a CPU, every switch there is. At other times a CPU is only recorded as busy or idle.
#pragma once
#include "rings.h"
#include "tasks.h"

// What the records say that a CPU runs.
enum occupant { NOBODY, NAMED_TASK, OTHER_TASKS };

// The state of one CPU. It fills a cache line, so that no two CPUs share one.
struct cpu_state {
	// A bit for each followed thread in this CPU's queue, by its id. Unlike a count, this cannot
	// drift. Where a shared bit is cleared early, the rest of a wait is charged to other programs
	// as a whole.
	u64 waiting;
	// While `waiting` is not 0, the CPU has not switched since this time.
	u64 unchanged_since;
	u32 occupant;
	// The timer has fired since the CPU was last idle.
	u32 was_busy;
	// The user's registers at the last breakpoint on this CPU.
	u64 trap_ip;
	u64 trap_sp;
	u64 padding[3];
};

// The loader sets the number of CPUs.
struct map cpus SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct cpu_state) };

INLINE struct cpu_state *cpu_state(u32 cpu)
{
	return bpf_map_lookup_elem(&cpus, &cpu);
}

INLINE u64 waiting_bit(struct task_struct *task)
{
	return 1ull << (task->pid & 63);
}

INLINE void mark_waiting(struct cpu_state *cpu, struct task_struct *task, u64 time)
{
	if (!cpu)
		return;
	if (!cpu->waiting)
		cpu->unchanged_since = time;
	__sync_fetch_and_or(&cpu->waiting, waiting_bit(task));
}

// Returns whether the task was marked as waiting.
INLINE bool unmark_waiting(struct cpu_state *cpu, struct task_struct *task)
{
	if (!cpu || !(cpu->waiting & waiting_bit(task)))
		return 0;
	__sync_fetch_and_and(&cpu->waiting, ~waiting_bit(task));
	return 1;
}

// Returns whether the ring had room. It leaves enough for `lose_switch`.
INLINE bool send_sched(struct ring *ring, struct header header, u64 first, u64 second,
		       struct task_struct *foreign)
{
	if (!ring_has_room(ring, sizeof(struct sched_record) + sizeof(struct header)))
		return 0;
	struct sched_record *record = ring_next(ring);
	header.size = __builtin_offsetof(struct sched_record, foreign);
	if (foreign) {
		describe_foreign_task(&record->foreign, foreign);
		header.size = sizeof(*record);
		header.flags |= SCHED_FOREIGN;
	}
	record->header = header;
	record->first = first;
	record->second = second;
	ring_publish(ring, header.size);
	return 1;
}

// Marks where the CPU's switches begin to be missing, so that no run is taken to last through that.
INLINE void lose_switch(struct ring *ring, u64 time)
{
	ring->lost[LOST_SWITCHES]++;
	if (ring_has_room(ring, sizeof(struct header))) {
		*(struct header *)ring_next(ring) = (struct header){ time, sizeof(struct header), SWITCH_GAP, 0 };
		ring_publish(ring, sizeof(struct header));
	}
}

// Tasks outside the session may fill only half of a ring, so that followed ones keep room. Past
// that, they are not told apart.
INLINE bool has_room_for_others(struct ring *ring)
{
	return ring_has_room(ring, config.ring_bytes / 2);
}

// Names the foreign task that had the CPU when a followed thread began to wait for it.
INLINE void name_occupant(struct ring *ring, struct cpu_state *cpu, struct task_struct *task, u64 time)
{
	if (cpu->waiting && cpu->occupant != NAMED_TASK && task->pid && has_room_for_others(ring)) {
		send_sched(ring, (struct header){ time, 0, FOUND_RUNNING }, task_key(task), cpu->unchanged_since, task);
		cpu->occupant = NAMED_TASK;
	}
}

// The timer has interrupted a foreign task. To record each start from idle would cost every task
// on the host, so a CPU counts as busy once it has stayed so from one tick to the next.
INLINE void note_foreign_tick(struct ring *ring, struct task_struct *task)
{
	struct cpu_state *cpu = cpu_state(bpf_get_smp_processor_id());
	if (!cpu || !task->pid)
		return;
	u64 time = bpf_ktime_get_ns();
	name_occupant(ring, cpu, task, time);
	if (cpu->was_busy && cpu->occupant == NOBODY && has_room_for_others(ring)) {
		send_sched(ring, (struct header){ time, 0, SWITCH, SCHED_TO_OTHERS }, 0, 0, 0);
		cpu->occupant = OTHER_TASKS;
	}
	cpu->was_busy = 1;
}

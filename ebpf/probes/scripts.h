// Reads the current thread's script frames, with the readers of `symbolize/src/scripts`.
#pragma once
#include "arch.h"
#include "hidden_pages.h"
#include "tasks.h"

// The verifier goes through a global function once, and not for each call.
#define GLOBAL __attribute__((noinline))
#define read_memory(reader, to, size, address) read_user(to, size, address)
#include "search.h"

// There is one for each CPU, which belongs to the probe that has claimed the ring for stacks. The loader sets
// their number.
struct map script_readers SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct reader) };

// The daemon writes here which languages a process's files can run, as `pid << 32 | languages`. Any
// other process is searched for all of them. `src/scripts/languages.rs` mirrors this.
#define LANGUAGE_SLOTS 8192
struct map languages SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(u64), LANGUAGE_SLOTS, MAP_MMAPABLE };

INLINE u64 *language_slot(u32 pid)
{
	u32 index = pid % LANGUAGE_SLOTS;
	struct map *table = of_session(&languages);
	u64 *slot = table ? bpf_map_lookup_elem(table, &index) : 0;
	return slot && *slot >> 32 == pid ? slot : 0;
}

// The process with this id runs a new program.
INLINE void forget_languages(u32 pid)
{
	u64 *slot = language_slot(pid);
	if (slot)
		*slot = 0;
}

// This is not a language of the readers. It says that the process may have goroutines.
#define GO 8

INLINE u64 languages_of(struct task_struct *task)
{
	u64 *slot = language_slot(visible_id(task->group_leader));
	return slot ? *slot : ~0ull;
}

INLINE struct reader *own_reader(void)
{
	u32 cpu = bpf_get_smp_processor_id();
	return bpf_map_lookup_elem(&script_readers, &cpu);
}

static long step_of_reader(u32 index, struct reader **reader)
{
	return take_step(*reader);
}

// Fills the CPU's reader, and returns the size of its output, or -1 if the process runs no scripts.
// A thread that `is_waiting` may be waiting for a lock.
GLOBAL int read_scripts(u64 start, u64 end, bool is_waiting)
{
	struct task_struct *task = bpf_get_current_task_btf();
	u64 languages = languages_of(task) & ALL_LANGUAGES;
	struct reader *reader = languages ? own_reader() : 0;
	if (!reader || start >= end || read_user_registers(task, reader->thread.registers))
		return -1;
	reader->thread.stack_start = start;
	reader->thread.stack_end = end;
	reader->thread.thread_pointer = own_thread_pointer();
	reader->thread.futex = is_waiting ? awaited_futex(task) : 0;
	reader->thread.languages = languages;
	begin_reading(reader);
	bpf_loop(MAX_STEPS, step_of_reader, &reader, 0);
	return end_reading(reader);
}

// Which tasks belong to the session, and how they are named outside the kernel.
#pragma once
#include "usage.h"

// The kernel clears a map entry by entry, so a bitmap has few and large ones. `src/members.rs` mirrors this.
#define BITS_PER_ENTRY 4096
// One bit per process id. Every fork writes its child's bit, so a reused id inherits nothing,
// unless the kernel skips that probe. The daemon counts such skips.
struct map followed SEC("maps") = { MAP_ARRAY, sizeof(u32), BITS_PER_ENTRY / 8, PID_LIMIT / BITS_PER_ENTRY, 0 };
// The same bits, by the ids of tracyd's pid namespace, which perf's records have. The service's
// sideband router reads them.
struct map members SEC("maps") = { MAP_ARRAY, sizeof(u32), BITS_PER_ENTRY / 8, PID_LIMIT / BITS_PER_ENTRY, 0 };

INLINE u64 *word_of(struct map *bits, u32 id)
{
	u32 index = id / BITS_PER_ENTRY;
	u64 *words = bpf_map_lookup_elem(bits, &index);
	return words ? words + id % BITS_PER_ENTRY / 64 : 0;
}

INLINE u64 bit_of(u32 id)
{
	return 1ull << (id & 63);
}

INLINE bool is_followed(struct task_struct *task)
{
	u64 *word = word_of(&followed, task->tgid);
	return word && (*word & bit_of(task->tgid));
}

INLINE void set_bit(struct map *bits, u32 id, bool value)
{
	u64 *word = word_of(bits, id);
	if (!word)
		return;
	if (value)
		__sync_fetch_and_or(word, bit_of(id));
	else if (*word & bit_of(id))
		__sync_fetch_and_and(word, ~bit_of(id));
}

// `pid` is the process's id in tracyd's pid namespace.
INLINE void set_followed(struct task_struct *task, u32 pid, bool follow)
{
	set_bit(&followed, task->tgid, follow);
	struct map *bits = config.follows_all ? 0 : of_session(&members);
	if (bits)
		set_bit(bits, pid, follow);
}

// Names a task for its whole life, which its id does not: exec can hand that to another thread.
INLINE u64 task_key(struct task_struct *task)
{
	return (bytes_between(&config, task) ^ config.key_mask) * config.key_multiplier;
}

INLINE struct upid *id_at_level(struct pid *pid, u64 level)
{
	// The index is added to a plain address, since a relocation cannot hold a variable index.
	u64 first = (u64)&pid->numbers[0];
	return (struct upid *)(first + level * __builtin_preserve_type_info(*(struct upid *)0, 1));
}

// It takes a plain address, since Linux 7.3 verifies a whole probe twice if one function gets pointers of two kinds.
__attribute__((noinline)) u32 id_in_namespace(u64 address)
{
	struct pid *pid = (void *)address;
	u32 deepest = READ_KERNEL(pid->level);
#pragma nounroll
	for (u32 level = 1; level <= MAX_PID_NAMESPACE_DEPTH && level <= deepest; level++) {
		struct upid *id = id_at_level(pid, level);
		struct pid_namespace *namespace = READ_KERNEL(id->ns);
		if (READ_KERNEL(namespace->ns.inum) == config.pid_namespace)
			return READ_KERNEL(id->nr);
	}
	return 0;
}

// The task's id in tracyd's pid namespace, or 0 when it has none there.
INLINE u32 visible_id(struct task_struct *task)
{
	return config.pid_namespace == INITIAL_PID_NAMESPACE ? task->pid : id_in_namespace((u64)READ_KERNEL(task->thread_pid));
}

INLINE u32 own_id(struct task_struct *task)
{
	u32 deepest = task->thread_pid->level;
	if (!deepest)
		return task->pid;
	struct upid *id = id_at_level(READ_KERNEL(task->thread_pid), deepest);
	return READ_KERNEL(id->nr);
}

INLINE void describe_task(struct task_record *record, enum kind kind, struct task_struct *task)
{
	u32 tid = visible_id(task);
	*record = (struct task_record){
		.header = { bpf_ktime_get_ns(), sizeof(*record), kind, task->flags & PF_KTHREAD ? TASK_OF_KERNEL : 0 },
		.task = task_key(task),
		.start_time = task->start_time,
		.process_start_time = task->group_leader->start_time,
		.pid = task->pid == task->tgid ? tid : visible_id(task->group_leader),
		.tid = tid,
		.own_tid = own_id(task),
		.uid = task->real_cred->euid.val,
	};
	bpf_probe_read_kernel(record->name, sizeof(record->name), task->comm);
	read_usage(&record->usage, task);
}

INLINE void describe_foreign_task(struct foreign_task *out, struct task_struct *task)
{
	out->pid = visible_id(task->group_leader);
	out->tid = visible_id(task);
	if (is_restricted() && (task->real_cred->euid.val != audience.uid ||
				     task->group_leader->real_cred->euid.val != audience.uid)) {
		__builtin_memset(out->name, 0, sizeof(out->name));
		__builtin_memset(out->process_name, 0, sizeof(out->process_name));
		return;
	}
	bpf_probe_read_kernel(out->name, sizeof(out->name), task->comm);
	bpf_probe_read_kernel(out->process_name, sizeof(out->process_name), task->group_leader->comm);
}

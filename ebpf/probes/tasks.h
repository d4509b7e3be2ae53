// Which tasks belong to the session, and how they are named outside the kernel.
#pragma once
#include "records.h"

// One bit per process id. Every fork writes its child's bit, so a reused id inherits nothing,
// unless the kernel skips that probe. The daemon counts such skips.
struct map followed SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(u64), PID_LIMIT / 64, 0 };
// The same bits, by the ids of tracyd's pid namespace, which perf's records have. The service's
// sideband router reads them.
struct map members SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(u64), PID_LIMIT / 64, 0 };

INLINE u64 *word_of(struct map *bits, u32 id)
{
	u32 index = id / 64;
	return bpf_map_lookup_elem(bits, &index);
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
	if (!config.follows_all)
		set_bit(&members, pid, follow);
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

// The task's id in tracyd's pid namespace, or 0 when it has none there.
static __attribute__((noinline)) u32 visible_id(struct task_struct *task)
{
	if (config.pid_namespace == INITIAL_PID_NAMESPACE)
		return task->pid;
	struct pid *pid = READ_KERNEL(task->thread_pid);
	u32 deepest = task->thread_pid->level;
#pragma nounroll
	for (u32 level = 1; level <= MAX_PID_NAMESPACE_DEPTH && level <= deepest; level++) {
		struct upid *id = id_at_level(pid, level);
		struct pid_namespace *namespace = READ_KERNEL(id->ns);
		if (READ_KERNEL(namespace->ns.inum) == config.pid_namespace)
			return READ_KERNEL(id->nr);
	}
	return 0;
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
		.header = { bpf_ktime_get_ns(), sizeof(*record), kind, 0 },
		.task = task_key(task),
		.start_time = task->start_time,
		.process_start_time = task->group_leader->start_time,
		.pid = task->pid == task->tgid ? tid : visible_id(task->group_leader),
		.tid = tid,
		.own_tid = own_id(task),
		.uid = task->real_cred->euid.val,
	};
	bpf_probe_read_kernel(record->name, sizeof(record->name), task->comm);
}

INLINE void describe_foreign_task(struct foreign_task *out, struct task_struct *task)
{
	out->pid = visible_id(task->group_leader);
	out->tid = visible_id(task);
	if (config.is_restricted && (task->real_cred->euid.val != config.uid ||
				     task->group_leader->real_cred->euid.val != config.uid)) {
		__builtin_memset(out->name, 0, sizeof(out->name));
		__builtin_memset(out->process_name, 0, sizeof(out->process_name));
		return;
	}
	bpf_probe_read_kernel(out->name, sizeof(out->name), task->comm);
	bpf_probe_read_kernel(out->process_name, sizeof(out->process_name), task->group_leader->comm);
}

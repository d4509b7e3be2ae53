// An unprivileged user's session holds only what that user could ptrace, at every moment.
#pragma once
#include "rings.h"
#include "tasks.h"

#define DUMPABLE_BY_USER 1
#define MM_DUMPABLE_BITS 3

// Kernel versions keep the dumpable flag in one of these places. With none of them, no process
// counts as dumpable.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct mm_struct___word {
	unsigned long flags;
};
struct mm_struct___bitmap {
	struct {
		unsigned long bits;
	} flags;
};
enum task_dumpable { TASK_DUMPABLE_OFF };
struct task_exec_state {
	enum task_dumpable dumpable;
};
struct task_struct___exec_state {
	struct task_exec_state *exec_state;
};
#pragma clang attribute pop

INLINE bool is_dumpable(struct task_struct *task)
{
	struct task_struct___exec_state *with_state = (void *)task;
	struct mm_struct___word *with_word = (void *)task->mm;
	struct mm_struct___bitmap *with_bitmap = (void *)task->mm;
	u32 state = 0;
	if (HAS_FIELD(with_state->exec_state)) {
		struct task_exec_state *exec_state = READ_KERNEL(with_state->exec_state);
		bpf_probe_read_kernel(&state, sizeof(state), &exec_state->dumpable);
		return state == DUMPABLE_BY_USER;
	}
	if (HAS_FIELD(with_word->flags))
		bpf_probe_read_kernel(&state, sizeof(state), &with_word->flags);
	else if (HAS_FIELD(with_bitmap->flags))
		bpf_probe_read_kernel(&state, sizeof(state), &with_bitmap->flags);
	return (state & MM_DUMPABLE_BITS) == DUMPABLE_BY_USER;
}

INLINE bool has_user_context(struct task_struct *task)
{
	// An exec switches to its new memory well before it has a stack there.
	return task->mm && task->mm->start_stack &&
	       !(task->flags & (PF_EXITING | PF_WORKER | PF_KTHREAD));
}

// Whether the task is wholly this user's and this group's, and dumpable if it has memory to show.
static __attribute__((noinline)) bool is_plainly_of(struct task_struct *task, u32 uid, u32 gid)
{
	const struct cred *cred = task->real_cred;
	u64 capabilities = 1;
	bpf_probe_read_kernel(&capabilities, sizeof(capabilities), &cred->cap_permitted);
	u32 other_ids = (cred->uid.val ^ uid) | (cred->euid.val ^ uid) | (cred->suid.val ^ uid) |
			(cred->gid.val ^ gid) | (cred->egid.val ^ gid) | (cred->sgid.val ^ gid);
	return !capabilities && !other_ids && (!has_user_context(task) || is_dumpable(task));
}

// The service and its exporter hold secrets, which must not reach the worker that profiles the host.
INLINE bool is_of_service(struct task_struct *task)
{
	return config.profiles_host && audience.service_pid &&
	       (visible_id(task->group_leader) == audience.service_pid ||
		visible_id(task->real_parent->group_leader) == audience.service_pid);
}

INLINE bool may_follow(struct task_struct *task)
{
	return !is_restricted() || is_plainly_of(task, audience.uid, audience.gid);
}

static __attribute__((noinline)) void expel(struct task_struct *task)
{
	struct {
		struct header header;
		u64 pid;
	} record = { { bpf_ktime_get_ns(), sizeof(record), PROCESS_LEFT, 0 }, visible_id(task->group_leader) };
	set_followed(task, record.pid, 0);
	send_event(&record.header, sizeof(record), 0);
}

// Whether the task is followed and may still be. Call it before recording anything of a task's
// memory, registers or program.
INLINE bool stays_followed(struct task_struct *task)
{
	if (!is_followed(task))
		return 0;
	if (may_follow(task))
		return 1;
	expel(task);
	return 0;
}

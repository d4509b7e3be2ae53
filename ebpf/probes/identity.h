// Sends the credentials and the cgroup of a dying process. By the time that the crash monitor
// looks, /proc no longer has them.
#pragma once
#include "access.h"
#include "cgroups.h"

static __attribute__((noinline)) void send_identity(struct task_struct *task)
{
	if (!config.follows_all || config.profiles_host)
		return;
	struct map *buffer = of_session(&last_stacks);
	struct identity_record *record = buffer ? bpf_ringbuf_reserve(buffer, sizeof(*record), 0) : 0;
	if (!record)
		return;
	record->pid = visible_id(task->group_leader);
	record->uid = task->real_cred->euid.val;
	record->gid = task->real_cred->egid.val;
	record->real_uid = task->real_cred->uid.val;
	bool is_plain = has_user_context(task) && is_plainly_of(task, record->uid, record->gid);
	record->header = (struct header){ bpf_ktime_get_ns(), sizeof(*record), IDENTITY, is_plain };
	struct cgroup *cgroup = cgroup_of(task);
#pragma nounroll
	for (u32 level = 0; level < CGROUP_LEVELS; level++)
		read_cgroup_name(record->cgroup[level], &cgroup);
	bpf_ringbuf_submit(record, 0);
}

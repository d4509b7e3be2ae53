// Sends the credentials and the cgroup of a dying process. By the time that the crash monitor
// looks, /proc no longer has them.
#pragma once
#include "access.h"

static __attribute__((noinline)) void send_identity(void *ring, struct task_struct *task)
{
	if (!config.follows_all)
		return;
	struct identity_record *record = bpf_ringbuf_reserve(ring, sizeof(*record), 0);
	if (!record)
		return;
	record->pid = visible_id(task->group_leader);
	record->uid = task->real_cred->euid.val;
	record->gid = task->real_cred->egid.val;
	record->real_uid = task->real_cred->uid.val;
	bool is_plain = has_user_context(task) && is_plainly_of(task, record->uid, record->gid);
	record->header = (struct header){ bpf_ktime_get_ns(), sizeof(*record), IDENTITY, is_plain };
	struct css_set *set = READ_KERNEL(task->cgroups);
	struct cgroup *cgroup = READ_KERNEL(set->dfl_cgrp);
	// A failed read gives zeros, so past the root the names are empty.
#pragma nounroll
	for (u32 level = 0; level < CGROUP_LEVELS; level++) {
		struct kernfs_node *node = READ_KERNEL(cgroup->kn);
		bpf_probe_read_kernel_str(record->cgroup[level], CGROUP_NAME_BYTES, READ_KERNEL(node->name));
		cgroup = (struct cgroup *)READ_KERNEL(cgroup->self.parent);
	}
	bpf_ringbuf_submit(record, 0);
}

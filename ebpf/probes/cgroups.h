// Reads a process's path in the cgroup v2 hierarchy. A short process is gone before /proc could be asked.
#pragma once
#include "rings.h"
#include "tasks.h"

INLINE struct cgroup *cgroup_of(struct task_struct *task)
{
	struct css_set *set = READ_KERNEL(task->cgroups);
	return READ_KERNEL(set->dfl_cgrp);
}

// Copies a cgroup's name, and steps to its parent. Returns the size of the name with its zero. A failed read
// gives zeros, so past the root the names are empty.
INLINE u32 read_cgroup_name(char *name, struct cgroup **cgroup)
{
	struct cgroup *own = *cgroup;
	struct kernfs_node *node = READ_KERNEL(own->kn);
	long size = bpf_probe_read_kernel_str(name, CGROUP_NAME_BYTES, READ_KERNEL(node->name));
	*cgroup = (struct cgroup *)READ_KERNEL(own->self.parent);
	return size > 0 ? size : 1;
}

// The cgroup that was last sent for a process. Processes that share a slot only have theirs sent more often.
struct sent_cgroup {
	u64 start_time;
	u64 id;
};
#define SENT_CGROUPS 8192
struct map sent_cgroups SEC("maps") = { MAP_ARRAY, sizeof(u32), sizeof(struct sent_cgroup), SENT_CGROUPS };

#define MAX_CGROUP_RECORD_BYTES (sizeof(struct cgroup_record) + CGROUP_LEVELS * CGROUP_NAME_BYTES)

struct name_copy {
	struct cgroup_record *record;
	struct cgroup *cgroup;
};

static long copy_cgroup_name(u32 level, struct name_copy *copy)
{
	struct header *header = &copy->record->header;
	header->size += read_cgroup_name((char *)AT_MOST(header, header->size, MAX_CGROUP_RECORD_BYTES), &copy->cgroup);
	return 0;
}

// Sends the current process's cgroup, if that is news. The ring for stacks has to be claimed. It is a global function
// so that the verifier goes through it once.
__attribute__((noinline)) int send_cgroup(u64 time)
{
	struct task_struct *leader = bpf_get_current_task_btf()->group_leader;
	struct cgroup *cgroup = cgroup_of(leader);
	struct kernfs_node *node = READ_KERNEL(cgroup->kn);
	struct sent_cgroup now = { leader->start_time, READ_KERNEL(node->id) };
	u32 index = (u32)leader->tgid % SENT_CGROUPS;
	struct sent_cgroup *sent = bpf_map_lookup_elem(&sent_cgroups, &index);
	struct ring *ring = own_ring(STACK_RING);
	if (!sent || !ring || (sent->start_time == now.start_time && sent->id == now.id) ||
	    !ring_has_room(ring, MAX_CGROUP_RECORD_BYTES))
		return 0;
	*sent = now;
	struct cgroup_record *record = ring_next(ring);
	*record = (struct cgroup_record){ { time, sizeof(*record), CGROUP, 0 }, visible_id(leader) };
	struct name_copy copy = { record, cgroup };
	bpf_loop(CGROUP_LEVELS, copy_cgroup_name, &copy, 0);
	record->header.size = (record->header.size + 7) & ~7;
	ring_publish(ring, record->header.size);
	return 0;
}

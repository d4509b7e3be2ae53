// The few kernel types and BPF helpers that the probes use. Field offsets are
// relocated against the running kernel's BTF, so only names and types matter.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef _Bool bool;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// Makes the compiler check and use one register, as the verifier must see.
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
// These two show the verifier a limit that a value keeps anyway.
#define LIMITED(value, limit)                    \
	({                                       \
		u64 value_ = (value);            \
		asm volatile("if %0 <= %1 goto +1; %0 = %1" : "+r"(value_) : "i"(limit)); \
		value_;                          \
	})
#define AT_MOST(start, offset, limit) ((u8 *)(start) + LIMITED(offset, limit))

// Memory is copied in pages of this size, the smallest that any kernel has.
#define PAGE_SIZE 4096ull
#define PF_EXITING 0x4
#define PF_IO_WORKER 0x10
#define PF_FORKNOEXEC 0x40
#define PF_SIGNALED 0x400
#define PF_USER_WORKER 0x4000
#define PF_KTHREAD 0x200000
// A thread that the kernel runs inside a process, for io_uring or vhost.
#define PF_WORKER (PF_IO_WORKER | PF_USER_WORKER)
#define SIGNAL_GROUP_EXIT 0x4
#define SIGNAL_UNKILLABLE 0x40
#define MAX_PID_NAMESPACE_DEPTH 32
#define INITIAL_PID_NAMESPACE 0xeffffffcu
#define PID_LIMIT (4 << 20)

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ns_common {
	u32 inum;
};
struct pid_namespace {
	struct ns_common ns;
};
struct upid {
	int nr;
	struct pid_namespace *ns;
};
struct pid {
	u32 level;
	struct upid numbers[1];
};
struct mm_struct {
	unsigned long start_stack;
	unsigned long brk;
	unsigned long hiwater_rss;
	unsigned long locked_vm;
	unsigned long def_flags;
	void *pgd;
};
typedef struct {
	int counter;
} atomic_t;
struct signal_struct {
	atomic_t live;
	int group_exit_code;
	u32 flags;
	struct mm_struct *oom_mm;
	unsigned long maxrss;
};
struct sched_entity {
	u64 sum_exec_runtime;
};
struct task_io_accounting {
	u64 read_bytes;
	u64 write_bytes;
};
typedef struct {
	unsigned long sig[1];
} sigset_t;
struct sigaction {
	void *sa_handler;
	unsigned long sa_flags;
};
struct k_sigaction {
	struct sigaction sa;
};
typedef struct {
	u32 val;
} kuid_t;
typedef struct {
	u32 val;
} kgid_t;
struct cred {
	kuid_t uid, suid, euid;
	kgid_t gid, sgid, egid;
	struct {
		u64 bits;
	} cap_permitted;
};
struct kernfs_node {
	const char *name;
	u64 id;
};
struct cgroup_subsys_state {
	struct cgroup_subsys_state *parent;
};
struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};
struct css_set {
	struct cgroup *dfl_cgrp;
};
struct uprobe_task {
	unsigned long vaddr;
	unsigned long xol_vaddr;
};
struct thread_info {
	unsigned long flags;
	u32 cpu;
};
struct task_struct {
	struct thread_info thread_info;
	u32 __state;
	u32 flags;
	struct mm_struct *mm;
	int exit_state;
	int exit_code;
	int pid;
	int tgid;
	struct task_struct *real_parent;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	u64 start_time;
	// This field is wider in most kernels, and the probes read its low byte.
	u8 on_cpu;
	unsigned long nvcsw;
	unsigned long nivcsw;
	unsigned long min_flt;
	unsigned long maj_flt;
	struct sched_entity se;
	struct task_io_accounting ioac;
	const struct cred *real_cred;
	struct css_set *cgroups;
	char comm[16];
	struct signal_struct *signal;
	sigset_t blocked;
	unsigned long sas_ss_sp;
	unsigned long sas_ss_size;
	struct uprobe_task *utask;
};
struct bpf_iter_meta {
	void *seq;
};
struct bpf_iter__task {
	struct bpf_iter_meta *meta;
	struct task_struct *task;
};
#pragma clang attribute pop

struct map {
	u32 type;
	u32 key_size;
	u32 value_size;
	u32 max_entries;
	u32 flags;
};
#define MAP_HASH 1
#define MAP_ARRAY 2
#define MAP_PERCPU_ARRAY 6
#define MAP_LRU_HASH 9
#define MAP_RINGBUF 27
#define MAP_MMAPABLE (1 << 10)
#define RINGBUF_NO_WAKEUP 1
#define RINGBUF_FORCE_WAKEUP 2
#define RINGBUF_WAITING_BYTES 0

struct bpf_dynptr {
	u64 opaque[2];
};

static void *(*const bpf_map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const bpf_map_update_elem)(void *map, const void *key, const void *value,
					 u64 flags) = (void *)2;
static u64 (*const bpf_ktime_get_ns)(void) = (void *)5;
static u32 (*const bpf_get_prandom_u32)(void) = (void *)7;
static u32 (*const bpf_get_smp_processor_id)(void) = (void *)8;
static u64 (*const bpf_get_current_uid_gid)(void) = (void *)15;
static long (*const bpf_get_stack)(void *context, void *to, u32 size, u64 flags) = (void *)67;
static long (*const bpf_probe_read_user)(void *to, u32 size, u64 from) = (void *)112;
static long (*const bpf_probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const bpf_probe_read_kernel_str)(void *to, u32 size, const void *from) = (void *)115;
static long (*const bpf_seq_write)(void *seq, const void *data, u32 size) = (void *)127;
static long (*const bpf_ringbuf_output)(void *map, void *data, u64 size, u64 flags) = (void *)130;
static void *(*const bpf_ringbuf_reserve)(void *map, u64 size, u64 flags) = (void *)131;
static void (*const bpf_ringbuf_submit)(void *data, u64 flags) = (void *)132;
static u64 (*const bpf_ringbuf_query)(void *map, u64 what) = (void *)134;
static struct task_struct *(*const bpf_get_current_task_btf)(void) = (void *)158;
static long (*const bpf_snprintf)(char *to, u32 size, const char *format, u64 *data,
				  u32 data_size) = (void *)165;
static u64 (*const bpf_get_attach_cookie)(void *context) = (void *)174;
static void *(*const bpf_task_pt_regs)(struct task_struct *task) = (void *)175;
static long (*const bpf_loop)(u32 count, void *callback, void *context, u64 flags) = (void *)181;
static long (*const bpf_strncmp)(const char *text, u32 size, const char *constant) = (void *)182;
static long (*const bpf_ringbuf_reserve_dynptr)(void *map, u32 size, u64 flags,
						struct bpf_dynptr *out) = (void *)198;
static void (*const bpf_ringbuf_submit_dynptr)(struct bpf_dynptr *, u64 flags) = (void *)199;
static void (*const bpf_ringbuf_discard_dynptr)(struct bpf_dynptr *, u64 flags) = (void *)200;
static long (*const bpf_dynptr_write)(struct bpf_dynptr *, u32 offset, void *from, u32 size,
				      u64 flags) = (void *)202;
static void *(*const bpf_dynptr_data)(struct bpf_dynptr *, u32 offset, u32 size) = (void *)203;

// Subtraction is the only arithmetic that the verifier allows on any two pointers. It gives a plain
// number.
INLINE u64 bytes_between(const volatile void *low, const volatile void *high)
{
	u64 bytes = (u64)high;
	asm("%0 -= %1" : "+r"(bytes) : "r"(low));
	return bytes;
}

// Turns a pointer into a plain number, by copying it through memory.
INLINE u64 kernel_address(const void *pointer)
{
	u64 address;
	bpf_probe_read_kernel(&address, sizeof(address), &pointer);
	return address;
}

// Each session has its own maps for what it reads, which `src/load.rs` lists. The loader puts each into a map of
// maps under its name, so that the programs can serve one session after another. Between two, this gives 0.
INLINE struct map *of_session(struct map *holder)
{
	static const volatile u32 first = 0;
	return bpf_map_lookup_elem(holder, (void *)&first);
}

#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)

#define READ_KERNEL(field)                                              \
	({                                                              \
		__typeof__(field) value_;                               \
		bpf_probe_read_kernel(&value_, sizeof(value_), &field); \
		value_;                                                 \
	})

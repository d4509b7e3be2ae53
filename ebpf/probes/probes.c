// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The probes' entry points. Each runs for every task on the host, so each filters first.
#include "cpus.h"
#include "growth.h"
#include "hits.h"
#include "inspect.h"
#include "perf_events.h"
#include "signals.h"
#include "waits.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

// Processes that an iterator is to act on, by their ids in tracyd's pid namespace.
struct map wanted SEC("maps") = { MAP_HASH, sizeof(u32), sizeof(u8), 1024, 0 };

// Sends the record of a sample of CPU time whose stack found no room. It is a global function so that its
// stack does not add to that of the rest.
__attribute__((noinline)) int send_lost_sample(u64 time)
{
	struct ring *ring = own_ring(STACK_RING);
	struct writer *writer = own_writer();
	struct header header = { time, 0, LOST_SAMPLE, 0 };
	if (ring && writer && !send_sched(ring, header, task_key(bpf_get_current_task_btf()), writer->quantity.weight, 0))
		ring->lost[LOST_SAMPLES] += writer->quantity.weight;
	return 0;
}

// Decides, with the ring claimed, which kind of stack a perf event gives. It is 0 for none.
__attribute__((noinline)) int kind_of_sample(u64 cookie, u64 period, u64 address)
{
	struct task_struct *task = bpf_get_current_task_btf();
	int kind = cookie == TIMER ? SAMPLE : cookie == MINOR_FAULT ? note_fault(address) : note_perf_event(cookie, period);
	if (kind && stays_followed(task))
		return kind;
	struct ring *ring = cookie == TIMER && config.traces_switches ? own_ring(STACK_RING) : 0;
	if (ring)
		note_foreign_tick(ring, task);
	return 0;
}

#define FIRST_THINNED_SIXTEENTH 4
#define USUAL_HEAP_WEIGHT 16384

// In a burst, samples of memory and of perf events get fewer and heavier as the ring fills. Returns whether
// the CPU's quantity is kept.
__attribute__((noinline)) int survives_burst(u32 kind)
{
	struct ring *ring = own_ring(STACK_RING);
	struct writer *writer = own_writer();
	if (!ring || !writer)
		return 0;
	u64 sixteenths = used_sixteenths(ring), weight = writer->quantity.weight;
	if (sixteenths < FIRST_THINNED_SIXTEENTH)
		return 1;
	u64 usual = kind == PERF_EVENT ? weight : kind == GROWTH ? GROWTH_PERIOD_BYTES : USUAL_HEAP_WEIGHT;
	u64 least = usual << (sixteenths + 1 - FIRST_THINNED_SIXTEENTH);
	writer->quantity.weight = weight >= least ? weight : bpf_get_prandom_u32() < (weight << 16) / least << 16 ? least : 0;
	// The message's number must still arrive, or it would count as lost.
	if (!writer->quantity.weight && kind == ALLOCATION)
		send_memory_change(writer, HEAP_MESSAGE);
	return writer->quantity.weight != 0;
}

INLINE void send_sample(enum kind kind)
{
	if (kind != SAMPLE && !survives_burst(kind))
		return;
	u64 time = bpf_ktime_get_ns();
	if ((kind == SAMPLE || has_room_for_weighted_stack()) && send_stack(kind, time, bpf_get_current_task_btf()))
		return;
	if (kind == SAMPLE)
		send_lost_sample(time);
	else
		send_without_stack(kind, time);
}

// Serves the timers, the faults and the user's events, since each probe that copies stacks is slow to verify.
// What occurs inside another probe is tracyd's work and not the program's, and is passed over.
SEC("perf_event") int sample(struct perf_context *context)
{
	u64 cookie = bpf_get_attach_cookie(context);
	struct writer *writer = cookie == TIMER || is_followed(bpf_get_current_task_btf()) ? claim_stacks() : 0;
	if (!writer)
		return 0;
	enum kind kind = kind_of_sample(cookie, context->period, context->address);
	if (kind) {
		if (kind == SAMPLE)
			writer->quantity.weight = 1;
		take_kernel_stack(context, cookie != MINOR_FAULT && interrupted_kernel(context));
		send_sample(kind);
	}
	leave(writer);
	return 0;
}

// Any other result than 1 would hide the tracepoint from everybody else's perf events.
SEC("tracepoint") int sample_tracepoint(void *context)
{
	struct writer *writer = is_followed(bpf_get_current_task_btf()) ? claim_stacks() : 0;
	if (!writer)
		return 1;
	if (note_perf_event(bpf_get_attach_cookie(context), 0) && stays_followed(bpf_get_current_task_btf())) {
		take_kernel_stack(context, 1);
		send_sample(PERF_EVENT);
	}
	leave(writer);
	return 1;
}

SEC("tp_btf/page_fault_user") int page_fault_user(u64 *arguments)
{
	struct task_struct *task = bpf_get_current_task_btf();
	if (is_followed(task))
		note_fault_address(task, arguments[0]);
	return 0;
}

// A system call that writes to the program's memory faults here, and so does a probe that reads it in vain.
SEC("tp_btf/page_fault_kernel") int page_fault_kernel(u64 *arguments)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct writer *writer = is_followed(task) ? own_writer() : 0;
	if (writer && !writer->claims)
		note_fault_address(task, arguments[0]);
	return 0;
}

SEC("tp_btf/rss_stat") int rss_stat(u64 *arguments)
{
	struct task_struct *task = bpf_get_current_task_btf();
	int member = arguments[1];
	if ((member != ANONYMOUS_PAGES && member != SHARED_PAGES) || !is_followed(task) ||
	    bytes_between((void *)arguments[0], task->mm) || !has_user_context(task) || !note_page_count(member))
		return 0;
	take_kernel_stack(arguments, 0);
	send_sample(GROWTH);
	struct writer *writer = own_writer();
	if (writer)
		leave(writer);
	return 0;
}

SEC("tp_btf/vm_unmapped_area") int vm_unmapped_area(u64 *arguments)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct vm_unmapped_area_info *wanted = (void *)arguments[1];
	if ((long)arguments[0] > 0 && stays_followed(task) && has_user_context(task))
		note_area(task, arguments[0], wanted->length);
	return 0;
}

// The state bits that tell kinds of sleep apart. A frozen task counts as uninterruptible.
#define STATE_BITS 0x7ff
#define TASK_INTERRUPTIBLE 0x1
#define TASK_UNINTERRUPTIBLE 0x2

INLINE u16 compact_state(u32 state)
{
	return state && !(state & STATE_BITS) ? TASK_UNINTERRUPTIBLE : state & STATE_BITS;
}

// A foreign task that takes the CPU is named if it `competes` with a followed thread.
INLINE void send_switch(struct ring *ring, struct cpu_state *cpu, struct header header, u64 from,
			struct task_struct *to, bool to_followed, bool competes)
{
	bool is_foreign = !to_followed && to->pid;
	bool is_named = to_followed || (is_foreign && competes && has_room_for_others(ring));
	enum occupant before = cpu->occupant;
	cpu->occupant = is_named ? NAMED_TASK : is_foreign ? OTHER_TASKS : NOBODY;
	if (!from && !is_named && cpu->occupant == before)
		return;
	if (is_foreign && !is_named)
		header.flags |= SCHED_TO_OTHERS;
	if (!send_sched(ring, header, from, is_named ? task_key(to) : 0, is_foreign && is_named ? to : 0))
		lose_switch(ring, header.time);
}

SEC("tp_btf/sched_switch") int sched_switch(u64 *arguments)
{
	bool preempted = (u8)arguments[0];
	struct task_struct *from = (void *)arguments[1], *to = (void *)arguments[2];
	u32 state = arguments[3];
	struct cpu_state *cpu = cpu_state(bpf_get_smp_processor_id());
	if (!cpu)
		return 0;
	bool from_followed = is_followed(from), to_followed = is_followed(to), to_idle = !to->pid;
	if (to_idle)
		cpu->was_busy = 0;
	bool ends_a_recorded_run = cpu->occupant == NAMED_TASK || (to_idle && cpu->occupant == OTHER_TASKS);
	if (!from_followed && !to_followed && !cpu->waiting && !ends_a_recorded_run)
		return 0;
	struct ring *ring = own_ring(SCHED_RING);
	if (!ring)
		return 0;
	// Older kernels pass the state of a sleep that a pending signal has called off.
	bool is_ready = preempted || !from->__state;
	// A restricted session may not learn a foreign task's state.
	if (!from_followed && is_restricted())
		state = TASK_INTERRUPTIBLE;
	struct header header = { bpf_ktime_get_ns(), 0, SWITCH, is_ready ? 0 : compact_state(state) };
	if (from_followed && is_ready)
		mark_waiting(cpu, from, header.time);
	else if (from_followed)
		unmark_waiting(cpu, from);
	else
		name_occupant(ring, cpu, from, header.time);
	if (to_followed)
		unmark_waiting(cpu, to);
	else if (to_idle)
		cpu->waiting = 0;
	cpu->unchanged_since = header.time;
	send_switch(ring, cpu, header, from_followed || cpu->occupant == NAMED_TASK ? task_key(from) : 0, to,
		    to_followed, from_followed || cpu->waiting);
	struct ring *stacks = from_followed && header.flags ? own_ring(STACK_RING) : 0;
	u32 weight = stacks ? wait_weight(stacks, from, header.time) : 0;
	// The memory of the task that is leaving the CPU is still mapped.
	if (weight && stays_followed(from) && (has_user_context(from) || (from->flags & PF_KTHREAD))) {
		struct writer *writer = claim_stacks();
		if (!writer) {
			stacks->lost[LOST_WAIT_STACKS]++;
			return 0;
		}
		writer->quantity.weight = weight;
		take_kernel_stack(arguments, 1);
		drop_probe_frames();
		if (!send_stack(WAIT, header.time, from))
			stacks->lost[LOST_WAIT_STACKS]++;
		leave(writer);
	}
	return 0;
}

SEC("tp_btf/sched_waking") int sched_waking(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[0];
	if (!is_followed(task))
		return 0;
	struct ring *ring = own_ring(SCHED_RING);
	if (!ring)
		return 0;
	struct task_struct *waker = bpf_get_current_task_btf();
	bool by_task = waker->pid && !in_interrupt(waker, arguments);
	struct header header = { bpf_ktime_get_ns(), 0, WAKEUP, 0 };
	mark_waiting(cpu_state(task->thread_info.cpu), task, header.time);
	if (!send_sched(ring, header, by_task ? task_key(waker) : 0, task_key(task),
			by_task && !is_followed(waker) ? waker : 0))
		ring->lost[LOST_SWITCHES]++;
	return 0;
}

SEC("tp_btf/sched_wakeup_new") int sched_wakeup_new(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[0];
	if (is_followed(task))
		mark_waiting(cpu_state(task->thread_info.cpu), task, bpf_ktime_get_ns());
	return 0;
}

#define TASK_WAKING 0x200

// This probe may interrupt `sched_waking`, so it writes to the ring for stacks.
SEC("tp_btf/sched_migrate_task") int sched_migrate_task(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[0];
	u32 from = task->thread_info.cpu, to = arguments[1];
	if (!is_followed(task) || from == to)
		return 0;
	// A thread that has just blocked may stay in a queue for a while, and be moved with it.
	if (!unmark_waiting(cpu_state(from), task) && task->__state && task->__state != TASK_WAKING)
		return 0;
	struct header header = { bpf_ktime_get_ns(), 0, MIGRATION, 0 };
	mark_waiting(cpu_state(to), task, header.time);
	// A wake-up that chooses a CPU ends no wait for the old one.
	struct ring *ring = task->__state == TASK_WAKING ? 0 : own_ring(STACK_RING);
	if (!ring)
		return 0;
	struct writer *writer = claim_stacks();
	if (!writer) {
		struct sched_record record = { header, task_key(task), (u64)to << 32 | from };
		record.header.size = __builtin_offsetof(struct sched_record, foreign);
		send_event(&record.header, __builtin_offsetof(struct sched_record, foreign), 0);
		return 0;
	}
	if (!send_sched(ring, header, task_key(task), (u64)to << 32 | from, 0))
		ring->lost[LOST_SWITCHES]++;
	leave(writer);
	return 0;
}

INLINE bool is_followable(struct task_struct *task)
{
	u32 pid = visible_id(task->group_leader);
	return pid && (config.profiles_host || (pid != audience.reader_pid && !(task->flags & PF_KTHREAD)));
}

// Runs in the creator, before the new task does.
SEC("tp_btf/task_newtask") int task_newtask(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[0], *creator = bpf_get_current_task_btf();
	bool follow = config.follows_all ? is_followable(task) : stays_followed(creator);
	if (task->tgid != creator->tgid)
		set_followed(task, visible_id(task), follow);
	if (!follow)
		return 0;
	struct task_record record;
	describe_task(&record, TASK_START, task);
	forget_languages(record.tid);
	record.parent_pid = visible_id(creator->group_leader);
	send_event(&record.header, sizeof(record), 0);
	return 0;
}

SEC("tp_btf/sched_process_exec") int sched_process_exec(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[0];
	if (!stays_followed(task))
		return 0;
	struct task_record record;
	describe_task(&record, TASK_EXEC, task);
	forget_languages(record.pid);
	send_event(&record.header, sizeof(record), config.wakes_at_exec);
	return 0;
}

// The crash monitor holds the files of a process this old. Such an exit wakes it, so that it closes
// them before they block an unmount.
#define LAZY_OPEN_AGE_NS 500000000ull

SEC("tp_btf/sched_process_exit") int sched_process_exit(u64 *arguments)
{
	struct task_struct *task = (void *)arguments[0];
	struct signal_struct *signal = task->signal;
	if (!stays_followed(task))
		return 0;
	note_exit(task);
	bool is_last = !signal->live.counter;
	struct task_record record;
	describe_task(&record, is_last ? PROCESS_EXIT : THREAD_EXIT, task);
	record.status = signal->flags & SIGNAL_GROUP_EXIT ? signal->group_exit_code : task->exit_code;
	record.header.flags = signal->oom_mm ? TASK_OUT_OF_MEMORY : 0;
	if (is_kept(record.status & 0x7f))
		record.header.flags |= TASK_DEATH_KEPT;
	bool has_open_files = record.header.time - record.process_start_time > LAZY_OPEN_AGE_NS;
	send_event(&record.header, sizeof(record),
		   is_last && (has_open_files || record.header.flags || fault_budget(task)));
	return 0;
}

#define TRACE_SIGNAL_DELIVERED 0
// Sent without its details, since the target is at its limit of pending signals.
#define TRACE_SIGNAL_LOSE_INFO 4

SEC("tp_btf/signal_generate") int signal_generate(u64 *arguments)
{
	struct task_struct *target = (void *)arguments[2];
	int result = arguments[4];
	bool was_sent = result == TRACE_SIGNAL_DELIVERED || result == TRACE_SIGNAL_LOSE_INFO;
	if (was_sent && stays_followed(target))
		note_sender(target, arguments[0], (void *)arguments[1]);
	return 0;
}

// Every thread of a dying process passes here in its own context, with its memory intact.
SEC("tp_btf/signal_deliver") int signal_deliver(u64 *arguments)
{
	struct task_struct *task = bpf_get_current_task_btf();
	if (stays_followed(task))
		note_delivery(task, arguments[0], (void *)arguments[1], (void *)arguments[2]);
	return 0;
}

// Sees each breakpoint's trap. A uprobe's own program would miss those that a forked child has
// inherited, since it runs only in the process that it was attached to.
SEC("raw_tp/notifier_run") int notifier_run(u64 *arguments)
{
	if (!is_uprobe_notifier(arguments[0]))
		return 0;
	struct task_struct *task = bpf_get_current_task_btf();
	volatile struct saved_registers *registers = user_registers(task);
	// The trap after a stepped instruction comes here too.
	if ((status_flags(task) & STEPPING_FLAG) || !stays_followed(task) || !has_user_context(task))
		return 0;
	struct cpu_state *cpu = cpu_state(bpf_get_smp_processor_id());
	if (cpu) {
		cpu->trap_ip = registers->ip;
		cpu->trap_sp = registers->sp;
	}
	send_hit(task, registers->ip - BREAKPOINT_BYTES);
	return 0;
}

// Takes the place of `notifier_run` on kernels that lack that tracepoint or multi-links.
SEC("uprobe") int consumer(void *context)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct hit_source *source = the_hit_source();
	if (source && !source->has_consumer)
		source->has_consumer = 1;
	if (stays_followed(task))
		send_hit(task, user_registers(task)->ip);
	return 0;
}

// Follows the wanted processes and the children of followed ones, and lists all their threads.
SEC("iter/task") int adopt(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;
	if (!task)
		return 0;
	if (!(task->flags & PF_KTHREAD))
		find_direct_map(task);
	bool known = stays_followed(task);
	if (!known) {
		u32 pid = visible_id(task->group_leader);
		if (!is_followable(task) || !may_follow(task))
			return 0;
		if (!config.follows_all && !bpf_map_lookup_elem(&wanted, &pid) && !is_followed(task->real_parent))
			return 0;
		set_followed(task, pid, 1);
	}
	if (task->exit_state || (task->flags & PF_EXITING))
		return 0;
	struct task_record record;
	describe_task(&record, TASK_FOUND, task);
	record.header.flags |= known ? 0 : TASK_NEWLY_FOLLOWED;
	record.status = compact_state(task->__state);
	if (!record.status && config.traces_switches)
		mark_waiting(cpu_state(task->thread_info.cpu), task, record.header.time);
	bpf_seq_write(context->meta->seq, &record, sizeof(record));
	return 0;
}

// Lists the threads of the wanted process, if it is followed, with their saved registers.
SEC("iter/task") int inspect(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;
	if (!task || !stays_followed(task) || (task->flags & PF_EXITING))
		return 0;
	u32 pid = visible_id(task->group_leader);
	if (!bpf_map_lookup_elem(&wanted, &pid))
		return 0;
	struct thread_record record;
	describe_thread(&record, task);
	record.state = compact_state(task->__state);
	bpf_seq_write(context->meta->seq, &record, sizeof(record));
	return 0;
}

// It has room for the longest name, with an offset and a module.
#define KERNEL_NAME_BYTES 640
struct map kernel_name SEC("maps") = { MAP_ARRAY, sizeof(u32), KERNEL_NAME_BYTES, 1, 0 };

// This is never attached. tracyd runs it for each address that it has seen, since /proc/kallsyms is slow to read.
SEC("raw_tp/name_address") int name_address(u64 *arguments)
{
	static const char format[] = "%pS";
	u64 address = arguments[0];
	u32 index = 0;
	char *name = bpf_map_lookup_elem(&kernel_name, &index);
	if (name)
		bpf_snprintf(name, KERNEL_NAME_BYTES, format, &address, sizeof(address));
	return 0;
}

// Captures each thread of a process that dies, and the faults that its handlers see first.
#pragma once
#include "identity.h"
#include "messages.h"
#include "stacks.h"

#define SIGNAL_BIT(number) (1ull << (((number) - 1) & 63))
#define SIGABRT 6
#define SIGKILL 9
#define SIGSYS 31
#define SYS_SECCOMP 1
// ILL, TRAP, ABRT, BUS, FPE, SEGV, PIPE and SYS: what crash handlers catch.
#define CRASH_SIGNALS 0x400014f8ull
// Those, with QUIT, XCPU and XFSZ. All but PIPE end a process only when delivered, not when sent.
#define CORE_SIGNALS (CRASH_SIGNALS | 0x1800004ull)
// CHLD, CONT, STOP, TSTP, TTIN, TTOU, URG and WINCH.
#define HARMLESS_BY_DEFAULT 0x87f0000ull

#define HANDLER_DEFAULT 0
#define HANDLER_IGNORE 1
#define SA_NODEFER 0x40000000
#define SI_USER 0
#define SI_QUEUE -1
#define SI_TKILL -6
// The kernel passes this in place of a pointer to the details of a signal that it sends itself.
#define SEND_SIG_PRIV 1

// Some runtimes fault all the time. So a process gets a burst of stacks, and then one per interval.
// Further faults keep only their registers.
#define FAULT_INTERVAL_NS 100000000ull
#define FAULT_BURST 16

struct fault_budget {
	u64 process_start_time;
	u64 spent_until;
};
// The loader sets the sizes of both maps.
struct map fault_budgets SEC("maps") = { MAP_LRU_HASH, sizeof(u32), sizeof(struct fault_budget), 0, 0 };

// A thread's latest handled fault. Past the budget it waits here, in case it proves fatal.
struct last_fault {
	u64 unsent;
	struct signal_record record;
};
struct map last_faults SEC("maps") = { MAP_LRU_HASH, sizeof(u64), sizeof(struct last_fault), 0, 0 };
// A new entry's value, which is too large for a probe's stack.
const volatile struct last_fault no_fault = {};

// The start of `siginfo_t`, whose layout is ABI.
struct signal_details {
	int number, error, code, padding;
	u64 address;
};

INLINE bool is_from_process(int code)
{
	return code == SI_USER || code == SI_QUEUE || code == SI_TKILL;
}

INLINE bool is_kept(u32 number)
{
	return number && (config.kept_signals & SIGNAL_BIT(number));
}

INLINE u64 waiting_crash_bytes(void)
{
	struct map *buffer = of_session(&last_stacks);
	return buffer ? bpf_ringbuf_query(buffer, RINGBUF_WAITING_BYTES) : 0;
}

INLINE void send_crash_record(void *record, u64 size)
{
	struct map *buffer = of_session(&last_stacks);
	if (buffer)
		bpf_ringbuf_output(buffer, record, size, 0);
}

// Records that may never become a crash use only a quarter of the buffer, and leave the rest to
// real ones.
INLINE bool has_spare_room(void)
{
	return waiting_crash_bytes() < config.last_stacks_bytes / 4;
}

INLINE void round_to_pages(struct range *range)
{
	u64 end = (range->start + range->size + PAGE_SIZE - 1) & ~(PAGE_SIZE - 1);
	range->start &= ~(PAGE_SIZE - 1);
	if (range->size)
		range->size = end - range->start;
}

struct whole_page {
	u8 bytes[PAGE_SIZE];
};

// It is a global function so that the verifier does not follow its branches for each page.
__attribute__((noinline)) int read_page(struct whole_page *to, u64 address)
{
	return to ? read_user(to, sizeof(*to), address) : -1;
}

INLINE void copy_pages(struct bpf_dynptr *out, u32 offset, struct region *region,
		       struct range range, const u32 most)
{
	u64 start = range.start;
	*region = (struct region){ start, range.size };
#pragma nounroll
	for (u32 page = 0; page < most; page++) {
		// Read anew, so that the verifier has no count to follow.
		if (page * PAGE_SIZE >= *(volatile u64 *)&region->size)
			break;
		void *bytes = bpf_dynptr_data(out, offset + page * PAGE_SIZE, PAGE_SIZE);
		if (!bytes)
			break;
		u64 failed = (u32)read_page(bytes, start + page * PAGE_SIZE) >> 31;
		region->holes[page / 8] |= failed << (page % 8);
	}
}

// As the buffer fills, stacks keep fewer of their frames, so that every thread keeps some.
// A stack keeps 32 KiB from half full, 8 KiB from three quarters, and only registers from seven
// eighths. In a full buffer, threads have no stack, and a crash may lack its sender and count as
// root's.
INLINE u64 affordable_pages(void)
{
	u64 waiting = waiting_crash_bytes();
	if (waiting < config.last_stacks_bytes / 2)
		return REGION_PAGES;
	if (waiting < config.last_stacks_bytes / 4 * 3)
		return 8;
	// Even registers alone tell the cause, and the innermost function.
	return waiting < config.last_stacks_bytes / 8 * 7 ? 2 : 0;
}

// Chooses whole pages of the current thread's stacks. It is a global function so that the verifier
// does not follow each of its branches through the loops that copy them.
__attribute__((noinline)) int plan_pages(struct stack_plan *plan, struct signal_facts *facts, u64 most_pages)
{
	struct task_struct *task = bpf_get_current_task_btf();
	if (!plan || !facts)
		return 0;
	u64 sp = user_registers(task)->sp;
	if (on_signal_stack(task, sp))
		facts->flags |= SIGNAL_ON_OWN_STACK;
	if (task->flags & PF_WORKER)
		plan->flags = STACK_NO_USER_CONTEXT;
	else if (most_pages)
		plan_stack(plan, REGION_BYTES);
	round_to_pages(&plan->signal_stack);
	round_to_pages(&plan->outer_part);
	round_to_pages(&plan->stack);
	if (most_pages < REGION_PAGES)
		plan->outer_part.size = 0;
	if (plan->stack.size > most_pages * PAGE_SIZE || !most_pages) {
		plan->stack.size = most_pages * PAGE_SIZE;
		plan->flags |= STACK_TRUNCATED;
	}
	return 0;
}

// Sends the current thread's registers, the planned pages and the script frames in the CPU's reader.
// It is a global function so that the verifier goes through its loops once.
__attribute__((noinline)) int send_signal_record(u32 kind, struct signal_facts *facts, struct stack_plan *plan)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct map *buffer = of_session(&last_stacks);
	if (!facts || !plan || !buffer)
		return 0;
	u32 scripts_at = sizeof(struct signal_record) + planned_bytes(plan);
	u32 size = scripts_at + plan->script_bytes;
	struct bpf_dynptr out;
	bpf_ringbuf_reserve_dynptr(buffer, size, 0, &out);
	struct signal_record *record = bpf_dynptr_data(&out, 0, sizeof(*record));
	if (!record) {
		bpf_ringbuf_discard_dynptr(&out, 0);
		count_rare_loss(LOST_LAST_STACKS);
		return 0;
	}
	u16 flags = plan->flags | read_user_registers(task, record->registers);
	record->header = (struct header){ bpf_ktime_get_ns(), size, kind, flags };
	record->task = task_key(task);
	record->signal = *facts;
	record->signal.stack_top = plan->top;
	copy_pages(&out, sizeof(*record), &record->signal_stack, plan->signal_stack,
		   SIGNAL_STACK_BYTES / PAGE_SIZE);
	copy_pages(&out, sizeof(*record) + plan->signal_stack.size, &record->outer_part, plan->outer_part,
		   OUTER_PART_BYTES / PAGE_SIZE);
	copy_pages(&out, scripts_at - plan->stack.size, &record->stack, plan->stack, REGION_PAGES);
	struct reader *reader = own_reader();
	if (reader)
		bpf_dynptr_write(&out, scripts_at, reader->output, LIMITED(plan->script_bytes, OUTPUT_BYTES), 0);
	bpf_ringbuf_submit_dynptr(&out, 0);
	return 0;
}

INLINE struct fault_budget *fault_budget(struct task_struct *task)
{
	u32 pid = task->tgid;
	struct fault_budget *budget = bpf_map_lookup_elem(&fault_budgets, &pid);
	return budget && budget->process_start_time == task->group_leader->start_time ? budget : 0;
}

INLINE bool spend_fault_budget(struct task_struct *task, u64 now)
{
	struct fault_budget *budget = fault_budget(task);
	if (!budget) {
		u32 pid = task->tgid;
		struct fault_budget first = { task->group_leader->start_time, now };
		bpf_map_update_elem(&fault_budgets, &pid, &first, 0);
		return 1;
	}
	if (budget->spent_until > now + FAULT_BURST * FAULT_INTERVAL_NS)
		return 0;
	budget->spent_until = (budget->spent_until > now ? budget->spent_until : now) + FAULT_INTERVAL_NS;
	return 1;
}

INLINE struct last_fault *last_fault(struct task_struct *task)
{
	u64 key = task_key(task);
	struct last_fault *fault = bpf_map_lookup_elem(&last_faults, &key);
	return fault && fault->record.header.time > task->start_time ? fault : 0;
}

INLINE void send_unsent(struct last_fault *fault)
{
	if (fault && fault->unsent) {
		fault->unsent = 0;
		send_crash_record(&fault->record, sizeof(fault->record));
	}
}

// Returns whether to send the fault now, with its stack.
INLINE bool note_handled_fault(struct task_struct *task, struct signal_facts *facts)
{
	u64 key = task_key(task), now = bpf_ktime_get_ns();
	struct last_fault *fault = last_fault(task);
	if (!fault) {
		bpf_map_update_elem(&last_faults, &key, (void *)&no_fault, 0);
		fault = bpf_map_lookup_elem(&last_faults, &key);
		if (!fault)
			return 0;
	}
	// A handler that aborts may have a handler for that too.
	if (fault->record.signal.number != facts->number && has_spare_room())
		send_unsent(fault);
	bool send = spend_fault_budget(task, now) && has_spare_room();
	u16 flags = read_user_registers(task, fault->record.registers) | STACK_TRUNCATED;
	fault->record.header = (struct header){ now, sizeof(fault->record), HANDLED_FAULT, flags };
	fault->record.task = key;
	fault->record.signal = *facts;
	fault->unsent = !send;
	return send;
}

INLINE struct signal_facts thread_facts(struct task_struct *task)
{
	return (struct signal_facts){
		.blocked = task->blocked.sig[0],
		.group_exit_code = task->signal->group_exit_code,
		.flags = task->signal->oom_mm ? SIGNAL_OUT_OF_MEMORY : 0,
	};
}

INLINE void note_delivery(struct task_struct *task, u32 number, void *info, struct k_sigaction *action)
{
	struct signal_struct *signal = task->signal;
	struct signal_facts facts = thread_facts(task);
	struct signal_details details;
	bpf_probe_read_kernel(&details, sizeof(details), info);
	facts.number = number;
	facts.code = details.code;
	facts.address = details.address;
	// The refused call comes right after these details.
	if (number == SIGSYS && details.code == SYS_SECCOMP)
		bpf_probe_read_kernel(&facts.address, sizeof(facts.address), (struct signal_details *)info + 1);
	if (is_from_process(details.code) && (u32)details.address != own_id(task->group_leader))
		facts.flags |= SIGNAL_FROM_OTHER_PROCESS;

	u64 handler = (u64)READ_KERNEL(action->sa.sa_handler);
	enum kind kind;
	if (number == SIGKILL && !details.number) {
		// Threads also get this when another one exits or executes a program. An exit may
		// be a handler's, if the process has had a fault.
		if (!(signal->flags & SIGNAL_GROUP_EXIT))
			return;
		if (!is_kept(facts.group_exit_code & 0x7f) && !fault_budget(task))
			return;
		kind = THREAD_KILLED;
	} else if (handler == HANDLER_DEFAULT) {
		if ((SIGNAL_BIT(number) & HARMLESS_BY_DEFAULT) || (signal->flags & SIGNAL_UNKILLABLE))
			return;
		if (!is_kept(number) && !fault_budget(task))
			return;
		kind = FATAL_SIGNAL;
	} else {
		if (handler == HANDLER_IGNORE || !(SIGNAL_BIT(number) & CRASH_SIGNALS))
			return;
		if (READ_KERNEL(action->sa.sa_flags) & SA_NODEFER)
			facts.flags |= SIGNAL_HANDLER_REENTRANT;
		if (!note_handled_fault(task, &facts))
			return;
		kind = HANDLED_FAULT;
	}
	if (kind != HANDLED_FAULT)
		send_unsent(last_fault(task));
	if (kind != THREAD_KILLED)
		send_identity(task);
	struct stack_plan *plan = own_plan();
	struct writer *writer = own_writer();
	if (!plan || !writer)
		return count_rare_loss(LOST_LAST_STACKS);
	// A crash never gives way.
	enter(writer);
	*plan = (struct stack_plan){};
	u64 most_pages = affordable_pages();
	plan_pages(plan, &facts, most_pages);
	plan_scripts(plan, 1);
	if (plan->script_bytes > most_pages * PAGE_SIZE)
		plan->script_bytes = 0;
	send_signal_record(kind, &facts, plan);
	if (number == SIGABRT && !(facts.flags & SIGNAL_FROM_OTHER_PROCESS))
		send_message_pages(most_pages);
	leave(writer);
}

// A thread that has had a fault ends its process. Its memory may be gone, but not its registers.
INLINE void note_exit(struct task_struct *task)
{
	struct signal_struct *signal = task->signal;
	bool ends_process = (signal->flags & SIGNAL_GROUP_EXIT) || !signal->live.counter;
	if ((task->flags & PF_SIGNALED) || !ends_process)
		return;
	struct last_fault *fault = last_fault(task);
	if (!fault)
		return;
	send_unsent(fault);
	struct signal_facts facts = thread_facts(task);
	struct stack_plan plan = {};
	plan_pages(&plan, &facts, 0);
	send_signal_record(EXIT_AFTER_FAULT, &facts, &plan);
}

// Runs in the sender. Most fatal signals end the process right here, and no thread sees them.
INLINE void note_sender(struct task_struct *target, u32 number, void *info)
{
	struct task_struct *sender = bpf_get_current_task_btf();
	struct signal_struct *signal = target->signal;
	bool is_self = sender->tgid == target->tgid;
	bool is_fatal = (signal->flags & SIGNAL_GROUP_EXIT) && signal->group_exit_code == number;
	if (!is_fatal && (is_self || !(SIGNAL_BIT(number) & CORE_SIGNALS) || !has_spare_room()))
		return;
	// The verifier takes `info` for a pointer even when it is a small number.
	u64 address = kernel_address(info);
	struct signal_details details;
	bpf_probe_read_kernel(&details, sizeof(details), (void *)address);
	// This may be the OOM killer. Noting it like a fault has the threads captured, even if
	// SIGKILL is not a kept signal.
	if (is_fatal && number == SIGKILL && address == SEND_SIG_PRIV)
		spend_fault_budget(target, bpf_ktime_get_ns());
	if (!is_kept(number) && !fault_budget(target))
		return;
	if (is_fatal)
		send_identity(target);
	struct sender_record record = {
		.header = { bpf_ktime_get_ns(), sizeof(record), SIGNAL_SENT, is_self ? SENT_BY_ITSELF : 0 },
		.pid = visible_id(target->group_leader),
		.signal = number,
	};
	if (address == SEND_SIG_PRIV || !is_from_process(details.code)) {
		record.header.flags = SENT_BY_KERNEL;
	} else {
		record.uid = bpf_get_current_uid_gid();
		describe_foreign_task(&record.sender, sender->group_leader);
		// The crash monitor's report goes to the process's user.
		u32 reader = target->real_cred->euid.val;
		if (config.follows_all && !config.profiles_host && reader && reader != sender->real_cred->euid.val)
			__builtin_memset(record.sender.name, 0, sizeof(record.sender.name));
	}
	send_crash_record(&record, sizeof(record));
}

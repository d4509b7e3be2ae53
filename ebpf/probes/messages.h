// Copies the pages that may hold the message of a thread that aborts. The process's memory is gone
// by the time that tracyd looks, and the probes know no symbols. So they go by the shapes of the
// runtimes' structures, and `symbolize/src/message` accepts only what the stack vouches for.
#pragma once
#include "stacks.h"

// Each range is searched for this many words. A message that lies further off is not found.
#define SEARCHED_STACK_WORDS 512
#define SEARCHED_TLS_WORDS 512
#define SEARCHED_DTV_WORDS 128
#define SEARCHED_LIBC_WORDS 4096
#define SEARCHED_OBJECT_WORDS 32
#define MAX_TEXT_BYTES (1 << 20)

// The classes of C++ exceptions, "GNUCC++" and "CLNGC++". The last byte is 1 in a dependent one,
// which `std::rethrow_exception` makes.
#define GNU_EXCEPTION 0x474e5543432b2bull
#define LLVM_EXCEPTION 0x434c4e47432b2bull
// These are distances from an exception's unwind header, in the Itanium ABI.
#define TYPE_BELOW_HEADER 80
#define HANDLERS_BELOW_HEADER 40
#define OBJECT_ABOVE_HEADER 32
// libc++abi has two more words before the type.
#define LLVM_EXTRA_BYTES 16

struct message_search {
	u64 registers[REGISTER_COUNT];
	// An address in the C library's data, shortly before `__abort_msg`.
	u64 libc_data;
	u64 page_count;
	struct message_record record;
};
// Signals are delivered with interrupts off, so one for each CPU suffices.
struct map message_searches SEC("maps") = { MAP_PERCPU_ARRAY, sizeof(u32), sizeof(struct message_search), 1, 0 };

INLINE struct message_search *own_search(void)
{
	u32 index = 0;
	return bpf_map_lookup_elem(&message_searches, &index);
}

// A read that fails takes a page fault, which this spares for small numbers.
INLINE u64 word_at(u64 address)
{
	u64 word = 0;
	if (address >= 16 * PAGE_SIZE)
		read_user(&word, sizeof(word), address);
	return word;
}

// This and the next two are global functions, so that the verifier goes through each once.
__attribute__((noinline)) int keep_page(u64 address)
{
	struct message_search *search = own_search();
	u64 page = address & ~(PAGE_SIZE - 1), word;
	if (!search || page < 16 * PAGE_SIZE || read_user(&word, sizeof(word), page))
		return 0;
#pragma nounroll
	for (u32 index = 0; index < MESSAGE_PAGES; index++) {
		u64 *slot = &search->record.pages[index];
		if (!*slot) {
			*slot = page;
			search->page_count++;
		}
		if (*slot == page)
			break;
	}
	return 0;
}

INLINE void keep_text(u64 address)
{
	keep_page(address);
	keep_page(address + PAGE_SIZE - 1);
}

// glibc maps pages for its reason to abort. They begin with their size, and the text follows.
__attribute__((noinline)) int try_abort_message(u64 address)
{
	struct message_search *search = own_search();
	if (!search || search->record.abort_message || address % PAGE_SIZE)
		return 0;
	u64 start = word_at(address);
	u32 size = start;
	if (!size || size % PAGE_SIZE || size > MAX_TEXT_BYTES || (u8)(start >> 32) < '\n')
		return 0;
	search->record.abort_message = address;
	keep_text(address + sizeof(size));
	return 0;
}

// A C++ runtime keeps the address of the exception that is being handled in a thread-local word.
__attribute__((noinline)) int try_exception(u64 address)
{
	struct message_search *search = own_search();
	if (!search || search->record.exception)
		return 0;
	u64 header = address + TYPE_BELOW_HEADER, primary = address;
	if (word_at(header) >> 8 != GNU_EXCEPTION) {
		header += LLVM_EXTRA_BYTES;
		primary += sizeof(u64);
		if (word_at(header) >> 8 != LLVM_EXCEPTION)
			return 0;
	}
	if (!(u32)word_at(header - HANDLERS_BELOW_HEADER))
		return 0;
	u64 object = (u8)word_at(header) ? word_at(primary) : header + OBJECT_ABOVE_HEADER;
	search->record.exception = object;
	search->record.caught_as = word_at(header - sizeof(u64));
	u64 type = word_at(object - OBJECT_ABOVE_HEADER - TYPE_BELOW_HEADER);
	keep_text(object - OBJECT_ABOVE_HEADER - TYPE_BELOW_HEADER);
	keep_page(type + sizeof(u64));
	keep_page(word_at(type + sizeof(u64)));
	return 0;
}

static long visit_tls(u32 index, u64 *start)
{
	try_exception(word_at(thread_local_word(*start, index)));
	return 0;
}

// The dynamic thread vector leads to each module's thread-local block. glibc's begins with the
// address of its global locale, which is the nearest such address above its code. In a static
// program that may come second.
static long visit_dtv(u32 index, u64 *start)
{
	struct message_search *search = own_search();
	if (!search)
		return 1;
	u64 block = word_at(*start + index * sizeof(u64));
	u64 first = word_at(block), second = word_at(block + sizeof(u64));
	u64 ip = search->registers[INSTRUCTION_POINTER];
	u64 nearer = second - ip < first - ip ? second : first;
	if (nearer - ip < search->libc_data - ip)
		search->libc_data = nearer;
	try_exception(first);
	return 0;
}

static long visit_libc(u32 index, u64 *start)
{
	try_abort_message(word_at(*start + index * sizeof(u64)));
	return 0;
}

static long visit_object(u32 index, u64 *start)
{
	keep_text(word_at(*start + index * sizeof(u64)));
	return 0;
}

// A Rust panic's text is a `String` on the stack: its capacity, its address and its length.
static long visit_stack(u32 index, u64 *start)
{
	u64 words[3];
	read_user(words, sizeof(words), *start + index * sizeof(u64));
	try_abort_message(words[0]);
	if (words[2] && words[2] <= words[0] && words[0] <= MAX_TEXT_BYTES)
		keep_text(words[1]);
	return 0;
}

// Sends at most this many pages of the current thread, the likeliest first.
__attribute__((noinline)) int send_message_pages(u64 most_pages)
{
	struct task_struct *task = bpf_get_current_task_btf();
	struct message_search *search = own_search();
	if (!search)
		return 0;
	__builtin_memset(search, 0, sizeof(*search));
	read_user_registers(task, search->registers);
	u64 start = own_thread_pointer();
	bpf_loop(SEARCHED_TLS_WORDS, visit_tls, &start, 0);
	start = word_at(start + DTV_ABOVE_THREAD_POINTER);
	bpf_loop(SEARCHED_DTV_WORDS, visit_dtv, &start, 0);
	start = search->libc_data;
	bpf_loop(SEARCHED_LIBC_WORDS, visit_libc, &start, 0);
	start = search->record.exception;
	bpf_loop(SEARCHED_OBJECT_WORDS, visit_object, &start, 0);
	start = search->registers[STACK_POINTER];
	bpf_loop(SEARCHED_STACK_WORDS, visit_stack, &start, 0);

	u64 count = search->page_count < most_pages ? search->page_count : most_pages;
	u32 size = sizeof(search->record) + count * PAGE_SIZE;
	search->record.header = (struct header){ bpf_ktime_get_ns(), size, MESSAGE_MEMORY, 0 };
	search->record.task = task_key(task);
	struct bpf_dynptr out;
	struct map *buffer = of_session(&last_stacks);
	if (!buffer)
		return 0;
	bpf_ringbuf_reserve_dynptr(buffer, size, 0, &out);
	bpf_dynptr_write(&out, 0, &search->record, sizeof(search->record), 0);
#pragma nounroll
	for (u32 index = 0; index < MESSAGE_PAGES; index++) {
		void *bytes = bpf_dynptr_data(&out, sizeof(search->record) + index * PAGE_SIZE, PAGE_SIZE);
		if (!bytes)
			break;
		read_user(bytes, PAGE_SIZE, search->record.pages[index]);
	}
	bpf_ringbuf_submit_dynptr(&out, 0);
	return 0;
}

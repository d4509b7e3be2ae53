// What the readers of script frames share: their state, their output and their access to memory.
//
// The readers are compiled twice: into the probes, and for user space, where they serve `stacks` and
// the fuzzer. The file that includes them defines the integer types, INLINE, GLOBAL, OPAQUE and
// read_memory. All state is in `struct reader`, so that the verifier has no values to follow.
#pragma once
// This is in the folder `runtimes` of the architecture's module.
#include "readers.h"

// `entries.rs` mirrors the output. It is a list of entries, each followed by `length` bytes and
// padded to a whole word.
enum entry_kind {
	// An interpreter's state for one thread or coroutine, at the address `value`. A `struct state`
	// follows, and the entries up to the next state belong to it.
	STATE = 1,
	// A `struct frame` follows. A state's frames come innermost first.
	FRAME,
	// Native code has called the frames before this.
	BOUNDARY,
	// An address in the native frame that entered the interpreter. These come innermost first.
	ANCHOR,
	// A name or a table, in units of `flags` bytes. Frames refer to it by its offset in the output.
	BYTES,
	// The thread waits for the interpreter's lock, which the thread with the id `value` holds. That
	// is 0 if it is unknown.
	LOCK_WAIT,
};

struct entry {
	u16 kind;
	u16 flags;
	u32 length;
	u64 value;
};

// The state's outer frames were left out.
#define STATE_CUT 1
// The state is that of the lock's holder, and has only its innermost frame.
#define STATE_OF_HOLDER 2

enum language { PYTHON = 1, LUA = 2, LUAJIT = 4 };

struct state {
	u32 language;
	// The layout's version, such as 311 for Python 3.11.
	u32 version;
};

struct frame {
	// These four are offsets of BYTES entries, or 0.
	u32 name;
	u32 file;
	u32 tables[2];
	u32 first_line;
	// The current line, or 0 if it is unknown or has to come from the tables.
	u32 line;
	// The index of the current instruction.
	int instruction;
	// The language's own flags.
	u32 status;
};

#define OUTPUT_BYTES (256 << 10)
// Lines that lie beyond this much of a function's table are unknown.
#define MAX_TABLE_BYTES (32 << 10)
// A longer name is cut.
#define MAX_NAME_BYTES 1024
// A stack keeps this many script frames, the innermost. It bounds the time in a probe.
#define MAX_FRAMES 2048
// The most that one frame can add to the output.
#define MAX_FRAME_BYTES (2 * MAX_TABLE_BYTES + 3 * MAX_NAME_BYTES)

#define BLOCK_BYTES 256
#define CHUNK_WORDS 128
#define MEMO_SLOTS 256
#define SMALLEST_PAGE 4096ull
#define LOWEST_POINTER (64ull << 10)

// The thread whose frames are read. `ebpf/src/scripts/host.rs` mirrors it.
struct script_thread {
	// These are in DWARF order.
	u64 registers[SCRIPT_REGISTERS];
	// The stack, as far as its extent is known.
	u64 stack_start;
	u64 stack_end;
	u64 thread_pointer;
	// The futex that the thread waits on, or 0.
	u64 futex;
	// A set of `enum language`.
	u64 languages;
};

// One slot of a cache by address, which is emptied by a new generation.
struct memo {
	u64 address;
	u32 generation;
	u32 value;
};

enum outcome {
	// The function wants to be called again.
	GO_ON,
	DONE,
	// The memory does not fit the layout.
	FAILED,
};

struct reader {
	struct script_thread thread;
	// The next word of the stack to look at, and where `chunk` was read from.
	u64 cursor;
	u64 chunk_address;
	// The address of the state in `state_bytes`.
	u64 state;
	// The outermost anchor of that state.
	u64 last_anchor;
	// A reader keeps its place in one state here.
	u64 walk[12];
	// The frame that is being built. It still describes the last function when a step begins.
	struct frame frame;
	u32 phase;
	u32 language;
	// Each attempt tries another layout.
	u32 attempt;
	u32 state_flags;
	u32 state_offset;
	u32 state_frames;
	u32 frames;
	u32 candidates;
	u32 unreadable;
	u32 used;
	u32 seen_generation;
	u32 copied_generation;
	// Where this thread's state has its id, once one of Python was seen.
	u32 thread_id_offset;
	_Alignas(u64) u8 state_bytes[BLOCK_BYTES + 8];
	u8 block[BLOCK_BYTES + 8];
	u64 chunk[CHUNK_WORDS];
	// How often each pointer was seen on the stack.
	struct memo seen[MEMO_SLOTS];
	// Where the names and tables of these objects are in the output.
	struct memo copied[MEMO_SLOTS];
	u8 output[OUTPUT_BYTES];
};

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
// Gives a row of a table, or 0. The second barrier keeps the address from being computed before the check.
#define ROW(table, number)                        \
	({                                        \
		u64 index_ = (number);            \
		__typeof__(&table[0]) row_ = 0;   \
		OPAQUE(index_);                   \
		if (index_ < COUNT(table)) {      \
			OPAQUE(index_);           \
			row_ = &table[index_];    \
		}                                 \
		row_;                             \
	})
#define FIELD(type, bytes, offset)               \
	({                                       \
		u64 offset_ = (offset);          \
		OPAQUE(offset_);                 \
		*(type *)((bytes) + (offset_ & (BLOCK_BYTES - 1))); \
	})

INLINE bool is_pointer(u64 word)
{
	return !(word & 7) && word >= LOWEST_POINTER && !(word >> POINTER_BITS);
}

INLINE bool is_on_stack(struct reader *r, u64 address)
{
	return address - r->thread.stack_start < r->thread.stack_end - r->thread.stack_start;
}

// These two give 0 for memory that cannot be read.
INLINE u64 read_word(struct reader *r, u64 address)
{
	u64 word;
	read_memory(r, &word, sizeof(word), address);
	return word;
}

INLINE u32 read_u32(struct reader *r, u64 address)
{
	u32 value;
	read_memory(r, &value, sizeof(value), address);
	return value;
}

// Reads an object that may be smaller than `size`, so the bytes past its first page may be missing.
// Missing bytes are zero. Returns whether it has read anything.
INLINE bool read_object(struct reader *r, void *to, u64 size, u64 address)
{
	if (!read_memory(r, to, size, address))
		return 1;
	u64 in_page = SMALLEST_PAGE - address % SMALLEST_PAGE;
	OPAQUE(in_page);
	return in_page < size && !read_memory(r, to, in_page, address);
}

#define READ_BLOCK(r, size, address) read_object(r, (r)->block, size, address)

INLINE struct memo *memo_slot(struct memo *slots, u64 address)
{
	return &slots[(address * 0x9e3779b97f4a7c15ull >> 32) % MEMO_SLOTS];
}

// Returns the entry at `offset`, with room for the largest content.
INLINE struct entry *entry_at(struct reader *r, u64 offset)
{
	OPAQUE(offset);
	if (offset > OUTPUT_BYTES - sizeof(struct entry) - MAX_TABLE_BYTES)
		return 0;
	OPAQUE(offset);
	return (struct entry *)(r->output + offset);
}

// Returns the place for the entry's content.
INLINE void *add_entry(struct reader *r, enum entry_kind kind, u16 flags, u64 value, u32 length)
{
	struct entry *entry = entry_at(r, r->used);
	if (!entry)
		return 0;
	*entry = (struct entry){ kind, flags, length, value };
	r->used += sizeof(*entry) + ((length + 7) & ~7);
	return entry + 1;
}

INLINE bool is_full(struct reader *r)
{
	return r->frames >= MAX_FRAMES || r->used > OUTPUT_BYTES - MAX_TABLE_BYTES - MAX_FRAME_BYTES;
}

INLINE void add_anchor(struct reader *r, u64 address)
{
	add_entry(r, ANCHOR, 0, address, 0);
	r->last_anchor = address;
}

INLINE void add_boundary(struct reader *r)
{
	add_entry(r, BOUNDARY, 0, 0, 0);
}

INLINE void add_frame(struct reader *r)
{
	struct frame *frame = add_entry(r, FRAME, 0, 0, sizeof(*frame));
	if (frame)
		*frame = r->frame;
	r->frames++;
	r->state_frames++;
}

// Returns the offset of the bytes that were copied for `object`, or 0. All objects of one stack are
// alive at once, so an address stands for one of them. Nothing is remembered from stack to stack.
INLINE u32 find_copy(struct reader *r, u64 object)
{
	struct memo *memo = memo_slot(r->copied, object);
	return memo->address == object && memo->generation == r->copied_generation ? memo->value : 0;
}

// Copies bytes that belong to `object`, and returns their offset. A `unit` of 0 stands for text that
// ends with a zero byte before `size`.
INLINE u32 copy_bytes(struct reader *r, u64 object, u64 address, u64 size, u32 unit)
{
	u32 offset = r->used;
	size = size < MAX_TABLE_BYTES ? size : MAX_TABLE_BYTES;
	u8 *bytes = add_entry(r, BYTES, unit, 0, size);
	OPAQUE(size);
	if (!bytes || size > MAX_TABLE_BYTES)
		return 0;
	if (!unit) {
		read_object(r, bytes, size, address);
	} else if (read_memory(r, bytes, size, address)) {
		r->used = offset;
		return 0;
	}
	*memo_slot(r->copied, object) = (struct memo){ object, r->copied_generation, offset };
	return offset;
}

// An interpreter keeps its position in a register, and saves it only where it may be needed. A helper
// that it has called has either left that register alone or pushed it. Returns the position's distance
// from `code`, or 0 if neither the registers nor the innermost words of the stack point into the code.
GLOBAL int find_position(struct reader *r, u64 code, u64 size)
{
	static const u8 order[] = POSITION_REGISTERS;
	if (!r)
		return 0;
#pragma unroll
	for (u32 index = 0; index < COUNT(order); index++)
		if (r->thread.registers[order[index]] - code - 1 < size)
			return r->thread.registers[order[index]] - code;
	READ_BLOCK(r, BLOCK_BYTES, r->thread.stack_start);
#pragma nounroll
	for (u32 offset = 0; offset < BLOCK_BYTES; offset += sizeof(u64))
		if (*(u64 *)(r->block + offset) - code - 1 < size)
			return *(u64 *)(r->block + offset) - code;
	return 0;
}

// For a walk that has reached its end, and that only a frame's checks can show to have the right layout.
INLINE enum outcome done_if_any_frame(struct reader *r)
{
	return r->state_frames ? DONE : FAILED;
}

INLINE void begin_state(struct reader *r, u32 version)
{
	struct state *state = add_entry(r, STATE, r->state_flags, r->state, sizeof(*state));
	if (state)
		*state = (struct state){ r->language, version };
}

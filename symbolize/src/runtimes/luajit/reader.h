// Reads LuaJIT's frames, from a lua_State. They lie in the Lua stack, each right below its base: the
// function, and a link to the caller. The offsets are those of its headers. Only x86-64 has narrow references.
#pragma once
#include "../../scripts/reader.h"
#include "luajit.h"

struct luajit_layout {
	// References have 64 bits in the mode GC64, and otherwise 32.
	u8 is_wide;
	// Every object has its type here. A function has its kind in the next byte.
	u8 type;
	// These are in lua_State.
	u8 global, base, stack_end, stack, c_frame;
	// This is where a function has its bytecode, which follows its prototype.
	u8 bytecode;
	// These are in a prototype. The number of lines comes after the first.
	u8 size, code_size, source, first_line, lines;
	// These are in a C frame.
	u8 results, saved_pc;
};

static const struct luajit_layout luajit_layouts[] = {
	{ 1, 9, 16, 32, 48, 56, 80, 32, 104, 12, 64, 72, 80, LJ_WIDE_RESULTS, LJ_WIDE_SAVED_PC },
	{ 0, 5, 8, 16, 32, 36, 48, 16, 64, 8, 40, 44, 52, 16, 28 },
};

#define LJ_STRING 4
#define LJ_THREAD 6
#define LJ_PROTOTYPE 7
#define LJ_FUNCTION 8
#define LJ_SLOT 8ull
#define LJ_INSTRUCTION_BYTES 4
#define LJ_REFERENCE_BITS 47
#define LJ_C_FRAME_FLAGS 3ull
#define LJ_MAX_RESULTS 8000
#define LJ_MAX_ANCHORS 256
#define LJ_SOURCE_BYTES 512
// The low bits of a link give its kind. A link from Lua code is the return address.
#define LJ_LINK_KIND 3
#define LJ_LINK_FROM_C 1
#define LJ_LINK_CONTINUATION 2
#define LJ_LINK_VARARG 3
#define LJ_FFI_CALLBACK 1
// The instruction that calls a C function asks for 20 slots. Its opcode varies with the release.
#define LJ_LOWEST_C_CALL (20 << 8 | 80)
// This fails the checks of every base.
#define LJ_UNKNOWN_BASE 1

// Where the innermost frame is looked for. Outside a trace, each layout is tried with each of those
// before LJ_STARTS.
enum luajit_start {
	IN_INTERPRETER,
	// The frame's function or its link is being written, and the position is the caller's.
	BETWEEN_FUNCTIONS,
	// The register for the position has the size of the frame, and then the base of its caller.
	RETURNING_TO_C,
	IN_HELPER,
	AS_SAVED,
	LJ_STARTS,
	IN_TRACE,
};

enum luajit_check {
	ANY_FUNCTION,
	// Any function passes, and its position is yet to be found.
	POSITION_OF_HELPER,
	// If the function is a Lua function, `pc` has to lie in it.
	OWN_POSITION,
	// It has to be a Lua function as well.
	RETURN_ADDRESS,
};

struct luajit_walk {
	u64 base, bottom, c_frame;
	// The position in the frame at `base`, or 0.
	u64 pc;
	// The link that leads to the innermost frame, if that is not the one at `base`.
	u64 first_link;
	// The function that `frame` of the reader describes, with its code and its lines.
	u64 function, code, lines;
	u32 code_size, line_bytes, anchors;
	// An `enum luajit_check` for the frame at `base`.
	u32 check;
	// The frame at `base` is the one that a vararg function has copied.
	u32 is_copied;
};

INLINE const struct luajit_layout *luajit_layout(struct reader *r)
{
	return ROW(luajit_layouts, r->attempt / LJ_STARTS);
}

INLINE u64 luajit_reference(const struct luajit_layout *layout, u64 word)
{
	return word & (layout->is_wide ? (1ull << LJ_REFERENCE_BITS) - 1 : 0xffffffff);
}

#define LJ_REFERENCE(bytes, offset) luajit_reference(layout, FIELD(u64, bytes, offset))

INLINE bool is_luajit_state(struct reader *r)
{
	// A state has the kind of a C function, so that it can stand in for one.
	return *(u16 *)(r->state_bytes + 9) == (1 << 8 | LJ_THREAD) ||
	       *(u16 *)(r->state_bytes + 5) == (1 << 8 | LJ_THREAD);
}

// A state may be on the stack only once, in its C frame. Returns it if the stack's word `index` may
// be that place, and otherwise 0.
INLINE u64 luajit_state_at(struct reader *r, u64 index)
{
	bool is_narrow = index & 1;
	u64 at = index % CHUNK_WORDS, word = r->chunk[at];
	if (is_narrow && word >> 32 && word >> 32 < LOWEST_POINTER)
		return 0;
	// A neighbour in another chunk is taken to fit.
	u64 results_at = at + (LJ_WIDE_RESULTS - LJ_WIDE_STATE) / 8;
	u64 link_at = at + (LJ_PREVIOUS_C_FRAME - LJ_WIDE_STATE) / 8 - is_narrow;
	u32 results = results_at < CHUNK_WORDS ? r->chunk[results_at % CHUNK_WORDS] : 0;
	u64 link = link_at < CHUNK_WORDS ? r->chunk[link_at % CHUNK_WORDS] : 0;
	if (results > LJ_MAX_RESULTS || (link && !is_on_stack(r, link)))
		return 0;
	return is_narrow ? (u32)word : word;
}

// Sets the walk's base to that of the trace that runs on this state, or to 0. Builds keep that at different places in
// the global state, but always behind the current state and two instructions that call C functions.
GLOBAL int find_luajit_trace(struct reader *r)
{
	const struct luajit_layout *layout = r ? luajit_layout(r) : 0;
	if (!layout)
		return 0;
	struct luajit_walk *walk = (void *)r->walk;
	walk->base = LJ_UNKNOWN_BASE;
	READ_BLOCK(r, BLOCK_BYTES, LJ_REFERENCE(r->state_bytes, layout->global) + 192);
#pragma nounroll
	for (u32 offset = 0; offset < BLOCK_BYTES - 16; offset += 8) {
		u32 *calls = (u32 *)(r->block + offset);
		if (calls[0] - LJ_LOWEST_C_CALL < 32 && calls[1] - calls[0] <= 1) {
			bool is_current = LJ_REFERENCE(r->block, offset + 8) == r->state;
			walk->base = is_current ? LJ_REFERENCE(r->block, offset + 12 + 4 * layout->is_wide) : 0;
			break;
		}
	}
	return 0;
}

GLOBAL int begin_luajit(struct reader *r)
{
	const struct luajit_layout *layout = r ? luajit_layout(r) : 0;
	if (!layout)
		return DONE;
	struct luajit_walk *walk = (void *)r->walk;
	u64 *registers = r->thread.registers;
	u64 c_frame = walk->c_frame = FIELD(u64, r->state_bytes, layout->c_frame) & ~LJ_C_FRAME_FLAGS;
	if (FIELD(u8, r->state_bytes, layout->type) != LJ_THREAD || !is_on_stack(r, c_frame))
		return FAILED;
	u64 stack_end = LJ_REFERENCE(r->state_bytes, layout->stack_end);
	walk->bottom = LJ_REFERENCE(r->state_bytes, layout->stack) + (1 + layout->is_wide) * LJ_SLOT;
	u64 depth = c_frame - registers[LJ_STACK_POINTER];
	bool is_interpreting = depth <= sizeof(u64);
	// A trace leaves both the registers and the saved base out of date.
	find_luajit_trace(r);
	switch (walk->base ? IN_TRACE : r->attempt % LJ_STARTS) {
	case IN_TRACE:
		break;
	case IN_INTERPRETER:
		walk->base = is_interpreting ? registers[LJ_BASE_REGISTER] : 0;
		walk->pc = registers[LJ_PC_REGISTER];
		walk->check = OWN_POSITION;
		break;
	case BETWEEN_FUNCTIONS:
		walk->base = is_interpreting ? registers[LJ_BASE_REGISTER] : 0;
		walk->first_link = registers[LJ_PC_REGISTER];
		break;
	case RETURNING_TO_C:
		walk->base = registers[LJ_PC_REGISTER];
		if (walk->base < LOWEST_POINTER)
			walk->base = registers[LJ_BASE_REGISTER] - (walk->base & ~7ull);
		walk->base = is_interpreting ? walk->base : 0;
		walk->check = OWN_POSITION;
		break;
	case IN_HELPER:
		walk->base = luajit_helper_base(r, c_frame, walk->bottom, stack_end);
		walk->pc = registers[LJ_PC_REGISTER];
		walk->check = depth ? POSITION_OF_HELPER : OWN_POSITION;
		break;
	default:
		walk->base = LJ_REFERENCE(r->state_bytes, layout->base);
		// While the interpreter runs, the saved base may be that of a frame that has returned.
		walk->check = depth ? ANY_FUNCTION : OWN_POSITION;
		walk->pc = !depth ? registers[LJ_PC_REGISTER] :
				    luajit_reference(layout, read_word(r, c_frame + layout->saved_pc));
	}
	if (walk->base <= walk->bottom || walk->base > stack_end || walk->base % LJ_SLOT)
		return FAILED;
	begin_state(r, 201);
	return GO_ON;
}

INLINE u32 copy_luajit_source(struct reader *r, const struct luajit_layout *layout, u64 string)
{
	u32 known = find_copy(r, string);
	if (known)
		return known;
	READ_BLOCK(r, 24, string);
	if (FIELD(u8, r->block, layout->type) != LJ_STRING)
		return 0;
	// With narrow references, builds from before 2020 have text where later ones have the length.
	u64 header = layout->is_wide ? 24 : r->block[19] ? 16 : 20;
	return copy_bytes(r, string, string + header, LJ_SOURCE_BYTES, 0);
}

// Describes the prototype of this bytecode in the reader's frame, and returns whether there is one.
GLOBAL int read_luajit_prototype(struct reader *r, u64 code)
{
	const struct luajit_layout *layout = r ? luajit_layout(r) : 0;
	if (!layout)
		return 0;
	struct luajit_walk *walk = (void *)r->walk;
	READ_BLOCK(r, 88, code - layout->size);
	if (FIELD(u8, r->block, layout->type) != LJ_PROTOTYPE)
		return 0;
	u32 line_count = FIELD(u32, r->block, layout->first_line + 4);
	walk->code = code;
	walk->code_size = FIELD(u32, r->block, layout->code_size);
	walk->lines = LJ_REFERENCE(r->block, layout->lines);
	walk->line_bytes = line_count < 1 << 8 ? 1 : line_count < 1 << 16 ? 2 : 4;
	r->frame = (struct frame){ .first_line = FIELD(u32, r->block, layout->first_line) };
	r->frame.file = copy_luajit_source(r, layout, LJ_REFERENCE(r->block, layout->source));
	return 1;
}

// Adds the frame of a function, unless it is a built-in or a C function. Returns whether it is valid.
GLOBAL int add_luajit_frame(struct reader *r, u64 function)
{
	const struct luajit_layout *layout = r ? luajit_layout(r) : 0;
	if (!layout || !function)
		return 0;
	struct luajit_walk *walk = (void *)r->walk;
	if (function != walk->function) {
		READ_BLOCK(r, 48, function);
		u8 type = FIELD(u8, r->block, layout->type), kind = FIELD(u8, r->block, layout->type + 1);
		if (type != LJ_FUNCTION && type != LJ_THREAD)
			return 0;
		if (kind)
			return walk->check != RETURN_ADDRESS;
		if (!read_luajit_prototype(r, LJ_REFERENCE(r->block, layout->bytecode)))
			return 0;
		walk->function = function;
	}
	if (walk->check == POSITION_OF_HELPER)
		walk->pc = walk->code + (u32)find_position(r, walk->code, (u64)walk->code_size * LJ_INSTRUCTION_BYTES);
	u64 position = (walk->pc - walk->code) / LJ_INSTRUCTION_BYTES;
	bool has_position = position <= walk->code_size && (position || walk->check != POSITION_OF_HELPER);
	if (walk->check >= OWN_POSITION && !has_position)
		return 0;
	r->frame.line = 0;
	// The first instruction is the function's header, which has no entry in the table.
	if (has_position && walk->lines) {
		u64 entry = position < 2 ? 0 : read_u32(r, walk->lines + (position - 2) * walk->line_bytes);
		r->frame.line = r->frame.first_line + (entry & ((1ull << walk->line_bytes * 8) - 1));
	}
	// Some built-ins are bytecode, and have no first line.
	if (r->frame.first_line != ~0u && !walk->is_copied)
		add_frame(r);
	return 1;
}

GLOBAL int walk_luajit(struct reader *r)
{
	const struct luajit_layout *layout = r ? luajit_layout(r) : 0;
	if (!layout)
		return FAILED;
	struct luajit_walk *walk = (void *)r->walk;
	if (walk->c_frame) {
		// A C frame with a negative number of results runs no Lua code.
		if ((int)read_u32(r, walk->c_frame + layout->results) >= 0)
			add_anchor(r, walk->c_frame);
		walk->c_frame = read_word(r, walk->c_frame + LJ_PREVIOUS_C_FRAME) & ~LJ_C_FRAME_FLAGS;
		return ++walk->anchors < LJ_MAX_ANCHORS ? GO_ON : FAILED;
	}
	if (walk->base <= walk->bottom)
		return walk->base == walk->bottom ? DONE : FAILED;
	// These are a continuation, its position, the function and the link. They may start before the stack.
	u64 slots[4];
	if (layout->is_wide) {
		read_memory(r, slots, sizeof(slots), walk->base - sizeof(slots));
	} else {
		u32 *halves = (u32 *)r->block;
		READ_BLOCK(r, 16, walk->base - 16);
		slots[0] = halves[0], slots[1] = halves[1], slots[2] = halves[2], slots[3] = halves[3];
	}
	u64 link = walk->first_link ?: slots[3];
	if (!walk->first_link && !add_luajit_frame(r, luajit_reference(layout, slots[2])))
		return FAILED;
	walk->first_link = walk->pc = 0;
	walk->check = ANY_FUNCTION;
	walk->is_copied = (link & 7) == LJ_LINK_VARARG;
	u64 size = link & ~7ull;
	if (!(link & LJ_LINK_KIND)) {
		// The call instruction names the slot of the function.
		u8 slot = read_u32(r, link - LJ_INSTRUCTION_BYTES) >> 8;
		size = (slot + 1 + layout->is_wide) * LJ_SLOT;
		walk->pc = link;
		walk->check = RETURN_ADDRESS;
	} else if ((link & 7) == LJ_LINK_CONTINUATION && slots[0] != LJ_FFI_CALLBACK) {
		walk->pc = slots[1];
	} else if ((link & LJ_LINK_KIND) == LJ_LINK_FROM_C || (link & 7) == LJ_LINK_CONTINUATION) {
		add_boundary(r);
	}
	if (!size || size > walk->base)
		return FAILED;
	walk->base -= size;
	return GO_ON;
}

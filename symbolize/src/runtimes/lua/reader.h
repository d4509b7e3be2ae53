// Reads the frames of Lua 5.1 to 5.5, from a lua_State. The offsets are those of its headers, for 64
// bits. The choice of number types in luaconf.h changes none of them.
#pragma once
#include "../../scripts/reader.h"

struct lua_layout {
	u16 version;
	// These are in lua_State.
	u8 status, call, first_call, error_jump;
	// These are in CallInfo.
	u8 function, saved_pc, call_status;
	// This is where a closure has its prototype.
	u8 prototype;
	// These are in Proto.
	u8 type, code, code_size, lines, first_line, source;
};

static const struct lua_layout lua_layouts[] = {
	{ 504, 10, 32, 96, 88, 0, 32, 60, 24, 10, 64, 24, 88, 44, 112 },
	// This is 5.5, which only has its status elsewhere.
	{ 504, 11, 32, 96, 88, 0, 32, 60, 24, 10, 64, 24, 88, 44, 112 },
	// These are 5.4.1 and 5.4.2.
	{ 504, 10, 32, 88, 80, 0, 32, 60, 24, 10, 64, 24, 88, 44, 112 },
	{ 503, 12, 32, 96, 88, 0, 40, 66, 24, 9, 56, 24, 72, 40, 104 },
	{ 502, 10, 32, 128, 112, 0, 56, 34, 24, 9, 24, 88, 40, 104, 72 },
	{ 501, 10, 40, 80, 168, 8, 24, 0, 32, 9, 24, 80, 40, 96, 64 },
};

// Objects and values both have their type here.
#define LUA_TYPE 8
#define LUA_STRING 4
#define LUA_LONG_STRING 0x14
#define LUA_FUNCTION 6
#define LUA_THREAD 8
#define LUA_SCRIPT_CLOSURE 0x46
#define LUA_LIGHT_FUNCTION 0x16
#define LUA_C_CLOSURE 0x66
#define LUA_STRING_CONTENT 24
#define LUA_PREVIOUS_CALL 16
#define LUA_INSTRUCTION_BYTES 4
// In 5.1 the calls are an array, and the state has the innermost one's position.
#define LUA_CALL_BYTES_IN_501 40
#define LUA_SAVED_PC_IN_501 48
#define LUA_IS_C_IN_501 10
// From 5.4 on, a line is a sum of differences, which starts at an entry of a second table.
#define LUA_ABSOLUTE_LINES 96
#define LUA_ABSOLUTE_LINE_COUNT 40
// Lua refuses to nest more than 200 calls from C.
#define LUA_MAX_ANCHORS 256
// A chunk's name may be its whole source, of which the start is enough to tell chunks apart.
#define LUA_SOURCE_BYTES 512

struct lua_walk {
	u64 call, first_call;
	// The record of the next protected call, which is on the native stack.
	u64 error_jump;
	// The closure that `frame` of the reader describes, with its code and its lines.
	u64 closure, code, lines;
	u32 code_size, anchors, has_begun;
};

INLINE const struct lua_layout *lua_layout(struct reader *r)
{
	return ROW(lua_layouts, r->attempt);
}

INLINE bool is_lua_state(struct reader *r)
{
	return r->state_bytes[LUA_TYPE] == LUA_THREAD;
}

GLOBAL int begin_lua(struct reader *r)
{
	const struct lua_layout *layout = r ? lua_layout(r) : 0;
	if (!layout)
		return DONE;
	struct lua_walk *walk = (void *)r->walk;
	walk->call = FIELD(u64, r->state_bytes, layout->call);
	walk->first_call = layout->version == 501 ? FIELD(u64, r->state_bytes, layout->first_call) :
						    r->state + layout->first_call;
	walk->error_jump = FIELD(u64, r->state_bytes, layout->error_jump);
	// A coroutine that is suspended or dead keeps its frames, and so does a state of another thread.
	if (walk->error_jump ? !is_on_stack(r, walk->error_jump) : FIELD(u8, r->state_bytes, layout->status))
		return FAILED;
	begin_state(r, layout->version);
	return GO_ON;
}

INLINE u32 copy_lua_source(struct reader *r, u64 string)
{
	u32 known = find_copy(r, string);
	if (known || !string)
		return known;
	READ_BLOCK(r, 32, string);
	u8 type = r->block[LUA_TYPE];
	// In 5.5, a long string points to its text.
	u64 first = *(u64 *)(r->block + LUA_STRING_CONTENT);
	bool is_indirect = type == LUA_LONG_STRING && !(first >> POINTER_BITS);
	if (type != LUA_STRING && type != LUA_LONG_STRING)
		return 0;
	return copy_bytes(r, string, is_indirect ? first : string + LUA_STRING_CONTENT, LUA_SOURCE_BYTES, 0);
}

// Describes a prototype in the reader's frame, and returns whether it is one.
GLOBAL int read_lua_prototype(struct reader *r, u64 prototype)
{
	const struct lua_layout *layout = r ? lua_layout(r) : 0;
	if (!layout)
		return 0;
	struct lua_walk *walk = (void *)r->walk;
	READ_BLOCK(r, 120, prototype);
	if (r->block[LUA_TYPE] != layout->type)
		return 0;
	walk->code = FIELD(u64, r->block, layout->code);
	walk->code_size = FIELD(u32, r->block, layout->code_size);
	u64 lines = walk->lines = FIELD(u64, r->block, layout->lines);
	r->frame = (struct frame){ .first_line = FIELD(u32, r->block, layout->first_line) };
	if (layout->version >= 504 && lines) {
		u64 absolute = *(u64 *)(r->block + LUA_ABSOLUTE_LINES);
		u64 size = *(u32 *)(r->block + LUA_ABSOLUTE_LINE_COUNT) * 8ull;
		r->frame.tables[0] = find_copy(r, lines) ?: copy_bytes(r, lines, lines, walk->code_size, 1);
		if (size)
			r->frame.tables[1] = find_copy(r, absolute) ?: copy_bytes(r, absolute, absolute, size, 8);
	}
	r->frame.file = copy_lua_source(r, FIELD(u64, r->block, layout->source));
	return 1;
}

GLOBAL int walk_lua(struct reader *r)
{
	const struct lua_layout *layout = r ? lua_layout(r) : 0;
	if (!layout)
		return FAILED;
	struct lua_walk *walk = (void *)r->walk;
	if (walk->error_jump) {
		add_anchor(r, walk->error_jump);
		walk->error_jump = read_word(r, walk->error_jump);
		return ++walk->anchors < LUA_MAX_ANCHORS ? GO_ON : FAILED;
	}
	if (walk->call == walk->first_call)
		return done_if_any_frame(r);
	if (!is_pointer(walk->call))
		return FAILED;
	bool is_501 = layout->version == 501, is_innermost = !walk->has_begun;
	// The innermost call may be only partly set up, or its results may have replaced its function.
	enum outcome if_invalid = is_innermost ? GO_ON : FAILED;
	walk->has_begun = 1;
	READ_BLOCK(r, 72, walk->call);
	walk->call = is_501 ? walk->call - LUA_CALL_BYTES_IN_501 : *(u64 *)(r->block + LUA_PREVIOUS_CALL);
	u64 pc = FIELD(u64, r->block, layout->saved_pc);
	u32 status = FIELD(u32, r->block, layout->call_status);
	READ_BLOCK(r, 16, FIELD(u64, r->block, layout->function));
	u64 closure = *(u64 *)r->block;
	u8 type = r->block[LUA_TYPE];
	if (!is_501 && (type == LUA_LIGHT_FUNCTION || type == LUA_C_CLOSURE)) {
		add_boundary(r);
		return GO_ON;
	}
	if (!closure || type != (is_501 ? LUA_FUNCTION : LUA_SCRIPT_CLOSURE))
		return if_invalid;
	if (closure != walk->closure) {
		READ_BLOCK(r, 40, closure);
		if (is_501 && r->block[LUA_IS_C_IN_501]) {
			add_boundary(r);
			return GO_ON;
		}
		if (!read_lua_prototype(r, FIELD(u64, r->block, layout->prototype)))
			return if_invalid;
		walk->closure = closure;
	}
	if (is_501 && is_innermost)
		pc = *(u64 *)(r->state_bytes + LUA_SAVED_PC_IN_501);
	u64 position = (pc - walk->code) / LUA_INSTRUCTION_BYTES;
	// 5.2 and 5.3 save their position at every instruction.
	if (is_innermost && !r->frames && (is_501 || layout->version >= 504))
		position = (u32)find_position(r, walk->code, (u64)walk->code_size * LUA_INSTRUCTION_BYTES) / LUA_INSTRUCTION_BYTES ?: position;
	if (position > walk->code_size || (is_innermost && !position))
		return if_invalid;
	u64 index = position ? position - 1 : 0;
	r->frame.instruction = index;
	// 5.1 has no flag for a call from C, but the caller's instruction tells.
	r->frame.status = is_501 ? read_u32(r, walk->code + index * LUA_INSTRUCTION_BYTES) : status;
	if (layout->version < 504 && walk->lines)
		r->frame.line = read_u32(r, walk->lines + index * sizeof(u32));
	add_frame(r);
	return GO_ON;
}

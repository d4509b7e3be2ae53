// Reads CPython's frames, from a thread state. The offsets are those of its headers, for 64 bits.
#pragma once
#include "../../scripts/reader.h"

struct python_layout {
	u16 version;
	// A free-threaded build has this many more bytes in each object's header.
	u8 extra;
	// These are in PyThreadState. `top` is the innermost frame, or in 3.11 and 3.12 a _PyCFrame.
	u8 thread_id, top;
	// These are in a frame. In 3.10, `owner` is the frame's state.
	u8 previous, code, instruction, owner;
	// These are in PyCodeObject. `size` is its size without the bytecode, which follows it.
	u8 first_line, file, name, lines, first_traceable, size;
	// The headers of strings with ASCII and with other text, and the position of their kind.
	u8 ascii, unicode, kind_shift;
};

static const struct python_layout python_layouts[] = {
	{ 310, 0, 176, 24, 24, 32, 96, 108, 40, 104, 112, 120, 0, 176, 48, 72, 2 },
	{ 311, 0, 152, 56, 48, 32, 56, 69, 72, 112, 128, 136, 168, 184, 48, 72, 2 },
	{ 312, 0, 136, 56, 8, 0, 56, 70, 68, 112, 128, 136, 176, 192, 40, 56, 2 },
	{ 313, 0, 152, 72, 8, 0, 56, 70, 68, 112, 128, 136, 184, 200, 40, 56, 2 },
	{ 314, 0, 152, 72, 8, 0, 56, 74, 68, 112, 128, 136, 192, 208, 40, 56, 2 },
	{ 315, 0, 176, 72, 8, 0, 56, 74, 68, 112, 128, 136, 192, 208, 40, 56, 2 },
	{ 313, 16, 152, 72, 8, 0, 56, 70, 84, 128, 144, 152, 200, 216, 56, 72, 2 },
	{ 314, 16, 152, 72, 8, 0, 56, 78, 84, 128, 144, 152, 208, 232, 56, 72, 8 },
	{ 315, 16, 176, 72, 8, 0, 56, 78, 84, 128, 144, 152, 208, 232, 56, 72, 8 },
};

#define PY_CFRAME_IN_310 48
#define PY_STATE_BYTES_IN_310 280
// These four come after the header's extra bytes.
#define PY_TYPE 8
#define PY_LENGTH 16
#define PY_BASIC_SIZE 32
#define PY_CONTENT 32
// Where each thread has its own bytecode, a frame has its index and a code object their list.
#define PY_BYTECODE_INDEX 72
#define PY_BYTECODE_COPIES 224
#define PY_POINTER_TAG 3ull
#define PY_OWNED_BY_GENERATOR 1
#define PY_OWNED_BY_INTERPRETER 3
#define PY_SUSPENDED_IN_310 -1
#define PY_RETURNED_IN_310 1
#define PY_CODE_UNIT 2

struct python_walk {
	u64 frame;
	// Up to 3.11, each call of the interpreter has a record on the native stack. This is the current
	// one, the next, and that one's innermost frame.
	u64 cframe, next_cframe, next_frame;
	// The type of code objects, once it is checked.
	u64 code_type;
	// The code object that `frame` of the reader describes.
	u64 code;
	u32 code_units, first_traceable;
	u32 has_begun;
};

INLINE const struct python_layout *python_layout(struct reader *r)
{
	return ROW(python_layouts, r->attempt);
}

// A state has its thread's `pthread_t`.
INLINE bool is_python_state(struct reader *r)
{
	if (!r->thread.thread_pointer)
		return 0;
#pragma unroll
	for (u32 index = 0; index < 3; index++) {
		u32 offset = python_layouts[index].thread_id;
		if (IS_OWN_PTHREAD(*(u64 *)(r->state_bytes + offset), r->thread.thread_pointer)) {
			r->thread_id_offset = r->thread_id_offset ?: offset;
			return 1;
		}
	}
	return 0;
}

INLINE void enter_cframe(struct reader *r, struct python_walk *walk, u64 cframe)
{
	walk->cframe = cframe;
	walk->next_cframe = read_word(r, cframe + 16);
	walk->next_frame = read_word(r, walk->next_cframe + 8);
}

GLOBAL int begin_python(struct reader *r)
{
	const struct python_layout *layout = r ? python_layout(r) : 0;
	if (!layout)
		return DONE;
	struct python_walk *walk = (void *)r->walk;
	if (!r->state_flags && !IS_OWN_PTHREAD(FIELD(u64, r->state_bytes, layout->thread_id), r->thread.thread_pointer))
		return FAILED;
	u64 top = walk->frame = FIELD(u64, r->state_bytes, layout->top);
	if (!is_pointer(top))
		return FAILED;
	if (layout->version == 310) {
		walk->cframe = *(u64 *)(r->state_bytes + PY_CFRAME_IN_310);
	} else if (layout->version == 311) {
		walk->frame = read_word(r, top + 8);
		enter_cframe(r, walk, top);
	} else if (layout->version == 312) {
		walk->frame = read_word(r, top);
	}
	begin_state(r, layout->version);
	return GO_ON;
}

GLOBAL int copy_python_string(struct reader *r, u64 string)
{
	const struct python_layout *layout = r ? python_layout(r) : 0;
	if (!layout)
		return 0;
	u32 known = find_copy(r, string);
	if (known)
		return known;
	READ_BLOCK(r, 56, string);
	u32 state = FIELD(u32, r->block, PY_CONTENT + layout->extra) >> layout->kind_shift;
	u32 unit = state & 7;
	bool is_compact = state & 8, is_ascii = state & 16;
	u64 size = FIELD(u64, r->block, PY_LENGTH + layout->extra) * unit;
	if (!is_compact || !unit)
		return 0;
	return copy_bytes(r, string, string + (is_ascii ? layout->ascii : layout->unicode),
			  size < MAX_NAME_BYTES ? size : MAX_NAME_BYTES, unit);
}

// Describes a code object in the reader's frame, and returns whether it is one.
GLOBAL int read_python_code(struct reader *r, u64 code)
{
	const struct python_layout *layout = r ? python_layout(r) : 0;
	if (!layout)
		return 0;
	struct python_walk *walk = (void *)r->walk;
	READ_BLOCK(r, 216, code);
	u64 type = FIELD(u64, r->block, PY_TYPE + layout->extra);
	// The type's name may be on a page that is not present, so its sizes identify it.
	if (!type || type != walk->code_type) {
		u64 sizes[2];
		read_memory(r, sizes, sizeof(sizes), type + PY_BASIC_SIZE + layout->extra);
		if (sizes[0] != layout->size || sizes[1] != (layout->version == 310 ? 0 : PY_CODE_UNIT))
			return 0;
	}
	walk->code_type = type;
	walk->code = code;
	walk->code_units = FIELD(u32, r->block, PY_LENGTH + layout->extra);
	walk->first_traceable = FIELD(u32, r->block, layout->first_traceable);
	r->frame = (struct frame){ .first_line = FIELD(u32, r->block, layout->first_line) };
	u64 file = FIELD(u64, r->block, layout->file), lines = FIELD(u64, r->block, layout->lines);
	r->frame.name = copy_python_string(r, FIELD(u64, r->block, layout->name));
	r->frame.file = copy_python_string(r, file);
	r->frame.tables[0] = find_copy(r, lines) ?: copy_bytes(r, lines, lines + PY_CONTENT + layout->extra,
							       read_word(r, lines + PY_LENGTH + layout->extra), 1);
	return 1;
}

// Adds the next call of the interpreter in 3.10, and returns whether there was one. The last record
// is part of the thread state, and its link is not initialized.
INLINE bool add_cframe_of_310(struct reader *r, struct python_walk *walk)
{
	if (!walk->cframe || walk->cframe - r->state < PY_STATE_BYTES_IN_310)
		return 0;
	add_anchor(r, walk->cframe);
	walk->cframe = read_word(r, walk->cframe + 8);
	return 1;
}

// Returns whether the index of the frame's instruction lies in its code.
INLINE bool locate_instruction(struct reader *r, struct python_walk *walk, u64 bytecode, u64 instruction)
{
	// Up to 3.12, a frame that has not started points before its code.
	u64 distance = instruction + PY_CODE_UNIT - bytecode;
	r->frame.instruction = distance / PY_CODE_UNIT - 1;
	return distance / PY_CODE_UNIT <= walk->code_units;
}

GLOBAL int walk_python(struct reader *r)
{
	const struct python_layout *layout = r ? python_layout(r) : 0;
	if (!layout)
		return FAILED;
	struct python_walk *walk = (void *)r->walk;
	u64 frame = walk->frame;
	if (r->state_flags && r->state_frames)
		return DONE;
	if (layout->version == 311 && frame == walk->next_frame && walk->next_cframe) {
		add_boundary(r);
		add_anchor(r, walk->cframe);
		enter_cframe(r, walk, walk->next_cframe);
		return GO_ON;
	}
	if (!frame)
		return layout->version == 310 && r->state_frames && add_cframe_of_310(r, walk) ? GO_ON : done_if_any_frame(r);
	if (!is_pointer(frame))
		return FAILED;
	READ_BLOCK(r, 112, frame);
	walk->frame = FIELD(u64, r->block, layout->previous);
	u64 code = FIELD(u64, r->block, layout->code) & ~PY_POINTER_TAG;
	u64 instruction = FIELD(u64, r->block, layout->instruction);
	u32 copy = *(u32 *)(r->block + PY_BYTECODE_INDEX);
	int owner = FIELD(signed char, r->block, layout->owner);
	bool is_innermost = !walk->has_begun;
	walk->has_begun = 1;
	// From 3.12 on, each call of the interpreter puts a frame of its own on the native stack.
	if (layout->version >= 312 && owner >= PY_OWNED_BY_INTERPRETER) {
		add_boundary(r);
		add_anchor(r, frame);
		return GO_ON;
	}
	if (!code || (code != walk->code && !read_python_code(r, code)))
		return FAILED;
	if (layout->version == 310) {
		r->frame.instruction = instruction;
		// A frame that has finished stays the innermost a little longer than its record lasts.
		if (is_innermost && (owner == PY_RETURNED_IN_310 || owner == PY_SUSPENDED_IN_310))
			return GO_ON;
		add_frame(r);
		add_boundary(r);
		add_cframe_of_310(r, walk);
		return GO_ON;
	}
	u64 bytecode = code + layout->size;
	if (layout->size > PY_BYTECODE_COPIES && copy)
		bytecode = read_word(r, read_word(r, code + PY_BYTECODE_COPIES) + 8 + copy * 8ull);
	// A frame changes to the thread's own bytecode in two steps.
	if (!locate_instruction(r, walk, bytecode, instruction) &&
	    !locate_instruction(r, walk, code + layout->size, instruction))
		return is_innermost ? GO_ON : FAILED;
	// As in a traceback, a frame that has not reached its first line is left out. That hides the
	// interpreter's own helper frames too.
	if (owner == PY_OWNED_BY_GENERATOR || r->frame.instruction >= (int)walk->first_traceable)
		add_frame(r);
	return GO_ON;
}

// The GIL's record has a time, the state of its last holder, whether it is locked, and a counter.
// Two of glibc's condition variables follow, each with a mutex.
#define GIL_HEADER_BYTES 32
#define GIL_BYTES 208

// Reports a wait for the GIL. Returns whether another thread holds it, whose state is then loaded.
GLOBAL int find_gil(struct reader *r)
{
	if (!r)
		return 0;
	u64 futex = r->thread.futex;
	r->thread.futex = 0;
	if (!futex || !r->thread_id_offset)
		return 0;
	// The GIL's place in the runtime changes from release to release, but the futex lies inside it.
	if (read_memory(r, r->block, GIL_BYTES, (futex & ~7ull) + 8 - GIL_BYTES))
		return 0;
	u64 holder = 0, thread = 0, is_locked = 0;
#pragma nounroll
	for (u32 offset = 0; offset < GIL_BYTES - GIL_HEADER_BYTES; offset += 8) {
		u64 *gil = (u64 *)(r->block + offset);
		is_locked = (u32)gil[2];
		if (gil[0] - 1 >= 1ull << 32 || is_locked > 1 || !is_pointer(gil[1]))
			continue;
		// A state has a `pthread_t`, whose record points to itself.
		thread = read_word(r, gil[1] + r->thread_id_offset);
		if (thread && read_word(r, thread + PTHREAD_SELF) == thread + PTHREAD_SELF_DISTANCE) {
			holder = gil[1];
			break;
		}
	}
	if (!holder)
		return 0;
	read_object(r, r->state_bytes, GIL_BYTES, holder);
	bool is_held = is_locked && !IS_OWN_PTHREAD(thread, r->thread.thread_pointer);
	add_entry(r, LOCK_WAIT, 0, is_held ? read_u32(r, thread + PTHREAD_TID) : 0, 0);
	r->state = holder;
	r->state_flags = STATE_OF_HOLDER;
	return is_held;
}

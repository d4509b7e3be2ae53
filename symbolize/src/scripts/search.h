// Finds the interpreters' states that a thread's stack points to, and has each language's reader walk
// them. It needs no symbol and no setup, so it works from a program's first instruction on.
//
// A language provides a test of a state's first bytes, and two functions. `begin` starts an attempt
// with one layout, or returns DONE if none is left. `walk` reads one frame. An attempt that fails
// leaves nothing in the output.
#pragma once
#include "../runtimes/lua/reader.h"
#include "../runtimes/luajit/reader.h"
#include "../runtimes/python/reader.h"

#define ALL_LANGUAGES (PYTHON | LUA | LUAJIT)
// After this much of the stack, or after following this many pointers, the search skips to the outer end.
// The state of the outermost script is there.
#define INNER_BYTES (96 << 10)
#define INNER_CANDIDATES 512
#define OUTER_BYTES (32 << 10)
// A read that fails takes a page fault, with interrupts off. The search skips to the outer end after
// half this many, and ends after all.
#define MAX_UNREADABLE 128
// This bounds a walk that goes in a circle without giving frames.
#define MAX_STEPS (32 << 10)
#define CHUNK_BYTES (CHUNK_WORDS * sizeof(u64))
#define STATE_BYTES 192

enum phase { SEARCH, BEGIN, WALK };

// A state is passed from function to function, so it is on the stack several times. A pointer counts
// only at its second sighting, which spares most reads.
INLINE bool is_due(struct reader *r, u64 pointer, u32 sightings)
{
	struct memo *memo = memo_slot(r->seen, pointer);
	if (memo->address != pointer || memo->generation != r->seen_generation)
		*memo = (struct memo){ pointer, r->seen_generation, 0 };
	u32 before = memo->value;
	memo->value += sightings;
	return before < 2 && memo->value >= 2;
}

INLINE void try_state(struct reader *r, enum language language)
{
	r->language = language;
	r->attempt = 0;
	r->phase = BEGIN;
}

GLOBAL int consider(struct reader *r, u64 pointer, u32 sightings)
{
	if (!r || !is_pointer(pointer) || is_on_stack(r, pointer) || !is_due(r, pointer, sightings))
		return 0;
	r->state = pointer;
	r->candidates++;
	r->unreadable += !read_object(r, r->state_bytes, STATE_BYTES, pointer);
	u64 languages = r->thread.languages;
	if ((languages & PYTHON) && is_python_state(r))
		try_state(r, PYTHON);
	else if ((languages & LUA) && is_lua_state(r))
		try_state(r, LUA);
	else if ((languages & LUAJIT) && is_luajit_state(r))
		try_state(r, LUAJIT);
	return 0;
}

// Moves on to the next word that may be a pointer.
GLOBAL int search_stack(struct reader *r)
{
	if (!r)
		return DONE;
	struct script_thread *thread = &r->thread;
	bool has_seen_enough = r->cursor - thread->stack_start >= INNER_BYTES || r->candidates >= INNER_CANDIDATES ||
			       r->unreadable >= MAX_UNREADABLE / 2;
	if (has_seen_enough && r->cursor + OUTER_BYTES < thread->stack_end)
		r->cursor = (thread->stack_end - OUTER_BYTES) & ~7ull;
	if (r->cursor >= thread->stack_end || r->unreadable >= MAX_UNREADABLE) {
		if (!find_gil(r))
			return DONE;
		try_state(r, PYTHON);
		return GO_ON;
	}
	u64 chunk = r->cursor & ~(CHUNK_BYTES - 1);
	// A large local that was never touched leaves pages that are not there, and a read that fails is slow.
	if (r->chunk_address != chunk && read_memory(r, r->chunk, CHUNK_BYTES, chunk)) {
		r->cursor = (chunk | (SMALLEST_PAGE - 1)) + 1;
		return GO_ON;
	}
	r->chunk_address = chunk;
	u64 index = r->cursor / sizeof(u64), word;
	// Most words are zeros, small numbers or text, and this passes over them cheaply.
#pragma nounroll
	for (u32 skipped = 0;; skipped++, index++) {
		word = r->chunk[index % CHUNK_WORDS];
		if ((word >= LOWEST_POINTER && !(word & 7)) || skipped == 31 || index % CHUNK_WORDS == CHUNK_WORDS - 1)
			break;
	}
	r->cursor = (index + 1) * sizeof(u64);
	u64 in_c_frame = thread->languages & LUAJIT ? luajit_state_at(r, index) : 0;
	consider(r, in_c_frame ?: word, in_c_frame ? 2 : 1);
	return GO_ON;
}

INLINE void end_attempt(struct reader *r, enum outcome outcome)
{
	if (outcome == FAILED) {
		r->used = r->state_offset;
		r->frames -= r->state_frames;
		r->copied_generation++;
		r->attempt++;
		r->phase = BEGIN;
		return;
	}
	r->phase = SEARCH;
	// No other state of Python lies among this one's frames, and their words are many.
	if (r->thread.languages == PYTHON && r->last_anchor > r->cursor)
		r->cursor = r->last_anchor & ~7ull;
}

// Does a small part of the work, and returns whether all is done.
INLINE bool take_step(struct reader *r)
{
	int outcome;
	switch (r->phase) {
	case SEARCH:
		return search_stack(r) == DONE;
	case BEGIN:
		if (is_full(r))
			return 1;
		r->state_offset = r->used;
		r->state_frames = r->last_anchor = 0;
		__builtin_memset(r->walk, 0, sizeof(r->walk));
		outcome = r->language == PYTHON ? begin_python(r) : r->language == LUA ? begin_lua(r) : begin_luajit(r);
		r->phase = outcome == GO_ON ? WALK : outcome == DONE ? SEARCH : BEGIN;
		r->attempt += outcome == FAILED;
		return 0;
	default:
		if (is_full(r)) {
			struct entry *state = entry_at(r, r->state_offset);
			if (state)
				state->flags |= STATE_CUT;
			r->phase = SEARCH;
			return 1;
		}
		outcome = r->language == PYTHON ? walk_python(r) : r->language == LUA ? walk_lua(r) : walk_luajit(r);
		if (outcome != GO_ON)
			end_attempt(r, outcome);
		return 0;
	}
}

// Call this once `thread` is set, then `take_step` at most MAX_STEPS times, and then `end_reading`.
INLINE void begin_reading(struct reader *r)
{
	r->cursor = r->thread.stack_start & ~7ull;
	r->chunk_address = 1;
	r->used = r->frames = r->candidates = r->unreadable = r->state_flags = 0;
	r->thread_id_offset = 0;
	r->seen_generation++;
	r->copied_generation++;
	r->phase = SEARCH;
	// A register counts as a first sighting.
#pragma nounroll
	for (u32 index = 0; index < COUNT(r->thread.registers); index++) {
		u64 word = r->thread.registers[index];
		*memo_slot(r->seen, word) = (struct memo){ word, r->seen_generation, 1 };
	}
}

// Returns the size of the output.
INLINE u32 end_reading(struct reader *r)
{
	return r->phase == WALK ? r->state_offset : r->used;
}

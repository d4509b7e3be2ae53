// Finds the base of LuaJIT's innermost frame on x86-64, while its interpreter has called a helper.
#pragma once

// Around a call of a helper, the interpreter keeps either the state or the base in this register.
#define LJ_SPARE_REGISTER 6
// These bytes copy the base to that register, and begin a call.
#define LJ_KEEP_BASE_AND_CALL 0xe8d589

// Returns the base that the interpreter had in its spare register when it called a helper, or 0 if it
// saved the base in the state. The helper has either pushed that register or left it alone.
INLINE u64 luajit_helper_base(struct reader *r, u64 c_frame, u64 bottom, u64 stack_end)
{
	u64 *pushed = (u64 *)r->block, depth = c_frame - r->thread.registers[LJ_STACK_POINTER];
	// A helper's unused locals may hold an earlier state or base, which the call's own code rules out.
	u64 spare = r->thread.registers[LJ_SPARE_REGISTER];
	bool has_base = (read_word(r, read_word(r, c_frame - 8) - 8) >> 8 & 0xffffff) == LJ_KEEP_BASE_AND_CALL;
	if (has_base && spare > bottom && spare < stack_end)
		return spare;
	READ_BLOCK(r, 56, c_frame - 64);
#pragma unroll
	for (u64 index = 0; index < 7; index++) {
		u64 word = index < 6 ? pushed[6 - index] : spare;
		if (index < 6 && 16 + index * 8 > depth)
			continue;
		if (word == r->state && !has_base)
			return 0;
		if (word > bottom && word < stack_end)
			return word;
	}
	return 0;
}

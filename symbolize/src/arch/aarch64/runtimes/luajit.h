// Finds the base of LuaJIT's innermost frame on arm64, while its interpreter has called a helper.
#pragma once

// Returns a base between `bottom` and `stack_end`, or 0. The helper has either left the interpreter's
// register alone, or saved it in one of the two words above its frame record.
INLINE u64 luajit_helper_base(struct reader *r, u64 c_frame, u64 bottom, u64 stack_end)
{
	u64 depth = c_frame - r->thread.registers[LJ_STACK_POINTER];
	READ_BLOCK(r, BLOCK_BYTES, c_frame - BLOCK_BYTES);
#pragma nounroll
	for (u32 below = 32; below <= BLOCK_BYTES && below <= depth; below += 16) {
		u64 *record = (u64 *)(r->block + BLOCK_BYTES - below);
		if (record[0] != c_frame + LJ_FRAME_RECORD)
			continue;
		if (record[2] > bottom && record[2] < stack_end)
			return record[2];
		if (record[3] > bottom && record[3] < stack_end)
			return record[3];
		break;
	}
	u64 base = r->thread.registers[LJ_BASE_REGISTER];
	return base > bottom && base < stack_end ? base : 0;
}

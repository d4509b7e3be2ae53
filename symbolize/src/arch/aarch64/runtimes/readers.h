// What the readers of script frames need to know of arm64. Registers have their DWARF numbers.
#pragma once

#define SCRIPT_REGISTERS 33
#define POINTER_BITS 48
// The registers that may have an interpreter's position. Those that calls preserve come first.
#define POSITION_REGISTERS { 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15 }

// A `pthread_t` points to the C library's record of the thread, which ends at the thread pointer.
#define IS_OWN_PTHREAD(pthread, thread_pointer) ((thread_pointer) - (pthread) - 1 < 3072)
// Where glibc keeps a thread's id, from its `pthread_t`.
#define PTHREAD_TID 208
// The word at this offset has the `pthread_t` plus the second number, while the thread has no robust mutex.
#define PTHREAD_SELF 216
#define PTHREAD_SELF_DISTANCE 224

// These are in LuaJIT's C frame.
#define LJ_PREVIOUS_C_FRAME 0
#define LJ_WIDE_SAVED_PC 8
#define LJ_WIDE_STATE 16
#define LJ_WIDE_RESULTS 40
#define LJ_FRAME_RECORD 192
// The interpreter's registers.
#define LJ_BASE_REGISTER 19
#define LJ_PC_REGISTER 21
#define LJ_STACK_POINTER 31

// What the readers of script frames need to know of x86-64. Registers have their DWARF numbers.
#pragma once

#define SCRIPT_REGISTERS 17
#define POINTER_BITS 47
// The registers that may have an interpreter's position. Those that calls preserve come first.
#define POSITION_REGISTERS { 3, 6, 12, 13, 14, 15, 0, 1, 2, 4, 5, 8, 9, 10, 11 }

#define IS_OWN_PTHREAD(pthread, thread_pointer) ((pthread) == (thread_pointer))
// Where glibc keeps a thread's id, from its `pthread_t`.
#define PTHREAD_TID 0x2d0
// The word at this offset has the `pthread_t` plus the second number.
#define PTHREAD_SELF 0
#define PTHREAD_SELF_DISTANCE 0

// These are in LuaJIT's C frame.
#define LJ_PREVIOUS_C_FRAME 32
#define LJ_WIDE_SAVED_PC 24
#define LJ_WIDE_STATE 16
#define LJ_WIDE_RESULTS 8
// The interpreter's registers.
#define LJ_BASE_REGISTER 1
#define LJ_PC_REGISTER 3
#define LJ_STACK_POINTER 7

// The part of the library that `tracyd run --heap` adds. It chooses samples of a program's allocations, and
// tells tracyd's probe of those and of their frees. The probe takes the stacks.
//
// Nothing here takes a lock or allocates, so it is safe in signal handlers and after a fork.
#pragma once
#include "../library.h"
#include "arch.h"

// `ebpf/src/memory.rs` mirrors this.
enum operation { LOADED, FIRST_CALL, ALLOCATED, MAPPED, RELEASED };

// The probe takes the thread's stack if the message has a `weight`, which is the bytes that it stands for.
void send_message(enum operation operation, uintptr_t address, size_t size, uint64_t weight);
// Makes tracyd count a message as lost.
void skip_message(void);
// Call it when the pages that carry messages may have been made resident.
void reset_message_pages(void);

// Maps memory without a trace in the profile or in `errno`. Returns null if there is none.
void *map_own_memory(size_t size, int protection);

// What is remembered of a block until it is freed.
struct sample {
	uint64_t weight : 52;
	uint64_t site : 12;
};

// Returns false if there is no room.
bool remember(uintptr_t key, struct sample sample);
// Returns whether the key was remembered.
bool forget(uintptr_t key, struct sample *sample);
extern _Atomic uint32_t remembered_count;

// This counts the remembered keys by a hash, so that most frees take one look. Neighbours in memory are
// neighbours here too, which spares the program's cache.
#define FILTER_BITS 18
extern _Atomic uint8_t filter[1 << FILTER_BITS];

static inline _Atomic uint8_t *filter_slot(uintptr_t key)
{
	return &filter[((key >> 4) + (key >> (FILTER_BITS + 4)) * 0x9e37) % (1 << FILTER_BITS)];
}

// The thread may allocate less than this before it reaches a sampled byte. It is 0 in a new thread.
extern __thread __attribute__((tls_model("initial-exec"))) size_t until_sample;

// Counts an allocation that is no smaller than `until_sample`. `caller` is a return address.
void sample_allocation(void *block, size_t size, void *caller);
void sample_mapping(void *start, size_t size, void *caller);
void sample_free(void *block);
// Returns whether the mapping at `start` had been counted.
bool sample_unmapping(void *start, size_t size);

static inline void count_allocation(void *block, size_t size, void *caller)
{
	if (size < until_sample)
		until_sample -= size;
	else
		sample_allocation(block, size, caller);
}

// Call it before the block is freed, since another thread may get its address at once.
static inline void count_free(void *block)
{
	if (__builtin_expect(atomic_load_explicit(filter_slot((uintptr_t)block), memory_order_relaxed), 0))
		sample_free(block);
}

// Whether this code belongs to the library that has the real `malloc`.
bool is_in_allocator(const void *code);

// Runs `call`, which allocates `size` bytes. It counts them unless the call has done so by calling `malloc`.
#define COUNTED(call, size)                                                           \
	({                                                                            \
		size_t before_ = until_sample;                                        \
		void *block_ = (call);                                                \
		if (block_ && until_sample == before_)                                \
			count_allocation(block_, size, __builtin_return_address(0));  \
		block_;                                                               \
	})

static inline uint64_t scramble(uint64_t value)
{
	value *= 0x9e3779b97f4a7c15;
	value = (value ^ value >> 32) * 0x9e3779b97f4a7c15;
	return value ^ value >> 32;
}

// Counts the calls of `malloc` and its relatives, and passes them on to the program's real allocator.
#include "heap.h"
#include <elf.h>
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#define FUNCTIONS(each) each(malloc) each(calloc) each(realloc) each(free)
#define FIELD(name) __typeof__(&name) name;
#define FIND(name) next.name = (__typeof__(&name))dlsym(RTLD_NEXT, #name);

static struct {
	FUNCTIONS(FIELD)
} next;
static uintptr_t allocator_start, allocator_size;

// Other libraries allocate before this one's constructors run. `dlsym` may itself free what was allocated
// before, so these four are found together.
static inline void find_functions(void)
{
	if (__builtin_expect(!next.free, 0)) {
		FUNCTIONS(FIND)
	}
}

static void find_allocator(void)
{
	Dl_info library;
	find_functions();
	if (!dladdr((void *)next.malloc, &library))
		return;
	const Elf64_Ehdr *header = library.dli_fbase;
	const Elf64_Phdr *segments = (void *)((char *)header + header->e_phoff);
	allocator_start = (uintptr_t)header;
	for (int index = 0; index < header->e_phnum; index++)
		if (segments[index].p_type == PT_LOAD)
			allocator_size = segments[index].p_vaddr + segments[index].p_memsz;
}

bool is_in_allocator(const void *code)
{
	if (!allocator_start)
		find_allocator();
	return (uintptr_t)code - allocator_start < allocator_size;
}

// A later first call might come where the loader's lock must not be taken.
__attribute__((constructor)) static void find_early(void)
{
	is_in_allocator(NULL);
}

static __attribute__((noinline)) void *sampled_malloc(size_t size)
{
	find_functions();
	void *block = next.malloc(size);
	sample_allocation(block, size, __builtin_return_address(0));
	return block;
}

EXPORTED void *malloc(size_t size)
{
	if (__builtin_expect(size >= until_sample, 0))
		PASS_ON sampled_malloc(size);
	until_sample -= size;
	PASS_ON next.malloc(size);
}

static __attribute__((noinline)) void sampled_free(void *block)
{
	find_functions();
	sample_free(block);
	PASS_ON next.free(block);
}

EXPORTED void free(void *block)
{
	if (__builtin_expect(atomic_load_explicit(filter_slot((uintptr_t)block), memory_order_relaxed) || !next.free, 0))
		PASS_ON sampled_free(block);
	PASS_ON next.free(block);
}

EXPORTED void free_sized(void *block, size_t size)
{
	(void)size;
	free(block);
}

EXPORTED void free_aligned_sized(void *block, size_t alignment, size_t size)
{
	(void)alignment, (void)size;
	free(block);
}

EXPORTED void *calloc(size_t count, size_t size)
{
	find_functions();
	return COUNTED(next.calloc(count, size), count * size);
}

// A block that could not be resized lives on, although it has been counted as freed.
static void *resized(void *old, void *new, bool had_size, void *caller)
{
	if (!new && old && had_size)
		count_allocation(old, malloc_usable_size(old), caller);
	return new;
}

EXPORTED void *realloc(void *block, size_t size)
{
	find_functions();
	count_free(block);
	return resized(block, COUNTED(next.realloc(block, size), size), size, __builtin_return_address(0));
}

// Each allocator has its own, which may not call `realloc`.
EXPORTED void *reallocarray(void *block, size_t count, size_t size)
{
	if (!__builtin_mul_overflow(count, size, &size))
		return realloc(block, size);
	errno = ENOMEM;
	return NULL;
}

// Not every C library has all of these, so each is found at its first call.
#define NEXT(name)                                            \
	({                                                    \
		static void *_Atomic found;                   \
		find_functions();                             \
		if (!found)                                   \
			found = dlsym(RTLD_NEXT, #name);      \
		(__typeof__(&name))(void *)found;             \
	})

EXPORTED int posix_memalign(void **block, size_t alignment, size_t size)
{
	int error;
	COUNTED((error = NEXT(posix_memalign)(block, alignment, size)) ? NULL : *block, size);
	return error;
}

EXPORTED void *aligned_alloc(size_t alignment, size_t size)
{
	return COUNTED(NEXT(aligned_alloc)(alignment, size), size);
}

EXPORTED void *memalign(size_t alignment, size_t size)
{
	return COUNTED(NEXT(memalign)(alignment, size), size);
}

EXPORTED void *valloc(size_t size)
{
	return COUNTED(NEXT(valloc)(size), size);
}

EXPORTED void *pvalloc(size_t size)
{
	return COUNTED(NEXT(pvalloc)(size), size);
}

// mimalloc has its own versions of these two, which do not call `malloc`.
EXPORTED char *strdup(const char *text)
{
	return COUNTED(NEXT(strdup)(text), strlen(text) + 1);
}

EXPORTED char *strndup(const char *text, size_t size)
{
	return COUNTED(NEXT(strndup)(text, size), strnlen(text, size) + 1);
}

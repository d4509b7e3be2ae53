// Counts the anonymous memory that a program maps itself. What its allocator maps has been counted in blocks.
#include "heap.h"
#include <stdarg.h>
#include <sys/mman.h>

#undef mmap64

DECLARE_NEXT(mmap)
DECLARE_NEXT(munmap)
DECLARE_NEXT(mremap)
DECLARE_NEXT(mlockall)

static inline void *counted_mmap(void *wanted, size_t size, int protection, int flags, int file, off_t offset, void *caller)
{
	void *start = next_mmap()(wanted, size, protection, flags, file, offset);
	if (start == MAP_FAILED || is_in_allocator(caller))
		return start;
	if (flags & MAP_FIXED)
		sample_unmapping(start, size);
	// What cannot be written is only a range of addresses.
	if ((flags & MAP_ANONYMOUS) && (protection & PROT_WRITE))
		sample_mapping(start, size, caller);
	return start;
}

EXPORTED void *mmap(void *wanted, size_t size, int protection, int flags, int file, off_t offset)
{
	return counted_mmap(wanted, size, protection, flags, file, offset, __builtin_return_address(0));
}

EXPORTED void *mmap64(void *wanted, size_t size, int protection, int flags, int file, off_t offset)
{
	return counted_mmap(wanted, size, protection, flags, file, offset, __builtin_return_address(0));
}

EXPORTED int munmap(void *start, size_t size)
{
	if (!((uintptr_t)start % PAGE_BYTES) && size && !is_in_allocator(__builtin_return_address(0)))
		sample_unmapping(start, size);
	return next_munmap()(start, size);
}

EXPORTED void *mremap(void *old, size_t old_size, size_t size, int flags, ...)
{
	va_list rest;
	va_start(rest, flags);
	void *wanted = va_arg(rest, void *), *caller = __builtin_return_address(0);
	va_end(rest);
	bool was_counted = !is_in_allocator(caller) && sample_unmapping(old, old_size);
	void *start = next_mremap()(old, old_size, size, flags, wanted);
	if (was_counted)
		sample_mapping(start == MAP_FAILED ? old : start, start == MAP_FAILED ? old_size : size, caller);
	return start;
}

EXPORTED int mlockall(int flags)
{
	int result = next_mlockall()(flags);
	reset_message_pages();
	return result;
}

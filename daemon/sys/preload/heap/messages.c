// Sends messages to tracyd's probe, each by reading a page that is not resident.
//
// The probe sees every minor fault anyway. A fault needs no system call that a sandbox could forbid, and no
// set-up for each process. Without tracyd it only maps the kernel's page of zeros.
#include "heap.h"
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// The pages are used in turn, and one half is reset while the other is in use. Together they are too small
// for a huge page.
#define PAGES 256
#define HALF_BYTES (PAGES / 2 * PAGE_BYTES)

static char *_Atomic pages;
static _Atomic uint64_t next_number;

void *map_own_memory(size_t size, int protection)
{
	int error = errno;
	void *start = (void *)syscall(SYS_mmap, NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1L, 0L);
	errno = error;
	return start == MAP_FAILED ? NULL : start;
}

static void reset(char *start, size_t size)
{
	int error = errno;
	// `mlockall` locks these pages too.
	if (syscall(SYS_madvise, start, size, MADV_DONTNEED) && !syscall(SYS_munlock, start, size))
		syscall(SYS_madvise, start, size, MADV_DONTNEED);
	errno = error;
}

void reset_message_pages(void)
{
	if (pages)
		reset(pages, 2 * HALF_BYTES);
}

static uint64_t take_number(void)
{
	uint64_t number = next_number++, index = number % PAGES;
	if (pages && index % (PAGES / 2) == PAGES / 4)
		reset(pages + (index < PAGES / 2) * HALF_BYTES, HALF_BYTES);
	return number;
}

void skip_message(void)
{
	take_number();
}

void send_message(enum operation operation, uintptr_t address, size_t size, uint64_t weight)
{
	if (!pages)
		pages = map_own_memory(2 * HALF_BYTES, PROT_READ);
	uint64_t number = take_number();
	if (pages)
		fault_with(pages + number % PAGES * PAGE_BYTES, address, size, weight, number << 8 | operation);
}

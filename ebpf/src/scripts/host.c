// The readers of script frames, compiled for user space. The kernel's verifier proves of the same
// source that it stays within `struct reader`, whatever the memory holds.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef _Bool bool;

#define INLINE static inline
#define GLOBAL static
#define OPAQUE(variable)

struct reader;
INLINE long read_memory(struct reader *reader, void *to, u64 size, u64 address);
#include "search.h"

// It fills all of `to` and returns true, or else returns false.
typedef bool read_function(void *context, void *to, u64 size, u64 address);

struct host_reader {
	struct reader reader;
	read_function *read;
	void *context;
};

INLINE long read_memory(struct reader *reader, void *to, u64 size, u64 address)
{
	struct host_reader *host = (struct host_reader *)reader;
	if (host->read(host->context, to, size, address))
		return 0;
	__builtin_memset(to, 0, size);
	return -1;
}

const u64 tracyd_script_reader_bytes = sizeof(struct host_reader);

// Returns the output, which lies in `host`, and sets its `size`.
const u8 *tracyd_read_scripts(struct host_reader *host, const struct script_thread *thread, read_function *read,
			      void *context, u32 *size)
{
	struct reader *reader = &host->reader;
	host->read = read;
	host->context = context;
	reader->thread = *thread;
	begin_reading(reader);
	for (u32 step = 0; step < MAX_STEPS && !take_step(reader); step++) {
	}
	*size = end_reading(reader);
	return reader->output;
}

// Remembers the sampled blocks, in a hash table that threads share without a lock.
//
// The table grows by levels, so no entry ever moves. A key goes into the first level whose bucket has room.
#include "heap.h"
#include <sys/mman.h>

#define BUCKET_KEYS 8
#define FIRST_LEVEL_BUCKETS 512
// Each level is eight times the last, so together they hold 2.4 million keys.
#define LEVELS 4

struct bucket {
	_Atomic uintptr_t keys[BUCKET_KEYS];
	struct sample samples[BUCKET_KEYS];
};

static struct bucket *_Atomic levels[LEVELS];
_Atomic uint8_t filter[1 << FILTER_BITS];
_Atomic uint32_t remembered_count;

static size_t bucket_count(int level)
{
	return (size_t)FIRST_LEVEL_BUCKETS << 3 * level;
}

static struct bucket *bucket_of(uintptr_t key, int level)
{
	return levels[level] + scramble(key + level) % bucket_count(level);
}

static bool has_level(int level)
{
	// The loser of a race leaves its mapping untouched, which costs no memory.
	struct bucket *none = NULL;
	if (!levels[level])
		atomic_compare_exchange_strong(&levels[level], &none,
					       map_own_memory(bucket_count(level) * sizeof(struct bucket), PROT_READ | PROT_WRITE));
	return levels[level];
}

// A count that has reached its limit stays there.
static void add_to_filter(uintptr_t key, int change)
{
	_Atomic uint8_t *slot = filter_slot(key);
	uint8_t count = *slot;
	while (count < UINT8_MAX && !atomic_compare_exchange_weak(slot, &count, count + change))
		;
	remembered_count += change;
}

bool remember(uintptr_t key, struct sample sample)
{
	// The program may have freed an earlier block at this address by a call of its allocator's own.
	forget(key, &(struct sample){});
	for (int level = 0; level < LEVELS && has_level(level); level++) {
		struct bucket *bucket = bucket_of(key, level);
		for (int index = 0; index < BUCKET_KEYS; index++) {
			uintptr_t empty = 0;
			if (!bucket->keys[index] && atomic_compare_exchange_strong(&bucket->keys[index], &empty, key)) {
				bucket->samples[index] = sample;
				add_to_filter(key, 1);
				return true;
			}
		}
	}
	return false;
}

bool forget(uintptr_t key, struct sample *sample)
{
	if (!key || !*filter_slot(key))
		return false;
	for (int level = 0; level < LEVELS && levels[level]; level++) {
		struct bucket *bucket = bucket_of(key, level);
		for (int index = 0; index < BUCKET_KEYS; index++)
			if (bucket->keys[index] == key) {
				*sample = bucket->samples[index];
				bucket->keys[index] = 0;
				add_to_filter(key, -1);
				return true;
			}
	}
	return false;
}

// Chooses the allocations that get a stack, in two steps. Each weighs its size over its chance.
//
// The first step picks one random byte of each STRIDE that a thread allocates, and costs a subtraction. The
// second thins what a busy call site gives, so that the rate stays bounded and a slow leak keeps its samples.
#include "heap.h"

#define STRIDE 8192
// A process may take this many samples at once, and then this many in each window of the clock.
#define BURST 4096
#define SAMPLES_PER_WINDOW 200
#define TICKS_PER_SAMPLE ((1 << WINDOW_BITS) / SAMPLES_PER_WINDOW)
// A site's recent bytes get about one sample for each so many that the process may still take.
#define SITE_SHARE 16
// Bytes that were soon freed count this many times more, so that samples go to memory that stays.
#define CHURN_FACTOR 8
// No site is sampled more thinly than if all recent bytes shared this many samples.
#define MIN_SAMPLES 128
// The chance halves for each 2^this samples that are live.
#define LIVE_SAMPLES_BITS 16
#define SITES 4096

// Bytes allocated lately, which halve in each window. Threads race for these, which only changes chances.
struct volume {
	_Atomic uint64_t window;
	_Atomic uint64_t bytes;
};

#define LOAD(place) atomic_load_explicit(&(place), memory_order_relaxed)
#define STORE(place, value) atomic_store_explicit(&(place), value, memory_order_relaxed)

static struct volume sites[SITES], all_sites;
// The sum of each site's chances so far, in fixed point. Each whole number has one sample at a random place.
static _Atomic uint64_t chances[SITES];
#define CHANCE_BITS 24
static _Atomic uint64_t seed;
// The time until which the samples so far have used up the budget.
static _Atomic uint64_t spent_until;
static _Atomic bool has_called, has_mapped;

__thread __attribute__((tls_model("initial-exec"))) size_t until_sample;
// How much of the current stride follows its sampled byte.
THREAD_LOCAL size_t rest_of_stride;
THREAD_LOCAL uint64_t random_state;

// The clock keeps the children of one fork from making the same choices.
static uint64_t next_random(uint64_t now)
{
	return random_state = scramble(random_state + now);
}

// Returns the distance to the next stride's sampled byte.
static size_t next_gap(uint64_t now)
{
	size_t offset = next_random(now) % STRIDE + 1, gap = rest_of_stride + offset;
	rest_of_stride = STRIDE - offset;
	return gap;
}

static uint64_t add_volume(struct volume *volume, uint64_t now, uint64_t bytes)
{
	uint64_t window = now >> WINDOW_BITS, earlier = LOAD(volume->bytes);
	int64_t age = window - LOAD(volume->window);
	if (age > 0) {
		earlier = age < 64 ? earlier >> age : 0;
		STORE(volume->window, window);
	}
	STORE(volume->bytes, earlier + bytes);
	return earlier + bytes;
}

static uint64_t samples_below(unsigned site, uint64_t sum)
{
	uint64_t whole = sum >> CHANCE_BITS, one = 1 << CHANCE_BITS;
	return whole + (sum % one > scramble(LOAD(seed) + whole * SITES + site) % one);
}

// Returns how many samples fall into a chance of `weight` in `interval`. Those of a site add up nearly exactly.
static uint64_t draw(unsigned site, uint64_t weight, uint64_t interval, uint64_t now)
{
	if (!LOAD(seed))
		STORE(seed, next_random(now));
	uint64_t chance = (double)weight / interval * (1 << CHANCE_BITS), before = atomic_fetch_add(&chances[site], chance);
	return samples_below(site, before + chance) - samples_below(site, before);
}

// Takes the second step. The result has no weight if the block is passed over.
static struct sample thin(uint64_t weight, void *caller, uint64_t now)
{
	// The stack pointer tells apart the callers of a wrapper such as `xmalloc`.
	unsigned site = scramble((uintptr_t)caller + ((uintptr_t)__builtin_frame_address(0) << 16)) % SITES;
	uint64_t spent = LOAD(spent_until) > now ? LOAD(spent_until) : now, used = (spent - now) / TICKS_PER_SAMPLE;
	uint64_t interval = add_volume(&sites[site], now, weight) * SITE_SHARE / (used < BURST ? BURST - used : 1);
	uint64_t longest = add_volume(&all_sites, now, weight) / MIN_SAMPLES;
	uint64_t shortest = (uint64_t)STRIDE << (remembered_count >> LIVE_SAMPLES_BITS);
	interval = interval < longest ? interval : longest;
	interval = interval > shortest ? interval : shortest;
	if (weight < interval)
		weight = draw(site, weight, interval, now) * interval;
	if (weight && used < BURST)
		STORE(spent_until, spent + TICKS_PER_SAMPLE);
	return (struct sample){ weight, site };
}

static void note_churn(struct sample sample)
{
	add_volume(&sites[sample.site], read_clock(), (uint64_t)sample.weight * CHURN_FACTOR);
}

void sample_allocation(void *block, size_t size, void *caller)
{
	uint64_t now = read_clock(), weight = 0;
	if (!LOAD(has_called) && !atomic_exchange(&has_called, true))
		send_message(FIRST_CALL, 0, 0, 0);
	size_t left = until_sample ?: next_gap(now);
	if (size >= 2 * STRIDE) {
		// Such a block always has a sampled byte. `COUNTED` still needs to see a change.
		weight = size;
		left += left % 2 ? 1 : -1;
	} else {
		for (; left <= size; left += next_gap(now))
			weight += STRIDE;
		left -= size;
	}
	until_sample = left;
	struct sample sample = weight && block ? thin(weight, caller, now) : (struct sample){};
	if (sample.weight && remember((uintptr_t)block, sample))
		send_message(ALLOCATED, (uintptr_t)block, size, sample.weight);
	else if (sample.weight)
		skip_message();
}

void sample_free(void *block)
{
	struct sample sample;
	if (forget((uintptr_t)block, &sample)) {
		note_churn(sample);
		send_message(RELEASED, (uintptr_t)block, 1, 0);
	}
}

// A block may start where a mapping does.
static uintptr_t mapping_key(void *start)
{
	return (uintptr_t)start + 1;
}

static size_t whole_pages(size_t size)
{
	return (size + PAGE_BYTES - 1) & -PAGE_BYTES;
}

void sample_mapping(void *start, size_t size, void *caller)
{
	struct sample sample = thin(whole_pages(size), caller, read_clock());
	// Even a mapping that is passed over is remembered, since `mremap` has to know whether it counts.
	remember(mapping_key(start), sample);
	if (sample.weight) {
		has_mapped = true;
		send_message(MAPPED, (uintptr_t)start, whole_pages(size), sample.weight);
	}
}

bool sample_unmapping(void *start, size_t size)
{
	struct sample sample;
	bool was_counted = forget(mapping_key(start), &sample);
	if (was_counted)
		note_churn(sample);
	// The range may cut into any mapping, and only tracyd knows those.
	if (has_mapped)
		send_message(RELEASED, (uintptr_t)start, whole_pages(size), 0);
	return was_counted;
}

__attribute__((constructor)) static void announce(void)
{
	send_message(LOADED, 0, 0, 0);
}

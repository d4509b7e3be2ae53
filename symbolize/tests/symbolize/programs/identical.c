// Two pairs of functions with identical code.
volatile long sink;

static inline __attribute__((always_inline)) void add(void) { sink += 3; }

__attribute__((noinline)) void alpha(void) { add(); }
__attribute__((noinline)) void beta(void) { sink += 3; }
static __attribute__((noinline)) void one(void) { sink ^= 5; }
static __attribute__((noinline)) void two(void) { sink ^= 5; }

int main(void) {
    alpha();
    beta();
    one();
    two();
}

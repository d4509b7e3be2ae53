// Functions to which GCC gives no linkage name. Each has code of its own, wherever it is inlined.
volatile long sink;
#define WORK sink = sink * __LINE__
#define INLINE __attribute__((always_inline))

template <class T> struct Box {};

namespace {
struct Audio {
    INLINE void update() { WORK; }
    INLINE void update(const char *, Audio &, unsigned long) const { WORK; }
};
struct Physics {
    INLINE void update() { WORK; }
};
} // namespace

// This is both inlined and real, and DWARF spells its parameter otherwise than its symbol does.
static inline INLINE void both(Box<const char *>) { WORK; }
void (*volatile pointer)(Box<const char *>) = both;

namespace game {
void step(int) {
    []() INLINE { WORK; }();
    [](long) INLINE { []() INLINE { WORK; }(); }(1);
    {
        struct Local { static INLINE void run() { WORK; } };
        Local::run();
    }
    {
        struct Local { static INLINE void run() { WORK; } };
        Local::run();
    }
}
} // namespace game

void parallel() {
#pragma omp parallel
    WORK;
#pragma omp parallel
    WORK;
}

int main() {
    Audio audio;
    audio.update();
    audio.update("", audio, 1);
    Physics().update();
    both({});
    game::step(1);
    parallel();
}

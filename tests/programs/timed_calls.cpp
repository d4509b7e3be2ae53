// Leaves functions in every way that C and C++ have. The first argument chooses one, and each runs
// ROUNDS times.
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <ucontext.h>

#include <string>
#include <thread>

#include "machine_code.h"
#include "pace.h"
#include "timing.h"

#define OPAQUE __attribute__((noipa))

constexpr int ROUNDS = 40;
constexpr int NAP_US = 2000;
static jmp_buf escape;

namespace physics {
struct World {
    OPAQUE void collide(int) { usleep(NAP_US), pace(); }
    OPAQUE void step(double) { collide(1), collide(2), pace(); }
};
}

struct Game {
    OPAQUE void tick() { physics::World().step(0.5), pace(); }
};

extern "C" {
OPAQUE int leaf(int value) { return value + 1; }

OPAQUE int recurse(int depth) {
    int below = depth ? recurse(depth - 1) : 0;
    NO_TAIL_CALL();
    return below + 1;
}

OPAQUE int tail_caller(int value) { return leaf(value * 3); }
OPAQUE int indirect_tail_caller(int (*next)(int)) { return next(3); }

OPAQUE void thrower(int round) {
    usleep(NAP_US);
    if (round % 2) throw round;
}

OPAQUE void jumper(int round) {
    usleep(NAP_US);
    if (round % 2) longjmp(escape, 1);
}

OPAQUE void passed_through(void (*inner)(int), int round) {
    inner(round);
    NO_TAIL_CALL();
}

OPAQUE void doomed(volatile int *pointer) {
    *pointer = leaf(1);
    NO_TAIL_CALL();
}
}

static inline __attribute__((always_inline, used)) int sometimes_inlined(int value) { return leaf(value) * 7; }
static inline __attribute__((always_inline)) int always_inlined(int value) { return leaf(value) * 9; }

// It runs deeper than the calls that were left before it, and for longer.
static KEEP void idle_deeply() {
    volatile char room[2048] = {};
    leaf(room[0]);
    usleep(5 * NAP_US);
    NO_TAIL_CALL();
}

static ucontext_t scheduler, fibers[3];

extern "C" OPAQUE void yielder(int index) {
    swapcontext(&fibers[index], &scheduler);
    NO_TAIL_CALL();
}

extern "C" OPAQUE void fiber_job(int index) { yielder(index), yielder(index), pace(); }

static void fiber_main(int index) {
    for (;;) fiber_job(index);
}

// The stacks lie side by side, and each fiber is in the middle of two calls while the others run.
static void run_fibers() {
    constexpr int STACK_BYTES = 32 << 10;
    char *stacks = (char *)malloc(3 * STACK_BYTES);
    for (int index = 0; index < 3; index++) {
        getcontext(&fibers[index]);
        fibers[index].uc_stack = {stacks + index * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&fibers[index], (void (*)())fiber_main, 1, index);
    }
    for (int round = 0; round < 2 * ROUNDS; round++)
        for (ucontext_t &fiber : fibers) swapcontext(&scheduler, &fiber), pace();
}

static OPAQUE void call_leaf() {
    for (int round = 0; round < ROUNDS; round++) leaf(round), pace();
}

static void run_round(const std::string &mode, int round) {
    if (mode == "game") {
        Game().tick();
    } else if (mode == "recursion") {
        recurse(4);
    } else if (mode == "tail") {
        tail_caller(round), indirect_tail_caller(leaf);
    } else if (mode == "inlined") {
        sometimes_inlined(always_inlined(round));
    } else if (mode == "exceptions") {
        try {
            passed_through(thrower, round);
        } catch (int) {
        }
        idle_deeply();
    } else if (mode == "longjmp") {
        if (!setjmp(escape)) passed_through(jumper, round);
        idle_deeply();
    } else if (mode == "forks") {
        // The child calls the function at once, and is gone before tracyd has heard of it.
        if (!fork()) _exit(leaf(-1));
        wait(nullptr);
    }
}

int main(int, char **arguments) {
    std::string mode = arguments[1];
    if (mode == "fibers") {
        run_fibers();
        std::thread(run_fibers).join();
    } else if (mode == "threads") {
        std::thread first(call_leaf), second(call_leaf);
        first.join(), second.join();
    } else if (mode == "hot") {
        for (int round = 0; round < ROUNDS; round++) {
            for (long end = clock_ns() + 20000000; clock_ns() < end;) leaf(round);
            recurse(0);
        }
        printf("still probed %d\n", IS_PROBED(leaf));
    } else if (mode == "crash") {
        passed_through((void (*)(int))doomed, 0);
    } else if (mode == "serve") {
        // For each line, it calls the function and tells whether a breakpoint is in it.
        for (puts("ready"), fflush(stdout); getchar() != EOF; fflush(stdout)) {
            call_leaf();
            static int line;
            printf("line %d probed %d\n", ++line, IS_PROBED(leaf));
        }
    } else {
        long start = clock_ns();
        for (int round = 0; round < ROUNDS; round++) run_round(mode, round), pace();
        printf("took %ld\n", clock_ns() - start);
    }
}

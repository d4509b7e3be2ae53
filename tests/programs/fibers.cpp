// Spends SECONDS of CPU time in a fiber, and switches to it and back all the time.
// Usage: fibers boost|ucontext SECONDS
#include <ucontext.h>

#include <boost/context/fiber.hpp>
#include <cstdlib>
#include <cstring>
#include <ctime>

using boost::context::fiber;

static volatile long sum;
static ucontext_t scheduler, worker;

extern "C" __attribute__((noinline)) void work() {
    for (int i = 0; i < 100000; i++) sum = sum + i;
}

static void work_and_yield() {
    for (;;) {
        work();
        swapcontext(&worker, &scheduler);
    }
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    auto has_time = [&, start = clock()] { return clock() - start < atof(arguments[2]) * CLOCKS_PER_SEC; };
    if (!strcmp(arguments[1], "boost")) {
        fiber other{[](fiber &&caller) -> fiber {
            for (;;) {
                work();
                caller = std::move(caller).resume();
            }
        }};
        while (has_time()) other = std::move(other).resume();
        return 0;
    }
    static char stack[1 << 16];
    getcontext(&worker);
    worker.uc_stack = {stack, 0, sizeof stack};
    makecontext(&worker, work_and_yield, 0);
    while (has_time()) swapcontext(&scheduler, &worker);
}

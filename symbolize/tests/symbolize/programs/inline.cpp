#include <cstdlib>

namespace game {
static inline __attribute__((always_inline)) void inner(int value) {
    asm volatile("marker: nop" : : "r"(value)); // innermost
}

struct World {
    __attribute__((always_inline)) void middle(int value) {
        inner(value); // middle
    }
};

namespace {
__attribute__((noinline)) void step(int value) {
    World().middle(value); // outermost
}
} // namespace
} // namespace game

int main(int count, char **arguments) {
    game::step(count + !std::getenv(arguments[0]));
}

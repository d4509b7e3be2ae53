// Names of every shape, and calls that an exception leaves.
#include <string>

#define APART __attribute__((noinline))

volatile int sink;

namespace physics {
struct World {
    APART void step(double) { sink = 1; }
    APART int step(char *) const & { return sink; }
    APART int operator*() { return sink + 1; }
    APART int operator()(int n) { return sink + n; }
    APART std::string name() { return "world"; }
};
template <class T> APART T scale(T n) { return n * sink; }
inline __attribute__((always_inline)) void nudge() { sink = sink + 1; }
} // namespace physics

APART void other(physics::World &) { physics::nudge(); }

struct Guard {
    ~Guard() { physics::nudge(); }
};

APART void t_throws(int n) {
    if (n == 1)
        throw n;
    sink = n;
}

APART void t_cleans_up(int n) {
    Guard guard;
    t_throws(n);
}

APART int t_catches(int n) {
    try {
        t_cleans_up(n);
    } catch (int) {
        return sink;
    }
    return 0;
}

int main(int count, char **words) {
    physics::World world;
    world.step(1.0 * count);
    other(world);
    sink = world.step(words[0]) + *world + world(count) + world.name().size();
    sink = physics::scale(count) + physics::scale<long>(count);
    // The first exception binds symbols, which takes long to step through.
    t_catches(count);
    asm volatile("int3");
    for (int n = 0; n < 2 + count; n++)
        sink = t_catches(n);
    asm volatile("int3");
}

// Faults in a lambda, below a method and a template.
#include <vector>

enum class Team : unsigned char { Red, Blue = 200 };

int *volatile nowhere;
volatile long sink;

template <typename Visit> __attribute__((noinline)) int each(const std::vector<int> &items, Visit visit) {
    int visited = 0;
    for (int item : items) visited += visit(item);
    return visited;
}

struct World {
    std::vector<int> items{3, 5, 8};

    __attribute__((noinline)) int tick(long frame, Team team, bool paused) {
        unsigned long doubled = frame * 2;
        int result = each(items, [&](int item) {
            short negative = -item;
            if (item == 5) *nowhere = negative;
            return 1;
        });
        sink = doubled + frame + paused + int(team);
        return result;
    }
};

int main(int argc, char **) {
    World world;
    return world.tick(argc + 40, argc ? Team::Blue : Team::Red, argc > 1) + argc;
}

// Marks FRAMES frames. Each has a zone "frame" that holds "work", which spins, and "nap", which
// sleeps. Then it prints "done", and with a second argument waits for the end of its input.
//
// Usage: zones FRAMES [wait]

#include <cstdio>
#include <cstdlib>
#include <tracy/Tracy.hpp>
#include <unistd.h>

namespace game {

__attribute__((noinline)) void spin() {
    for (volatile int i = 0; i < 1000000; i = i + 1) {
    }
}

__attribute__((noinline)) void frame(int number) {
    ZoneScopedN("frame");
    ZoneValue(number);
    {
        ZoneScopedN("work");
        spin();
    }
    {
        ZoneScopedN("nap");
        usleep(2000);
    }
}

} // namespace game

int main(int argc, char **argv) {
    for (int number = 0; number < atoi(argv[1]); number++) {
        game::frame(number);
        FrameMark;
    }
    puts("done");
    fflush(stdout);
    while (argc > 2 && getchar() != EOF) {
    }
}

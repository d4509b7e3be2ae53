// Marks FRAMES frames of 16 ms, of which the one numbered SLOW, and any numbered AGAIN, take
// 800 ms more, which is longer than a busy machine stalls.
//
// Usage: slow_frame FRAMES SLOW [AGAIN]
#include <cstdlib>
#include <tracy/Tracy.hpp>
#include <unistd.h>

int main(int argc, char **argv) {
    for (int frame = 0; frame < atoi(argv[1]); frame++) {
        if (frame == atoi(argv[2]) || (argc > 3 && frame == atoi(argv[3]))) {
            ZoneScopedN("hitch");
            usleep(800000);
        }
        usleep(16000);
        FrameMark;
    }
}

// Sets everything up once. For each line of input it runs that many rounds and prints "ran TOTAL".
// Between lines it holds a lock, an allocation, a frame and a zone, so a late session sees only
// their ends. The lines "crash" and "kill" end it, and "flood" sends 128 MB that do not compress.

#include <csignal>
#include <cstdio>
#include <iostream>
#include <mutex>
#include <random>
#include <string>
#include <tracy/Tracy.hpp>
#include <tracy/TracyC.h>
#include <vector>

const char *const PLOT = "level";
const char *const PAUSE = "pause";

void gpu_zone(int number) {
    static const ___tracy_source_location_data place = {"draw", "gpu_zone", __FILE__, __LINE__, 0};
    uint16_t query = 2 * number;
    ___tracy_emit_gpu_zone_begin_serial({uint64_t(&place), query, 0});
    ___tracy_emit_gpu_zone_end_serial({uint16_t(query + 1), 0});
    ___tracy_emit_gpu_time_serial({200 * number + 100, query, 0});
    ___tracy_emit_gpu_time_serial({200 * number + 200, uint16_t(query + 1), 0});
}

void flood() {
    std::mt19937_64 random;
    std::vector<uint64_t> noise(4096);
    for (int i = 0; i < 4096; i++) {
        for (uint64_t &word : noise) {
            word = random() & 0x7f7f7f7f7f7f7f7f;
        }
        TracyMessage((const char *)noise.data(), noise.size() * sizeof noise[0]);
    }
}

int main() {
    signal(SIGPIPE, SIG_IGN);
    TracyAppInfo("build 42", 8);
    TracyPlotConfig(PLOT, tracy::PlotFormatType::Memory, true, false, 0x123456);
    TracyLockable(std::mutex, door);
    LockableName(door, "front door", 10);
    ___tracy_emit_gpu_new_context_serial({0, 1.0f, 0, 0, 2});
    ___tracy_emit_gpu_context_name_serial({0, "graphics", 8});
    for (int total = 0;;) {
        std::string line;
        {
            ZoneScopedN("waiting");
            std::lock_guard<LockableBase(std::mutex)> held(door);
            TracyAlloc(&line, 1);
            FrameMarkStart(PAUSE);
            std::cout << "ran " << total << "." << std::endl;
            std::getline(std::cin, line);
            FrameMarkEnd(PAUSE);
            TracyFree(&line);
        }
        if (line == "") {
            return 0;
        } else if (line == "crash") {
            raise(SIGSEGV);
        } else if (line == "kill") {
            raise(SIGKILL);
        } else if (line == "flood") {
            flood();
        }
        for (int left = atoi(line.c_str()); left > 0; left--) {
            ZoneScopedN("round");
            std::lock_guard<LockableBase(std::mutex)> held(door);
            TracyPlot(PLOT, int64_t(total));
            gpu_zone(total++);
            FrameMark;
        }
    }
}

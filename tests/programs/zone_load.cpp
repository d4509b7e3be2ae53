// Zones for benchmarks.
//
// Usage: zone_load flood MILLIONS   as fast as four threads can; then prints "queued"
//        zone_load pulse SECONDS ZONES_PER_MS

#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <tracy/Tracy.hpp>
#include <utility>
#include <vector>

using namespace std::chrono;

constexpr int THREADS = 4;
constexpr int JOBS = 50;
constexpr int MAX_DEPTH = 6;
constexpr long ZONES_PER_FRAME = 10000;

struct Worker {
    uint64_t random;
    long zones_left = 0;

    unsigned pick(unsigned count) {
        random = random * 6364136223846793005 + 1442695040888963407;
        return (random >> 33) % count;
    }

    void run_job(int depth);

    void run(long zones) {
        for (zones_left = zones; zones_left > 0;) {
            run_job(1);
        }
    }
};

// Names and nesting are random, so that no compressor has it easier than with a real program.
template <int> void job(Worker &worker, int depth) {
    ZoneScoped;
    while (depth < MAX_DEPTH && worker.zones_left > 0 && worker.pick(2)) {
        worker.run_job(depth + 1);
    }
}

template <int... N> constexpr auto list_jobs(std::integer_sequence<int, N...>) {
    return std::array{job<N>...};
}

void Worker::run_job(int depth) {
    static constexpr auto jobs = list_jobs(std::make_integer_sequence<int, JOBS>());
    zones_left--;
    jobs[pick(JOBS)](*this, depth);
}

void flood(long zones) {
    std::vector<std::thread> threads;
    for (uint64_t index = 0; index < THREADS; index++) {
        threads.emplace_back([=] {
            Worker worker{index};
            for (long done = 0; done < zones / THREADS; done += ZONES_PER_FRAME) {
                worker.run(ZONES_PER_FRAME);
                if (index == 0) {
                    FrameMark;
                }
            }
        });
    }
    for (auto &thread : threads) {
        thread.join();
    }
    puts("queued");
    fflush(stdout);
}

// Each millisecond, the main thread has a zone whose value is the time, and is busy for a quarter
// of it: each time another, so as not to keep step with the sampler. A second thread adds the load.
void pulse(int seconds, long zones_per_ms) {
    getchar();
    auto each_millisecond = [=](auto work) {
        auto next = steady_clock::now();
        for (int tick = 0; tick < 1000 * seconds; tick++) {
            work();
            next += milliseconds(1);
            std::this_thread::sleep_until(next + microseconds(tick % 4 * 250));
        }
    };
    std::thread load([&] {
        Worker worker{0};
        each_millisecond([&] { worker.run(zones_per_ms); });
    });
    each_millisecond([] {
        auto start = steady_clock::now();
        {
            ZoneScopedN("pulse");
            ZoneValue(nanoseconds(start.time_since_epoch()).count());
        }
        while (steady_clock::now() < start + microseconds(250)) {
        }
    });
    load.join();
}

int main(int argc, char **argv) {
    std::string scene = argc > 1 ? argv[1] : "";
    if (scene == "flood" && argc == 3) {
        flood(atol(argv[2]) * 1000000);
    } else if (scene == "pulse" && argc == 4) {
        pulse(atoi(argv[2]), atol(argv[3]));
    } else {
        return 64;
    }
}

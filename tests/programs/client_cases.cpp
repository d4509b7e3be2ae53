// Ways to use a Tracy client, well and badly. Each prints "done" before it returns from main.
//
// Usage: client_cases SCENE [ARGUMENT...]

#include <arpa/inet.h>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <poll.h>
#include <setjmp.h>
#include <string>
#include <sys/prctl.h>
#include <thread>
#include <tracy/Tracy.hpp>
#include <tracy/TracyC.h>
#include <unistd.h>
#include "settling.h"

#ifndef LABEL
#define LABEL "tick"
#define SPIN spin
#endif

using namespace std::chrono;

void say(const char *line) {
    puts(line);
    fflush(stdout);
}

bool has_input() {
    pollfd input = {0, POLLIN, 0};
    return poll(&input, 1, 0) > 0;
}

extern "C" __attribute__((noinline)) void SPIN() {
    for (volatile int i = 0; i < 300000; i = i + 1) {
    }
}

void tick() {
    ZoneScopedN(LABEL);
    SPIN();
    usleep(1000);
}

void tick_until_input() {
    tick();
    say("ready");
    while (!has_input()) {
        tick();
    }
}

// Is ready once a server has connected, and ends once the file exists.
void outlive_server(const char *file) {
    while (!TracyIsConnected) {
        tick();
    }
    say("ready");
    while (access(file, F_OK) != 0 || is_settling()) {
        usleep(10000);
    }
}

void close_a_pipe() {
    signal(SIGPIPE, SIG_IGN);
    tick_until_input();
    int ends[2];
    if (pipe(ends) != 0 || close(ends[0]) != 0 || write(ends[1], "x", 1) != -1) {
        exit(1);
    }
}

// Goes on for a while after a server has connected, or for a second without one.
void tick_past_connection() {
    for (int i = 0; i < 100; i++) {
        tick();
        usleep(TracyIsConnected ? 0 : 8000);
    }
}

void write_to_a_closed_pipe(sighandler_t disposition) {
    signal(SIGPIPE, disposition);
    tick_past_connection();
    int ends[2];
    if (pipe(ends) != 0 || close(ends[0]) != 0 || write(ends[1], "x", 1) != -1) {
        exit(1);
    }
}

// As a Java machine does at a null pointer.
void recover_from_a_fault() {
    static sigjmp_buf recovery;
    signal(SIGSEGV, [](int) { siglongjmp(recovery, 1); });
    tick_past_connection();
    if (!sigsetjmp(recovery, 1)) {
        *(volatile int *)nullptr = 1;
    }
}

// As a server that takes its signals on one thread.
void crash_beside_a_masked_thread() {
    tick_past_connection();
    std::thread([] { usleep(50000), abort(); }).detach();
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    usleep(400000);
    _exit(0);
}

// A stock client starts this thread only where it may use tracefs.
void pose_as_sampling_client() {
    std::thread sampler([] { pause(); });
    pthread_setname_np(sampler.native_handle(), "Tracy Sampling");
    sampler.detach();
    tick_until_input();
}

// As Go's runtime does.
void handle_every_signal() {
    for (int number = 1; number < 32; number++) {
        signal(number, [](int) {});
    }
    tick_until_input();
}

void leave_to_another_thread() {
    std::thread([first = pthread_self()] {
        pthread_join(first, nullptr);
        tick_until_input();
        exit(0);
    }).detach();
    pthread_exit(nullptr);
}

// Listens in the range of Tracy's ports, and fails if anyone connects.
void serve() {
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address = {AF_INET, htons(8090), {htonl(INADDR_LOOPBACK)}};
    if (bind(listener, (sockaddr *)&address, sizeof address) != 0 || listen(listener, 128) != 0) {
        exit(1);
    }
    tick();
    pollfd caller = {listener, POLLIN, 0};
    if (poll(&caller, 1, 600) != 0) {
        exit(2);
    }
}

// A million zones a second. After each million comes a message. Input ends it.
void flood(int millions) {
    say("ready");
    auto next = steady_clock::now();
    for (int burst = 1; burst <= 100 * millions && !has_input(); burst++) {
        for (int i = 0; i < 10000; i++) {
            ZoneScopedN("flood");
        }
        if (burst % 100 == 0) {
            std::string sent = "sent " + std::to_string(burst / 100) + " million";
            TracyMessage(sent.data(), sent.size());
            say(sent.c_str());
        }
        std::this_thread::sleep_until(next += milliseconds(10));
    }
    getchar();
}

void distinct_names(int count, const std::string &prefix) {
    for (int i = 0; i < count; i++) {
        ZoneTransientN(zone, (prefix + std::to_string(i)).c_str(), true);
    }
}

void misuse() {
    for (int i = 0; i < 3; i++) {
        TracyCZoneN(a, "A", 1);
        TracyCZoneN(b, "B", 1); // ends too late
        TracyCZoneEnd(a);
        TracyCZoneEnd(b);
        TracyFree((void *)0x1000);
    }
    tick();
}

void new_gpu_context(uint8_t context, const char *name) {
    const uint8_t vulkan = 2;
    ___tracy_emit_gpu_new_context_serial({0, 1.0f, context, 0, vulkan});
    ___tracy_emit_gpu_context_name_serial({context, name, uint16_t(strlen(name))});
}

// Its queries are 2 * number and the next.
void gpu_zone(uint8_t context, int number, const std::string &name) {
    uint64_t location = tracy::Profiler::AllocSourceLocation(1, "f", "g", name.data(), name.size());
    ___tracy_emit_gpu_zone_begin_alloc_serial({location, uint16_t(2 * number), context});
    ___tracy_emit_gpu_zone_end_serial({uint16_t(2 * number + 1), context});
}

void gpu_time(uint8_t context, int query) {
    ___tracy_emit_gpu_time_serial({100 * (query + 1), uint16_t(query), context});
}

void gpu_names() {
    new_gpu_context(0, "graphics");
    for (int number = 0; number < 1303; number++) {
        gpu_zone(0, number, "pass " + std::to_string(number % 81));
        gpu_time(0, 2 * number);
        gpu_time(0, 2 * number + 1);
    }
}

// Ten zones on each queue. The times come backwards, and one of each queue never.
void gpu_queues() {
    const char *queues[] = {"graphics", "compute", "transfer"};
    for (uint8_t context = 0; context < 3; context++) {
        new_gpu_context(context, queues[context]);
        for (int number = 0; number < 10; number++) {
            gpu_zone(context, number, queues[context]);
        }
    }
    for (int query = 19; query >= 0; query--) {
        for (uint8_t context = 0; context < 3; context++) {
            if (query != context) {
                gpu_time(context, query);
            }
        }
    }
}

// Keeps the plugin loaded for 0 to 30 ms, which spans the time that a query takes.
void use_plugins(const char *path, int count) {
    // Some builds of the client replace dlclose with one that does nothing.
    auto unload = (int (*)(void *))dlsym(RTLD_NEXT, "dlclose");
    for (int i = 0; i < count; i++) {
        void *plugin = dlopen(path, RTLD_NOW);
        ((void (*)(int))dlsym(plugin, "plugin_work"))(i);
        usleep(i % 31 * 1000);
        unload(plugin);
        if (dlopen(path, RTLD_NOW | RTLD_NOLOAD)) {
            exit(1);
        }
        usleep(12000);
    }
}

int main(int, char **argv) {
    std::string scene = argv[1];
    if (scene == "ticks") {
        for (int i = 0; i < atoi(argv[2]); i++) {
            tick();
        }
    } else if (scene == "wait") {
        tick_until_input();
    } else if (scene == "outlive") {
        outlive_server(argv[2]);
    } else if (scene == "pipe") {
        close_a_pipe();
    } else if (scene == "ignored-pipe" || scene == "fatal-pipe") {
        write_to_a_closed_pipe(scene == "fatal-pipe" ? SIG_DFL : SIG_IGN);
    } else if (scene == "recover") {
        recover_from_a_fault();
    } else if (scene == "fault") {
        tick_past_connection();
        *(volatile int *)nullptr = 1;
    } else if (scene == "masked") {
        crash_beside_a_masked_thread();
    } else if (scene == "queries") {
        tick_past_connection();
        printf("%d %d\n", signal(SIGFPE, SIG_IGN) == SIG_DFL, pthread_join(0, nullptr));
    } else if (scene == "undumpable") {
        prctl(PR_SET_DUMPABLE, 0);
        tick();
    } else if (scene == "sampler") {
        pose_as_sampling_client();
    } else if (scene == "connected") {
        while (!TracyIsConnected) {
            tick();
        }
        while (TracyIsConnected) {
            tick();
        }
    } else if (scene == "handlers") {
        handle_every_signal();
    } else if (scene == "leaderless") {
        leave_to_another_thread();
    } else if (scene == "serve") {
        serve();
    } else if (scene == "flood") {
        flood(atoi(argv[2]));
    } else if (scene == "names") {
        distinct_names(atoi(argv[2]), argv[3]);
    } else if (scene == "misuse") {
        misuse();
    } else if (scene == "gpu-names") {
        gpu_names();
    } else if (scene == "gpu-queues") {
        gpu_queues();
    } else if (scene == "plugin") {
        use_plugins(argv[2], atoi(argv[3]));
        tick_until_input();
    } else if (scene == "crash") {
        ZoneScopedN("doomed");
        tick_until_input();
        raise(SIGSEGV);
    } else {
        return 64;
    }
    say("done");
}

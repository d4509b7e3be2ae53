// Crashes inside a zone once a Tracy server has connected.
//
// With "misuse", it instead hands an allocated source location to the call that takes a static one,
// and the reverse. The client's own thread faults on that.
#include <csignal>
#include <cstring>
#include <sys/syscall.h>
#include <thread>
#include <tracy/Tracy.hpp>
#include <tracy/TracyC.h>
#include <unistd.h>

static int *volatile nowhere;

__attribute__((noinline)) void write_to_null() {
    ZoneScopedN("doomed");
    *nowhere = 1;
}

__attribute__((noinline)) void misuse() {
#if CLIENT_PROTOCOL < 66
    uint64_t allocated = ___tracy_alloc_srcloc(1, "file", 4, "function", 8);
#else
    uint64_t allocated = ___tracy_alloc_srcloc(1, "file", 4, "function", 8, 0);
#endif
    ___tracy_emit_zone_end(___tracy_emit_zone_begin((const ___tracy_source_location_data *)allocated, 1));
    usleep(200000);
    ___tracy_emit_zone_end(___tracy_emit_zone_begin_alloc(8, 1));
    for (;;) pause();
}

int main(int argc, char **argv) {
    std::thread(pause).detach();
    while (!TracyIsConnected) usleep(1000);
    // The client installs its handlers just after it connects, and this one last.
    // tracyd's preloaded library hides them from the C library's call.
    sighandler_t action[4];
    do {
        usleep(100000);
        syscall(SYS_rt_sigaction, SIGABRT, nullptr, action, 8);
    } while (action[0] == SIG_DFL);
    if (argc > 1 && !strcmp(argv[1], "misuse")) misuse();
    write_to_null();
}

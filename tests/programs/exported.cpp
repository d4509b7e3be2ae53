// Works and sleeps in zones on two threads. Its argument names a thread, a zone, a plot and a message.
#include <cstring>
#include <sys/prctl.h>
#include <thread>
#include <tracy/Tracy.hpp>
#include <unistd.h>
#include "burn.h"

extern "C" KEEP void to_be_renamed() { burn(0.2); }
extern "C" KEEP void plain() { burn(0.3); }
extern "C" KEEP void nap() { usleep(200000); NO_TAIL_CALL(); }

int main(int, char **argv) {
    const char *name = argv[1];
    std::thread([name] {
        prctl(PR_SET_NAME, name);
        ZoneScoped;
        ZoneName(name, strlen(name));
        ZoneText(name, strlen(name));
        TracyMessage(name, strlen(name));
        TracyPlot(name, 1.5);
        to_be_renamed();
    }).join();
    ZoneScopedN("outer");
    {
        ZoneScopedN("inner");
        plain();
    }
    nap();
}

// A library whose zones take the client of the program that loads it. Each call uses a source
// location at an address of its own, so that each has to be resolved.

#include <tracy/Tracy.hpp>
#include <unistd.h>

static tracy::SourceLocationData locations[64];

extern "C" void plugin_work(int number) {
    locations[number] = {"in plugin", __func__, __FILE__, __LINE__, 0};
    tracy::ScopedZone zone(&locations[number]);
    usleep(1000);
}

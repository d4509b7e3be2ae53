// Shares a CPU with other processes, and prints "truth PID NANOSECONDS" with the CPU time that each
// took during the zone "busy". In the zone "naps" it has to wait for them after every wake-up.
//
// Usage: contended CPU PID...
#include <cstdio>
#include <cstdlib>
#include <sched.h>
#include <tracy/Tracy.hpp>
#include <unistd.h>
#include <vector>
#include "burn.h"

static long cpu_time_of(const char *pid) {
    clockid_t clock;
    timespec time;
    if (clock_getcpuclockid(atoi(pid), &clock) || clock_gettime(clock, &time)) abort();
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

int main(int count, char **args) {
    cpu_set_t one = {};
    CPU_SET(atoi(args[1]), &one);
    sched_param none = {};
    // A thread of this class never preempts another as it wakes.
    if (sched_setaffinity(0, sizeof one, &one) || sched_setscheduler(0, SCHED_BATCH, &none)) abort();
    std::vector<long> before(count);
    {
        ZoneScopedN("busy");
        for (int index = 2; index < count; index++) before[index] = cpu_time_of(args[index]);
        burn(0.3);
        for (int index = 2; index < count; index++)
            printf("truth %s %ld\n", args[index], cpu_time_of(args[index]) - before[index]);
    }
    ZoneScopedN("naps");
    for (int round = 0; round < 40; round++) usleep(9000);
}

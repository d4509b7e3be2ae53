// Sleeps briefly in `poll_input` all the time, and now and then for MICROSECONDS in `fsync_log`.
//
// Usage: added_wait MICROSECONDS
#include <stdlib.h>
#include <unistd.h>
#include "burn.h"

KEEP void poll_input(void) { usleep(2000); NO_TAIL_CALL(); }

KEEP void fsync_log(int microseconds) {
    if (microseconds > 0) usleep(microseconds);
    NO_TAIL_CALL();
}

int main(int count, char **arguments) {
    for (int round = 0; round < 20; round++) {
        poll_input();
        fsync_log(atoi(arguments[1]));
    }
}

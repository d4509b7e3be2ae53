// Spins in a signal handler. With an argument, the handler has a stack of its own.
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
#include "burn.h"

static volatile sig_atomic_t handled;

KEEP static void handler(int signal) {
    burn(0.3);
    handled = signal;
}

KEEP void interrupted(void) {
    while (!handled) {}
}

int main(int argc, char **argv) {
    struct sigaction action = {.sa_handler = handler};
    if (argc > 1) {
        stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
        sigaltstack(&stack, NULL);
        action.sa_flags = SA_ONSTACK;
    }
    sigaction(SIGVTALRM, &action, NULL);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
    interrupted();
    return 0;
}

// Start-up, lazy binding, a throw through a destructor, and a signal.
#include <csignal>

#define KEEP extern "C" __attribute__((noinline))

static volatile int sink;

struct Guard {
    ~Guard() { sink = 1; }
};

KEEP void thrower(void) { throw 7; }

KEEP void guarded(void) {
    Guard guard;
    thrower();
}

KEEP void on_signal(int number) { sink = number; }

int main() {
    try {
        guarded();
    } catch (int) {
        std::signal(SIGUSR1, on_signal);
        std::raise(SIGUSR1);
    }
}

// Threads that wait in many ways, each with a name of its own. Prints "ready" when all are about
// to, and at the end of its input, how many waits were interrupted.
//
// Usage: standstill deadlock|locks|ceiling|states|leaderless [IDLE_THREADS]
#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "burn.h"

static std::atomic<int> starting, interruptions;

static void start(const char *name, std::function<void()> work) {
    starting++;
    std::thread([=] {
        pthread_setname_np(pthread_self(), name);
        starting--;
        work();
    }).detach();
}

extern "C" {

// Unlike most calls, this one fails with EINTR even when a debugger merely stops the thread.
KEEP void idle() {
    static int nothing = epoll_create1(0);
    for (epoll_event event;; interruptions++) epoll_wait(nothing, &event, 1, -1);
}

static std::mutex accounts, ledger;
static std::atomic<int> holders;

static void meet() {
    for (holders++; holders < 2;) sched_yield();
}

KEEP void deposit() {
    std::lock_guard first(accounts);
    meet();
    std::lock_guard second(ledger);
}

KEEP void audit() {
    std::lock_guard first(ledger);
    meet();
    std::lock_guard second(accounts);
}

KEEP void crunch() {
    for (;;) spin(1000000);
}

KEEP void nap() {
    for (;;) usleep(50);
}

KEEP void await_child() {
    if (vfork() == 0) pause();
    NO_TAIL_CALL();
}
}

static pthread_mutex_t *held(std::function<void(pthread_mutexattr_t *)> choose) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    choose(&attributes);
    auto mutex = new pthread_mutex_t;
    if (pthread_mutex_init(mutex, &attributes) || pthread_mutex_lock(mutex)) abort();
    return mutex;
}

static void contend(const char *name, int (*set)(pthread_mutexattr_t *, int), int value) {
    auto mutex = held([=](auto *attributes) { set(attributes, value); });
    start(name, [=] { pthread_mutex_lock(mutex); });
}

// The main thread holds what each thread named "mutex-..." wants.
static void wait_for_mutexes() {
    contend("mutex-plain", pthread_mutexattr_settype, PTHREAD_MUTEX_NORMAL);
    contend("mutex-recursive", pthread_mutexattr_settype, PTHREAD_MUTEX_RECURSIVE);
    contend("mutex-checked", pthread_mutexattr_settype, PTHREAD_MUTEX_ERRORCHECK);
    contend("mutex-adaptive", pthread_mutexattr_settype, PTHREAD_MUTEX_ADAPTIVE_NP);
    contend("mutex-shared", pthread_mutexattr_setpshared, PTHREAD_PROCESS_SHARED);
    contend("mutex-robust", pthread_mutexattr_setrobust, PTHREAD_MUTEX_ROBUST);
    contend("mutex-inherit", pthread_mutexattr_setprotocol, PTHREAD_PRIO_INHERIT);
    auto both = held([](auto *attributes) {
        pthread_mutexattr_setrobust(attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutexattr_setprotocol(attributes, PTHREAD_PRIO_INHERIT);
    });
    start("mutex-both", [=] { pthread_mutex_lock(both); });
    static std::timed_mutex timed;
    timed.lock();
    start("mutex-timed", [] { (void)timed.try_lock_for(std::chrono::hours(1)); });

    static std::mutex abandoned;
    std::thread([] { abandoned.lock(); }).join();
    start("abandoned", [] { abandoned.lock(); });
}

static void wait_for_other_futexes() {
    start("other-condition", [] {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable().wait(lock);
    });
    start("other-semaphore", [] {
        sem_t semaphore;
        sem_init(&semaphore, 0, 0);
        sem_wait(&semaphore);
    });
    static pthread_rwlock_t table = PTHREAD_RWLOCK_INITIALIZER;
    pthread_rwlock_wrlock(&table);
    start("other-rwlock", [] { pthread_rwlock_rdlock(&table); });
    FILE *stream = fopen("/dev/null", "w");
    flockfile(stream);
    start("other-stream", [=] { flockfile(stream); });
    start("other-lookalike", [] {
        int words[10] = {2, 0, getpid(), 1};
        syscall(SYS_futex, words, FUTEX_WAIT_PRIVATE, 2, nullptr);
    });
}

int main(int argc, char **argv) {
    std::string mode = argv[1];
    if (mode == "deadlock") {
        start("teller", deposit);
        start("auditor", audit);
    } else if (mode == "locks") {
        wait_for_mutexes();
        wait_for_other_futexes();
    } else if (mode == "ceiling") {
        sched_param priority = {1};
        if (pthread_setschedparam(pthread_self(), SCHED_FIFO, &priority)) abort();
        contend("mutex-ceiling", pthread_mutexattr_setprotocol, PTHREAD_PRIO_PROTECT);
    } else if (mode == "states") {
        start("cruncher", crunch);
        start("napper", nap);
        start("parent", await_child);
    }
    for (int count = argc > 2 ? atoi(argv[2]) : 1; count > 0; count--) start("idler", idle);
    while (starting) usleep(1000);
    puts("ready");
    fflush(stdout);
    if (mode == "leaderless") pthread_exit(nullptr);
    while (getchar() != EOF) {}
    printf("interruptions: %d\n", interruptions.load());
    fflush(stdout);
    _exit(0);
}

// Dies in the way that its argument names, each time with a message.
#include <cassert>
#include <csetjmp>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdexcept>
#include <string>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <thread>
#include <unistd.h>

volatile int lives;
sigjmp_buf survived;

struct Tagged {
    virtual ~Tagged() {}
    long tag = 7;
};

struct SaveError : Tagged, std::exception {
    std::string text = "the disk has no room for slot " + std::to_string(lives);
    const char *what() const noexcept override { return text.c_str(); }
};

struct Plain {
    const char *secret = "not the message";
};

static void fail() { assert(lives == 77); }

static void load() { throw std::runtime_error("level " + std::to_string(lives + 7) + " is missing"); }

static void promise() noexcept { load(); }

static void forbid_getppid() {
    sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog filter = {4, steps};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

int main(int, char **argv) {
    auto is = [&](const char *mode) { return !strcmp(argv[1], mode); };
    if (is("assert")) fail();
    if (is("thread")) std::thread(fail).join();
    if (is("handler")) {
        signal(SIGABRT, [](int) { _exit(3); });
        fail();
    }
    if (is("free")) {
        void *volatile block = malloc(9);
        free(block);
        free(block);
    }
    if (is("throw")) load();
    if (is("noexcept")) promise();
    if (is("rethrow")) std::rethrow_exception(std::make_exception_ptr(std::out_of_range("slot 9")));
    if (is("own")) throw SaveError();
    if (is("constant")) throw std::bad_alloc();
    if (is("plain")) throw Plain();
    if (is("int")) throw 7;
    if (is("seccomp")) {
        forbid_getppid();
        getppid();
    }
    if (is("survived")) {
        signal(SIGABRT, [](int) { siglongjmp(survived, 1); });
        if (!sigsetjmp(survived, 1)) fail();
        signal(SIGABRT, SIG_DFL);
        abort();
    }
    try {
        load();
    } catch (...) {
        abort();
    }
}

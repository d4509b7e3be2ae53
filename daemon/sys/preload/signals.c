// Once a server connects, a stock client installs a handler that aborts the program on six signals,
// and one that freezes a thread. Here it gets only those signals of which the program would die
// anyway, and the program then dies of the original one.
#include "library.h"
#include <setjmp.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// How long the client may take to send its last events.
#define CRASH_SECONDS 10

static const struct sigaction default_action = { .sa_handler = SIG_DFL };
static void (*_Atomic clients_handler)(int, siginfo_t *, void *);
static struct sigaction clients_freezer;
static _Atomic pid_t crashed_thread;
// The client cannot freeze a thread that blocks SIGPWR, which could then outlive the crash.
static atomic_bool may_not_freeze;
static jmp_buf after_clients_handler;

DECLARE_NEXT(sigaction)
DECLARE_NEXT(signal)
DECLARE_NEXT(sigprocmask)
DECLARE_NEXT(pthread_sigmask)

// The client is given this as each signal's previous handler, so its attempt to restore one shows.
static void previous_handler(int signal)
{
	(void)signal;
}

static void die_soon(int signal)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal };
	struct itimerspec once = { .it_value.tv_sec = CRASH_SECONDS };
	int timer;
	if (!syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer))
		syscall(SYS_timer_settime, timer, 0, &once, NULL);
}

// The client's handler ends in `abort`.
static void on_abort(int signal)
{
	next_sigaction()(signal, &default_action, NULL);
	if (crashed_thread == syscall(SYS_gettid))
		_longjmp(after_clients_handler, 1);
	raise(signal);
}

static void on_crash(int signal, siginfo_t *details, void *context)
{
	pid_t none = 0, thread = syscall(SYS_gettid);
	next_sigaction()(signal, &default_action, NULL);
	// A forked child has the handlers, but not the client's threads.
	if (client_process == getpid() && !may_not_freeze &&
	    atomic_compare_exchange_strong(&crashed_thread, &none, thread) && !_setjmp(after_clients_handler)) {
		die_soon(signal);
		next_sigaction()(SIGPWR, &clients_freezer, NULL);
		clients_handler(signal, details, context);
	}
	// It arrives on the return, so a core dump has the original registers.
	syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), signal, details);
}

static void offer_to_client(int signal, const struct sigaction *wanted)
{
	struct sigaction now;
	if (signal == SIGPWR) {
		clients_freezer = *wanted;
	} else if (signal != SIGPIPE && !next_sigaction()(signal, NULL, &now) && now.sa_handler == SIG_DFL) {
		clients_handler = wanted->sa_sigaction;
		next_sigaction()(signal, &(struct sigaction){ .sa_sigaction = on_crash, .sa_flags = SA_SIGINFO }, &now);
		// The program may have set it meanwhile.
		if (now.sa_handler != SIG_DFL)
			next_sigaction()(signal, &now, NULL);
	}
}

static void take_from_client(int signal)
{
	struct sigaction now;
	if (!next_sigaction()(signal, NULL, &now) && now.sa_sigaction == on_crash)
		next_sigaction()(signal, &default_action, NULL);
}

EXPORTED int sigaction(int signal, const struct sigaction *restrict action, struct sigaction *restrict previous)
{
	if (!client_process)
		PASS_ON next_sigaction()(signal, action, previous);
	if (action && signal == SIGABRT && crashed_thread)
		return next_sigaction()(signal, &(struct sigaction){ .sa_handler = on_abort }, previous);
	bool restores = action && action->sa_handler == previous_handler;
	if (restores || (action && is_profiler_thread())) {
		restores ? take_from_client(signal) : offer_to_client(signal, action);
		if (previous)
			*previous = (struct sigaction){ .sa_handler = previous_handler };
		return 0;
	}
	int result = next_sigaction()(signal, action, previous);
	// Some runtimes install a handler only where there is none.
	if (!result && previous && previous->sa_sigaction == on_crash)
		*previous = default_action;
	return result;
}

EXPORTED sighandler_t signal(int number, sighandler_t handler)
{
	sighandler_t previous = next_signal()(number, handler);
	return (void *)previous == (void *)on_crash ? SIG_DFL : previous;
}

// glibc's name for `signal` in strictly standard C.
EXPORTED sighandler_t __sysv_signal(int number, sighandler_t handler)
{
	struct sigaction previous, action = { .sa_handler = handler, .sa_flags = SA_RESETHAND | SA_NODEFER };
	return sigaction(number, &action, &previous) ? SIG_ERR : previous.sa_handler;
}

static void note_mask(int how, const sigset_t *set)
{
	if (!may_not_freeze && how != SIG_UNBLOCK && set && sigismember(set, SIGPWR))
		may_not_freeze = true;
}

EXPORTED int sigprocmask(int how, const sigset_t *restrict set, sigset_t *restrict previous)
{
	note_mask(how, set);
	PASS_ON next_sigprocmask()(how, set, previous);
}

EXPORTED int pthread_sigmask(int how, const sigset_t *restrict set, sigset_t *restrict previous)
{
	note_mask(how, set);
	PASS_ON next_pthread_sigmask()(how, set, previous);
}

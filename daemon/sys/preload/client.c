// Notices a stock client, and paces its exit. `run` has a client wait there for a server, which
// here ends once none can be expected. A client without a destructor is given time to send its rest.
#include "library.h"
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define PROFILER_THREAD "Tracy Profiler"
// The whole answer with which a client accepts a handshake.
#define WELCOME 1

// How long an exit waits for a client to listen, for tracyd to connect, and for the last events.
#define LISTEN_MS 1000
#define CONNECT_MS 5000
#define MIN_FLUSH_MS 200
#define MAX_FLUSH_MS 2000
// A client has nothing queued after this long without sending. It reports the load every 100 ms.
#define QUIET_MS 60

_Atomic pid_t client_process;
// The client's thread that its destructor waits for, and since when.
static _Atomic pthread_t awaited_thread;
static _Atomic long awaited_since;
// A thread that has given up stays for good, since unwinding it can abort a program that has its
// own copy of the C++ runtime.
static _Atomic pthread_t parked_thread;
static atomic_bool has_destructor, has_listened, has_connected, is_sending;
static _Atomic long last_sent;
THREAD_LOCAL bool has_served;

DECLARE_NEXT(poll)
DECLARE_NEXT(send)
DECLARE_NEXT(pthread_join)

int __cxa_atexit(void (*)(void *), void *, void *);
// Older versions of musl lack it.
#pragma weak pthread_getname_np

static long now_ms(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

// That thread names itself before it makes any call that comes here.
bool is_profiler_thread(void)
{
	THREAD_LOCAL char name[16];
	if (!name[0])
		prctl(PR_GET_NAME, name);
	return !strcmp(name, PROFILER_THREAD);
}

// It runs after a client's destructor, which a build with delayed initialization lacks.
static void flush_at_exit(void *unused)
{
	(void)unused;
	if (has_destructor || client_process != getpid())
		return;
	long start = now_ms();
	while (!has_connected && now_ms() - start < (has_listened ? CONNECT_MS : LISTEN_MS) && !is_session_over())
		usleep(2000);
	start = now_ms();
	for (long now = start; has_connected && now - start < MAX_FLUSH_MS && !is_session_over(); now = now_ms()) {
		if (now - start > MIN_FLUSH_MS && !is_sending && now - last_sent > QUIET_MS)
			break;
		usleep(2000);
	}
}

// An allocator may call this from within `dlsym`, so it is not passed on.
EXPORTED char *getenv(const char *name)
{
	size_t length = strlen(name);
	char *value = NULL;
	for (char **entry = environ; length && entry && *entry && !value; entry++)
		if (!strncmp(*entry, name, length) && (*entry)[length] == '=')
			value = *entry + length + 1;
	// Each stock client asks for this as it starts. Under `--heap --client off` there is no mark, and nobody will connect.
	if (strcmp(name, "TRACY_PORT") || (SAMPLES_HEAP && !getenv(MARK_VARIABLE)))
		return value;
	// A client that is started anew may get the same thread handle as the last one.
	awaited_thread = 0;
	if (!atomic_exchange(&client_process, getpid()))
		__cxa_atexit(flush_at_exit, NULL, NULL);
	// tracyd has that port. Without the variable, the client takes the next free one.
	return value && !strcmp(value, RESERVED_PORT) ? NULL : value;
}

EXPORTED int pthread_join(pthread_t thread, void **result)
{
	char name[16];
	if (!client_process || !thread || !pthread_getname_np || pthread_getname_np(thread, name, sizeof(name)) ||
	    strcmp(name, PROFILER_THREAD))
		PASS_ON next_pthread_join()(thread, result);
	awaited_since = now_ms();
	awaited_thread = thread;
	has_destructor = true;
	int error;
	while ((error = pthread_tryjoin_np(thread, result)) == EBUSY && parked_thread != thread)
		usleep(500);
	return error == EBUSY ? 0 : error;
}

static bool is_listener(int socket)
{
	int listens = 0;
	return !getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){ sizeof(listens) }) && listens;
}

EXPORTED int poll(struct pollfd *descriptors, nfds_t count, int timeout)
{
	if (client_process && count == 1 && is_profiler_thread()) {
		has_listened = true;
		if (awaited_thread == pthread_self() && is_listener(descriptors->fd) &&
		    (has_served || is_session_over() || now_ms() - awaited_since > CONNECT_MS)) {
			close(descriptors->fd);
			for (parked_thread = pthread_self();;)
				pause();
		}
	}
	PASS_ON next_poll()(descriptors, count, timeout);
}

EXPORTED ssize_t send(int socket, const void *bytes, size_t size, int flags)
{
	if (!client_process || !is_profiler_thread())
		PASS_ON next_send()(socket, bytes, size, flags);
	if (size == 1 && *(const char *)bytes == WELCOME)
		has_connected = has_served = true;
	is_sending = true;
	ssize_t sent = next_send()(socket, bytes, size, flags);
	last_sent = now_ms();
	is_sending = false;
	return sent;
}

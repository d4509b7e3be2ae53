// The library that `tracyd run` preloads. It undoes the harm that tracyd's connection would do to a
// program with a stock Tracy client, and only passes calls on in any other program.
//
// It links no C library, so that it loads into programs of both glibc and musl.
// The build script defines PATH_PREFIX, MARK_VARIABLE and RESERVED_PORT from src/preload/constants.rs.
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define EXPORTED __attribute__((visibility("default")))
#define THREAD_LOCAL static __thread __attribute__((tls_model("initial-exec")))
// A call that is passed on in this way leaves no frame of the library in the program's stacks.
#define PASS_ON __attribute__((musttail)) return

// Defines `next_NAME()`, which returns the function that the program would have called.
#define DECLARE_NEXT(name)                                             \
	static __typeof__(&name) next_##name(void)                     \
	{                                                              \
		static void *_Atomic next;                             \
		if (!next)                                             \
			next = dlsym(RTLD_NEXT, #name);                \
		return (__typeof__(&name))(void *)next;                \
	}                                                              \
	/* The first call may come where `dlsym` is not safe. */       \
	__attribute__((constructor)) static void find_next_##name(void) \
	{                                                              \
		next_##name();                                         \
	}

// The process in which a stock client has started, or 0. A forked child has its parent's id here.
extern _Atomic pid_t client_process;

// Whether the calling thread is the one that serves a stock client's port.
bool is_profiler_thread(void);

// Whether `tracyd run` has ended.
bool is_session_over(void);

// The library's file ends in the id of `tracyd run`, or in 0 if the session outlasts that.
// Returns a descriptor of a copy of it, or -1 if the program in `file` could not load it.
// `search_path` is null unless `file` is to be looked up as a command.
int tracyd_open_preload(const char *file, const char *search_path, const void *image, size_t size);

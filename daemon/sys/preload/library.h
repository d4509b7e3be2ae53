// The library that `tracyd run` preloads. It undoes the harm that tracyd's connection would do to a
// program with a stock Tracy client, and makes node and .NET name their code. In any other program it
// only passes calls on. For `--heap` it is built once more, with SAMPLES_HEAP and the files in `heap`.
//
// It links no C library, so that it loads into programs of both glibc and musl.
// The build script defines the constants of src/preload/constants.rs.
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
// The lowest free number from here on is unlikely to be one that a program expects to be closed.
#define MIN_DESCRIPTOR 200
// This makes .NET write a perf map. The leading zero tells it from a setting of the user's.
#define DOTNET_SETTING "DOTNET_PerfMapEnabled=03"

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

// Keeps the next program from inheriting the files that a runtime has opened for its perf map.
void keep_jit_files_from_exec(void);

// Calls `start` with an environment that has the library, if the program in `file` can load it.
typedef int starter(void *context, const char *file, char *const arguments[], char *const variables[]);
int start_with_library(starter *start, void *context, const char *file, const char *search_path,
		       char *const arguments[], char *const variables[]);

// The library's file ends in the id of `tracyd run`, or in 0 if the session outlasts that.
// Returns a descriptor of a copy of it that has this `name`, or -1 if the program in `file` could not load it.
// `search_path` is null unless `file` is to be looked up as a command.
int tracyd_open_preload(const char *file, const char *search_path, const char *name, const void *image, size_t size);

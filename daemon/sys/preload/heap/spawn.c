// Passes the library on through the ways of starting a program whose `execve` cannot be replaced.
#include "../library.h"
#include <errno.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

DECLARE_NEXT(posix_spawn)
DECLARE_NEXT(posix_spawnp)

// A spawn's actions cannot be read. One that closes the library's descriptor would make the loader complain,
// and one that changes the directory would change which program a relative path means.
static _Atomic bool may_close_library, may_change_directory;

#define NOTE_ACTION(name, type, flag, condition)                                                          \
	EXPORTED int posix_spawn_file_actions_##name(posix_spawn_file_actions_t *actions, type argument)  \
	{                                                                                                 \
		int (*next)(posix_spawn_file_actions_t *, type) = dlsym(RTLD_NEXT, __func__);             \
		flag |= condition;                                                                        \
		return next ? next(actions, argument) : ENOSYS;                                           \
	}
NOTE_ACTION(addclose, int, may_close_library, argument >= MIN_DESCRIPTOR)
NOTE_ACTION(addclosefrom_np, int, may_close_library, true)
NOTE_ACTION(addchdir_np, const char *, may_change_directory, true)
NOTE_ACTION(addfchdir_np, int, may_change_directory, true)

struct spawn {
	__typeof__(&posix_spawn) function;
	pid_t *child;
	const posix_spawn_file_actions_t *actions;
	const posix_spawnattr_t *attributes;
};

static int spawn(void *context, const char *file, char *const arguments[], char *const variables[])
{
	struct spawn *it = context;
	return it->function(it->child, file, it->actions, it->attributes, arguments, variables);
}

static int spawn_with_library(struct spawn it, const char *file, const char *search_path, char *const arguments[],
			      char *const variables[])
{
	bool is_relative = *file != '/' && (!search_path || strchr(file, '/'));
	if (it.actions && (may_close_library || (may_change_directory && is_relative)))
		return spawn(&it, file, arguments, variables);
	return start_with_library(spawn, &it, file, search_path, arguments, variables);
}

EXPORTED int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
			 const posix_spawnattr_t *attributes, char *const arguments[], char *const variables[])
{
	return spawn_with_library((struct spawn){ next_posix_spawn(), child, actions, attributes }, path, NULL, arguments, variables);
}

EXPORTED int posix_spawnp(pid_t *child, const char *command, const posix_spawn_file_actions_t *actions,
			  const posix_spawnattr_t *attributes, char *const arguments[], char *const variables[])
{
	struct spawn it = { next_posix_spawnp(), child, actions, attributes };
	const char *search_path = getenv("PATH");
	if (!search_path && !strchr(command, '/'))
		return spawn(&it, command, arguments, variables);
	return spawn_with_library(it, command, search_path, arguments, variables);
}

// Collects the arguments from `first` up to a null pointer, and leaves `rest` after that.
#define COLLECT(arguments, first, rest)                                       \
	va_list rest;                                                         \
	size_t count = 1;                                                     \
	va_start(rest, first);                                                \
	for (const char *word = first; word; word = va_arg(rest, char *))     \
		count++;                                                      \
	va_end(rest);                                                         \
	char *arguments[count];                                               \
	va_start(rest, first);                                                \
	for (size_t index = 0; index < count; index++)                        \
		arguments[index] = index ? va_arg(rest, char *) : (char *)first

EXPORTED int execl(const char *path, const char *first, ...)
{
	COLLECT(arguments, first, rest);
	va_end(rest);
	return execv(path, arguments);
}

EXPORTED int execlp(const char *command, const char *first, ...)
{
	COLLECT(arguments, first, rest);
	va_end(rest);
	return execvp(command, arguments);
}

EXPORTED int execle(const char *path, const char *first, ...)
{
	COLLECT(arguments, first, rest);
	char *const *variables = va_arg(rest, char *const *);
	va_end(rest);
	return execve(path, arguments, variables);
}

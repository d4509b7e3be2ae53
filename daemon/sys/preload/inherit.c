// Takes the library out of the environment, and puts it back for each exec of a program that can
// load it. So no static, 32-bit, setuid or contained program ever sees it.
#include "library.h"

#include "arch.h"
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define VARIABLE "LD_PRELOAD="
// An entry is renamed in place, since some runtimes find the auxiliary vector by the entries' number.
#define RENAMED "TRACYD_LIB="
// An environment without this was cleared on purpose, and stays so unless the user has asked for the heap.
#define MARK MARK_VARIABLE "="
// These go on the stack, which may be a small one.
#define MAX_VARIABLES 2048
#define MAX_PRELOAD_BYTES 4096

static const char *image;
static size_t image_size;
static pid_t session;
static int seccomp_mode;
static struct stat root, pid_namespace;

DECLARE_NEXT(execve)
DECLARE_NEXT(execvpe)

static bool is_preload(const char *entry)
{
	return !strncmp(entry, VARIABLE, strlen(VARIABLE));
}

// This runs before `main`, and a program may have functions of its own with names like `close`.
static void keep_image(long file)
{
	struct stat status;
	if (!syscall(SYS_fstat, file, &status) && !RAW_STAT("/", &root) &&
	    !RAW_STAT("/proc/self/ns/pid", &pid_namespace)) {
		const char *mapped = (char *)syscall(SYS_mmap, NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0L);
		if (mapped != MAP_FAILED) {
			image = mapped;
			image_size = status.st_size;
			memcpy(&session, image + image_size - sizeof(session), sizeof(session));
			seccomp_mode = syscall(SYS_prctl, PR_GET_SECCOMP);
		}
	}
	syscall(SYS_close, file);
}

__attribute__((constructor)) static void leave_environment(void)
{
	int error = errno;
	for (char **entry = environ; entry && *entry; entry++) {
		char *rest, *own = is_preload(*entry) ? strstr(*entry, PATH_PREFIX) : NULL;
		if (!own)
			continue;
		keep_image(strtol(own + strlen(PATH_PREFIX), &rest, 10));
		if (*rest) {
			// `/proc` still shows what is cut off, so that must have the form of a variable.
			size_t length = strlen(rest);
			memmove(own, rest + 1, length);
			memcpy(own + length, RENAMED, strlen(RENAMED));
		} else if (own[-1] == ':') {
			own[-1] = 0;
			memcpy(own, RENAMED, strlen(RENAMED));
		} else {
			memcpy(*entry, RENAMED, strlen(RENAMED));
		}
	}
	errno = error;
}

bool is_session_over(void)
{
	return session && kill(session, 0) && errno == ESRCH;
}

static bool is_still(const char *path, const struct stat *before)
{
	struct stat now;
	return !stat(path, &now) && now.st_dev == before->st_dev && now.st_ino == before->st_ino;
}

static void append_number(char *end, int number)
{
	int digits = 1;
	for (int rest = number; rest >= 10; rest /= 10)
		digits++;
	for (end[digits] = 0; digits--; number /= 10)
		end[digits] = '0' + number % 10;
}

int start_with_library(starter *start, void *context, const char *file, const char *search_path,
		       char *const arguments[], char *const variables[])
{
	size_t count = 0;
	const char *others = NULL;
	bool is_marked = SAMPLES_HEAP, has_setting = false;
	for (; variables && variables[count]; count++) {
		others = is_preload(variables[count]) ? variables[count] : others;
		is_marked |= !strncmp(variables[count], MARK, strlen(MARK));
		has_setting |= !strcmp(variables[count], DOTNET_SETTING);
	}
	keep_jit_files_from_exec();
	// The setting is for one process. No map of the next one would be removed.
	char *own[has_setting && count <= MAX_VARIABLES ? count : 1];
	if (has_setting && count <= MAX_VARIABLES) {
		size_t kept = 0;
		for (size_t index = 0; index < count; index++)
			if (strcmp(variables[index], DOTNET_SETTING))
				own[kept++] = variables[index];
		own[count = kept] = NULL;
		variables = own;
	}
	size_t length = others ? strlen(others) : 0;
	bool fits = count <= MAX_VARIABLES && length <= MAX_PRELOAD_BYTES && !(others && strstr(others, PATH_PREFIX));
	// Another root may have an older C library, and in another pid namespace the session has no id.
	// A launcher's new seccomp filter may kill it for the calls that follow.
	bool is_wanted = image && is_marked && fits && prctl(PR_GET_SECCOMP) == seccomp_mode && is_still("/", &root) &&
			 is_still("/proc/self/ns/pid", &pid_namespace) && !is_session_over();
	int library = is_wanted ? tracyd_open_preload(file, search_path, LIBRARY_NAME, image, image_size) : -1;
	if (library < 0)
		return start(context, file, arguments, variables);

	char preload[length + 64], *extended[count + 2], **next = extended;
	// The heap sampler has to come before an allocator that the user preloads.
	bool is_first = SAMPLES_HEAP || !others;
	append_number(stpcpy(is_first ? stpcpy(preload, VARIABLE) : stpcpy(stpcpy(preload, others), ":"), PATH_PREFIX), library);
	if (is_first && others)
		strcat(strcat(preload, ":"), others + strlen(VARIABLE));
	for (size_t index = 0; index < count; index++)
		if (!is_preload(variables[index]) && strncmp(variables[index], RENAMED, strlen(RENAMED)))
			*next++ = variables[index];
	next[0] = preload;
	next[1] = NULL;
	int result = start(context, file, arguments, extended);
	int error = errno;
	close(library);
	errno = error;
	return result;
}

static int exec(void *function, const char *file, char *const arguments[], char *const variables[])
{
	return ((__typeof__(&execve))function)(file, arguments, variables);
}

EXPORTED int execve(const char *path, char *const arguments[], char *const variables[])
{
	return start_with_library(exec, next_execve(), path, NULL, arguments, variables);
}

EXPORTED int execv(const char *path, char *const arguments[])
{
	return start_with_library(exec, next_execve(), path, NULL, arguments, environ);
}

EXPORTED int execvp(const char *command, char *const arguments[])
{
	// Without the variable, each C library searches directories of its own choice.
	const char *search_path = getenv("PATH");
	if (!search_path && !strchr(command, '/'))
		return next_execvpe()(command, arguments, environ);
	return start_with_library(exec, next_execvpe(), command, search_path, arguments, environ);
}

// Makes node and .NET write a perf map, unless the user has made a choice of their own.
//
// The map is created here, with a second link in the session's directory. That link shows which maps
// are tracyd's to remove. The runtime then writes to the same inode.
#include "library.h"

#include "arch.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
// This is `v8::V8::SetFlagsFromString`, which node exports for its addons. Unlike NODE_OPTIONS, it
// takes every flag, hides no setting in a file, and shows neither to scripts nor to children.
#define SET_V8_FLAGS "_ZN2v82V818SetFlagsFromStringEPKc"
#define V8_FLAGS "--perf-basic-prof --interpreted-frames-native-stack --no-logfile-per-isolate --logfile=/proc/self/fd/%d"
// node's own options come first, so the start of a longer command line is enough.
#define MAX_COMMAND_BYTES 16384
// A runtime opens its files at its start, so they have low numbers.
#define MAX_DESCRIPTOR 64

// An option with one of these words asks for V8's files itself, is at odds with the flags, or names a
// file of further options.
static const char *const NODE_CONFLICTS[] = { "prof", "log", "interpreted", "jitless", "lite", "snapshot", "env-file", "config-file" };

// The files that the runtime opens because of this library.
static struct stat own_files[2];
static size_t own_file_count;

// This runs before `main`, and a program may have a `getenv` of its own.
static const char *after_prefix(const char *prefix)
{
	for (char **entry = environ; entry && *entry; entry++)
		if (!strncmp(*entry, prefix, strlen(prefix)))
			return *entry + strlen(prefix);
	return NULL;
}

static void note_own(int file)
{
	if (own_file_count < COUNT(own_files) && !fstat(file, &own_files[own_file_count]))
		own_file_count++;
}

void keep_jit_files_from_exec(void)
{
	struct stat status;
	for (int file = 3; own_file_count && file < MAX_DESCRIPTOR; file++)
		for (size_t index = fstat(file, &status) ? own_file_count : 0; index < own_file_count; index++)
			if (status.st_dev == own_files[index].st_dev && status.st_ino == own_files[index].st_ino)
				fcntl(file, F_SETFD, FD_CLOEXEC);
}

// Creates `/tmp/KIND-PID.map`. It fails if the file exists or cannot be written, where V8 would abort.
static bool create_map(const char *directory, const char *kind)
{
	char own[PATH_MAX], shared[64];
	struct stat status;
	struct rlimit file_size;
	snprintf(own, sizeof(own), "%s/%s-%d.map", directory, kind, getpid());
	snprintf(shared, sizeof(shared), "/tmp/%s-%d.map", kind, getpid());
	// A write past the limit on the size of files would raise SIGXFSZ.
	if (getrlimit(RLIMIT_FSIZE, &file_size) || file_size.rlim_cur != RLIM_INFINITY)
		return false;
	mkdir(directory, 0700);
	if (lstat(directory, &status) || !S_ISDIR(status.st_mode) || status.st_uid != geteuid())
		return false;
	int file = open(own, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (file < 0)
		return false;
	bool is_created = !access(own, W_OK) && !link(own, shared);
	if (is_created)
		note_own(file);
	close(file);
	return is_created;
}

static bool has_conflict(const char *options)
{
	for (size_t index = 0; options && index < COUNT(NODE_CONFLICTS); index++)
		if (strstr(options, NODE_CONFLICTS[index]))
			return true;
	return false;
}

static bool command_has_conflict(void)
{
	char words[MAX_COMMAND_BYTES + 1];
	int file = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
	if (file < 0)
		return true;
	ssize_t size = read(file, words, MAX_COMMAND_BYTES);
	close(file);
	if (size <= 0)
		return true;
	words[size] = 0;
	// The options end at the script: the first word that is no option, and cannot be the value of one.
	bool may_be_value = false;
	for (char *word = words + strlen(words) + 1; word < words + size; word += strlen(word) + 1) {
		if (*word != '-' && !may_be_value)
			return false;
		if (*word == '-' && has_conflict(word))
			return true;
		may_be_value = *word == '-' && !strchr(word, '=');
	}
	return size == MAX_COMMAND_BYTES;
}

// With a perf map, V8 also writes a log. It would put that in the working directory, and on the
// standard output if it were given /dev/null. So it gets a regular file that cannot grow.
static int open_log(void)
{
	int file = memfd_create("tracyd-v8-log", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (file < 0)
		return -1;
	int copy = fcntl(file, F_ADD_SEALS, F_SEAL_GROW) ? -1 : fcntl(file, F_DUPFD_CLOEXEC, MIN_DESCRIPTOR);
	close(file);
	return copy;
}

static void configure_node(const char *directory)
{
	void (*set_flags)(const char *) = dlsym(RTLD_DEFAULT, SET_V8_FLAGS);
	// This clears the error of a failed search.
	dlerror();
	if (!set_flags || has_conflict(after_prefix("NODE_OPTIONS=")) || command_has_conflict())
		return;
	int log = open_log();
	if (log < 0)
		return;
	if (!create_map(directory, "perf")) {
		close(log);
		return;
	}
	note_own(log);
	char flags[sizeof(V8_FLAGS) + 16];
	snprintf(flags, sizeof(flags), V8_FLAGS, log);
	set_flags(flags);
}

static void configure_dotnet(const char *directory)
{
	// Older versions write a list of their assemblies too.
	if (!after_prefix("DOTNET_PerfMap") && !after_prefix("COMPlus_PerfMap") && create_map(directory, "perf") &&
	    create_map(directory, "perfinfo"))
		putenv(DOTNET_SETTING);
}

__attribute__((constructor)) static void ask_for_perf_map(void)
{
	static const char DOTNET_CONFIG[] = ".runtimeconfig.json";
	const char *directory = after_prefix(JIT_VARIABLE "=");
	char path[PATH_MAX + sizeof(DOTNET_CONFIG)];
	int error = errno;
	long length = directory ? RAW_READLINK("/proc/self/exe", path, PATH_MAX) : 0;
	if (length > 0 && *path == '/') {
		path[length] = 0;
		const char *name = strrchr(path, '/') + 1;
		bool is_node = !strncmp(name, "node", strlen("node")), is_dotnet = !strcmp(name, "dotnet");
		// A .NET program's own launcher has any name, and this file beside it.
		memcpy(path + length, DOTNET_CONFIG, sizeof(DOTNET_CONFIG));
		if (is_dotnet || !RAW_ACCESS(path, F_OK))
			configure_dotnet(directory);
		else if (is_node)
			configure_node(directory);
	}
	errno = error;
}

// Takes memory in known amounts. Each word on the command line names a function below, and they take turns.
// Every `leak_` function keeps 32 MiB, and every `churn_` function takes much more and keeps nothing.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (1 << 20)
#define ROUNDS 16
#define STEP (32 * MIB / ROUNDS)
#define SCENE static __attribute__((noinline)) void

static inline __attribute__((always_inline)) void *touch(void *memory, size_t size)
{
	if (!memory || memory == MAP_FAILED)
		abort();
	for (size_t at = 0; at < size; at += 4096)
		((volatile char *)memory)[at] = 1;
	return memory;
}

#define MAP(size, flags) mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0)

SCENE leak_small(void)
{
	for (int index = 0; index < STEP / 1024; index++)
		touch(malloc(1024), 1024);
}

SCENE leak_relatives(void)
{
	for (int index = 0; index < STEP / 8192; index++) {
		void *aligned = NULL;
		if (posix_memalign(&aligned, 32, 2048))
			abort();
		touch(aligned, 2048);
		touch(calloc(2, 1024), 2048);
		touch(aligned_alloc(16, 2048), 2048);
		touch(realloc(malloc(100), 2048), 2048);
	}
}

// glibc moves so large a block with `mremap`.
SCENE leak_resized(void)
{
	static char *block;
	static size_t size;
	block = realloc(block, size + STEP);
	touch(block + size, STEP);
	size += STEP;
}

SCENE leak_mapped(void)
{
	touch(MAP(STEP, 0), STEP);
}

SCENE leak_huge(void)
{
	char *start = MAP(2 * STEP, 0), *aligned = (char *)(((uintptr_t)start + STEP) & -STEP);
	munmap(start, aligned - start);
	munmap(aligned + STEP, start + STEP - aligned);
	madvise(aligned, STEP, MADV_HUGEPAGE);
	touch(aligned, STEP);
}

SCENE leak_populated(void)
{
	touch(MAP(STEP, MAP_POPULATE), STEP);
}

SCENE churn_small(void)
{
	for (int index = 0; index < 20000; index++)
		free(touch(malloc(1024), 1024));
}

SCENE churn_mapped(void)
{
	munmap(touch(MAP(16 * MIB, 0), 16 * MIB), 16 * MIB);
}

SCENE churn_advised(void)
{
	static char *region;
	region = region ?: mmap(NULL, 4 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	mprotect(region, 4 * MIB, PROT_READ | PROT_WRITE);
	madvise(touch(region, 4 * MIB), 4 * MIB, MADV_DONTNEED);
}

SCENE churn_moved(void)
{
	char *start = touch(MAP(4 * MIB, 0), 4 * MIB);
	// The mapping has to move, since its last page is now another.
	mprotect(start + 4 * MIB - 4096, 4096, PROT_READ);
	munmap(mremap(start, 4 * MIB - 4096, 8 * MIB, MREMAP_MAYMOVE), 8 * MIB);
	munmap(start + 4 * MIB - 4096, 4096);
}

// Holds 32 MiB until the last round, as a program does that cleans up before its exit.
SCENE hold(void)
{
	static void *blocks[ROUNDS];
	static int count;
	blocks[count++] = touch(MAP(STEP, 0), STEP);
	for (int index = 0; count == ROUNDS && index < ROUNDS; index++)
		munmap(blocks[index], STEP);
}

static void *on_thread(void *unused)
{
	churn_small();
	leak_small();
	return unused;
}

SCENE thread(void)
{
	pthread_t threads[2];
	pthread_create(&threads[0], NULL, on_thread, NULL);
	pthread_create(&threads[1], NULL, (void *(*)(void *))(void (*)(void))churn_small, NULL);
	for (int index = 0; index < 2; index++)
		pthread_join(threads[index], NULL);
}

static void on_alarm(int signal)
{
	(void)signal;
	munmap(touch(MAP(65536, 0), 4096), 65536);
}

SCENE alarms(void)
{
	signal(SIGALRM, on_alarm);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 500 }, { 0, 500 } }, NULL);
}

SCENE locked(void)
{
	mlockall(MCL_CURRENT | MCL_FUTURE);
}

SCENE locked_on_fault(void)
{
	mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT);
}

SCENE slowly(void)
{
	usleep(50000);
}

// Each child keeps 32 MiB of its own. A forked one has its parent's blocks too, which are not its leaks.
SCENE children(void)
{
	static int round;
	char *arguments[] = { "memory", "leak_small", NULL };
	pid_t child = ++round == ROUNDS || round == ROUNDS - 1 ? fork() : 1;
	if (!child && round == ROUNDS)
		execl("/proc/self/exe", arguments[0], arguments[1], NULL);
	for (int index = 0; !child && index < ROUNDS; index++)
		leak_small();
	if (!child)
		_exit(0);
	if (round == 1)
		posix_spawn(&child, "/proc/self/exe", NULL, NULL, arguments, environ);
	for (int status; wait(&status) > 0;)
		if (status)
			abort();
}

#define ENTRY(name) { #name, name }
static const struct {
	const char *name;
	void (*run)(void);
} SCENES[] = {
	ENTRY(leak_small),  ENTRY(leak_relatives), ENTRY(leak_resized),	 ENTRY(leak_mapped), ENTRY(leak_huge), ENTRY(leak_populated),
	ENTRY(churn_small), ENTRY(churn_mapped),   ENTRY(churn_advised), ENTRY(churn_moved), ENTRY(hold),      ENTRY(thread),
	ENTRY(alarms),	    ENTRY(locked),	   ENTRY(slowly),	 ENTRY(children),    ENTRY(locked_on_fault),
};

int main(int count, char **words)
{
	for (int round = 0; round < ROUNDS; round++)
		for (int word = 1; word < count; word++)
			for (size_t index = 0; index < sizeof(SCENES) / sizeof(*SCENES); index++)
				if (!strcmp(words[word], SCENES[index].name))
					SCENES[index].run();
	// The kernel's own figures are the truth to compare with.
	char line[256];
	for (FILE *file = fopen("/proc/self/status", "r"); fgets(line, sizeof(line), file);)
		if (!strncmp(line, "VmHWM", 5))
			fputs(line, stdout);
	return 0;
}

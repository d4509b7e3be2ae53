// Native functions for scripts to call.
#include <stdlib.h>
#include <time.h>

static long thread_microseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

__attribute__((noinline)) void spin(long microseconds)
{
	for (long end = thread_microseconds() + microseconds; thread_microseconds() < end;)
		for (volatile int i = 0; i < 10000; i++) {
		}
}

__attribute__((noinline)) void call_back(void (*function)(void))
{
	function();
	// This keeps the call from becoming a jump.
	__asm__ volatile("");
}

__attribute__((noinline)) void write_to_null(int value)
{
	volatile int *volatile nowhere = 0;
	*nowhere = value;
}

// Each frame has a pointer of its own twice, as in a walk of a tree. A negative depth overflows the stack.
__attribute__((noinline)) void descend(long depth)
{
	void *volatile node[2] = { malloc(8) };
	node[1] = node[0];
	if (depth)
		descend(depth - 1);
	else
		spin(100000);
	free(node[1]);
}

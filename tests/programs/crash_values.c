// Faults below frames with scalars of every kind. It is also compiled as C++.
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

enum mood { CALM, ANGRY = 5, GONE = -2 };
struct point {
	int x, y;
};
typedef const volatile uint16_t level_t;

int *volatile nowhere;
volatile long sink;

__attribute__((noinline)) void note(long value) { sink += value; }

static inline __attribute__((always_inline)) int store(int *target, int value, bool aborts)
{
	int doubled = value * 2;
	if (aborts)
		abort();
	*target = doubled;
	return doubled + value;
}

__attribute__((noinline)) int hit(int damage, enum mood mood, char grade, double ratio, bool aborts)
{
	long total = damage * 1000L - 7;
	note(total);
	for (int round = 0; round < damage; round++) {
		signed char below = (signed char)-round;
		note(below + grade);
		if (round == 2)
			total += store(nowhere, round + damage, aborts);
	}
	return (int)(total * ratio) + mood;
}

__attribute__((noinline)) int forgetful(int passed, struct point at, unsigned flags)
{
	note(passed + at.y);
	return hit(4, GONE, 'b', 0.1, flags & 1) + 1;
}

__attribute__((noinline)) int descend(int depth, unsigned flags, int c, int d, int e, int f, long seventh)
{
	const int limit = -3;
	level_t level = 65535;
	float third = 1.0f / (float)(depth + 3);
	volatile double huge = 1e300;
	__int128 wide = (__int128)seventh * -((__int128)1 << 70);
	char secret[] = "swordfish";
	const char *text = secret;
	struct point at = { depth, c + d + e + f };
	int result = depth ? descend(depth - 1, flags, c, d, e, f, seventh + 1) : forgetful(41, at, flags);
	note((long)text + level + limit + (long)(wide >> 64));
	return result + (int)(third * huge);
}

int main(int argc, char **argv)
{
	int count = argc + 1;
	return descend(count, argc > 1, argc, 2, 3, 4, argv[0][0]) + count;
}

// Keeps 32 MiB from `new` in its several forms, and churns with them. As a library, it does so in `run`.
#include <cstdio>
#include <cstring>
#include <new>

struct alignas(128) Aligned {
	char bytes[1024];
};
struct Plain {
	char bytes[1024];
};
void *volatile last;

extern "C" __attribute__((noinline)) void leak_small()
{
	for (int index = 0; index < 8192; index++) {
		last = new Plain;
		last = new Aligned;
		last = new (std::nothrow) char[1024];
		last = new Plain[1];
	}
}

extern "C" __attribute__((noinline)) void churn_small()
{
	for (int index = 0; index < 50000; index++) {
		delete static_cast<Plain *>(last = new Plain);
		delete[] static_cast<Aligned *>(last = new Aligned[2]);
	}
}

extern "C" int run(bool may_fail)
{
	// A failure must reach the program, and must not end the sampling.
	try {
		last = may_fail ? new char[1ull << 60] : throw std::bad_alloc();
	} catch (const std::bad_alloc &) {
		churn_small();
		leak_small();
		return 0;
	}
	return 1;
}

int main(int count, char **)
{
	return run(count > 1);
}

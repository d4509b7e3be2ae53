// Counts the calls of C++'s `new` and `delete`, where the allocator has its own. Those of a C++ library call
// `malloc` and `free`, so they are only passed on.
#include "heap.h"

// These are the mangled names of the plain, aligned, sized and non-throwing forms, for objects and arrays.
#define FORMS(each, stem) each(stem) each(stem##RKSt9nothrow_t) each(stem##St11align_val_t) each(stem##St11align_val_tRKSt9nothrow_t)
#define SIZED_FORMS(each, stem) FORMS(each, stem) each(stem##m) each(stem##mSt11align_val_t)
#define NEWS(each) FORMS(each, _Znwm) FORMS(each, _Znam)
#define DELETES(each) SIZED_FORMS(each, _ZdlPv) SIZED_FORMS(each, _ZdaPv)

#define INDEX(name) INDEX##name,
#define NAME(name) #name,
enum { NEWS(INDEX) DELETES(INDEX) OPERATORS };
static const char *const NAMES[] = { NEWS(NAME) DELETES(NAME) };

// No form has more than three arguments, and each is one word.
typedef void *operator(uintptr_t, uintptr_t, uintptr_t);
static operator *_Atomic next[OPERATORS];
static bool is_allocators[OPERATORS];

static void find_in(void *scope)
{
	for (int index = 0; index < OPERATORS; index++) {
		operator *found = next[index] ? NULL : (operator *)dlsym(scope, NAMES[index]);
		if (found) {
			is_allocators[index] = is_in_allocator(found);
			next[index] = found;
		}
	}
	dlerror();
}

// The first call may come where `dlsym` is not safe.
__attribute__((constructor)) static void find_early(void)
{
	find_in(RTLD_NEXT);
}

// A plug-in of a C program has a C++ library that only it can see.
static __attribute__((noinline)) void find_late(int index, void *caller)
{
	Dl_info plugin = {};
	dladdr(caller, &plugin);
	const char *libraries[] = { "libstdc++.so.6", "libc++.so.1", plugin.dli_fname };
	find_in(RTLD_NEXT);
	for (size_t each = 0; each < sizeof(libraries) / sizeof(*libraries) && !next[index]; each++) {
		void *library = libraries[each] ? dlopen(libraries[each], RTLD_LAZY | RTLD_NOLOAD) : NULL;
		if (library)
			find_in(library);
	}
}

#define DEFINE_NEW(name)                                                           \
	EXPORTED void *name(uintptr_t size, uintptr_t second, uintptr_t third)     \
	{                                                                          \
		if (!next[INDEX##name])                                            \
			find_late(INDEX##name, __builtin_return_address(0));       \
		if (!is_allocators[INDEX##name])                                   \
			PASS_ON next[INDEX##name](size, second, third);            \
		return COUNTED(next[INDEX##name](size, second, third), size);      \
	}
NEWS(DEFINE_NEW)

#define DEFINE_DELETE(name)                                                        \
	EXPORTED void *name(uintptr_t block, uintptr_t second, uintptr_t third)    \
	{                                                                          \
		if (!next[INDEX##name])                                            \
			find_late(INDEX##name, __builtin_return_address(0));       \
		if (is_allocators[INDEX##name])                                    \
			count_free((void *)block);                                 \
		PASS_ON next[INDEX##name](block, second, third);                   \
	}
DELETES(DEFINE_DELETE)

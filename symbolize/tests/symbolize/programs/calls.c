/* Functions that end in every way that compilers have. Each is called a known number of times. */
#include <setjmp.h>

#ifdef __clang__
#define APART __attribute__((noinline))
#else
#define APART __attribute__((noipa))
#endif

volatile int sink, ten = 10;
static jmp_buf place;

APART int t_leaf(int n) { return sink = n; }
APART int other(int n) { return sink = n + 1; }
APART __attribute__((cold)) void complain(int n) { sink = -n; }
int (*volatile pointer)(int) = other;
int (*functions[])(int) = {other, other};

APART void t_empty(void) { __asm__ volatile(""); }
APART int t_tail(int n) { return other(n + 1); }
APART int t_conditional_tail(int n) { return n > 4 ? other(n) : n; }
APART int t_pointer_tail(int n) { return pointer(n); }
APART int t_table_tail(int n) { return functions[n & 1](n); }

APART int t_recursive(int n) {
    if (n == 0)
        return 0;
    int below = t_recursive(n - 1);
    sink = below;
    return below + 1;
}

APART void t_loop(volatile int *left) {
    while (--*left > 0) {}
}

APART int t_cold(int n) {
    int result = other(n);
    if (result == 3) {
        complain(n);
        complain(result);
        return sink;
    }
    if (result == 5)
        complain(n);
    return other(result) + n;
}

#define CASES(third)                 \
    switch (n) {                     \
    case 0: sink = 7; break;         \
    case 1: sink += 2; return 1;     \
    case 2: third;                   \
    case 3: sink ^= 9; break;        \
    case 4: sink *= 3; return 8;     \
    case 5: sink -= ten; break;      \
    case 6: sink |= 64; return sink; \
    }

APART int t_switch(int n) {
    CASES(return other(n))
    return 0;
}

/* Only the table leads to the cold part. */
APART int t_cold_case(int n) {
    other(n);
    CASES(complain(n); complain(sink); return sink + n)
    return 0;
}

APART int t_computed_goto(const char *code) {
    static void *const labels[] = {&&stop, &&add, &&flip};
    goto *labels[(int)*code++];
add:
    sink++;
    goto *labels[(int)*code++];
flip:
    sink ^= 1;
    goto *labels[(int)*code++];
stop:
    return 0;
}

APART int t_large_frame(int n) {
    _Alignas(64) volatile char aligned[64];
    volatile char sized[n + 1];
    aligned[n] = sized[n] = 1;
    return aligned[n] + sized[n];
}

APART void t_jumps(int n) {
    if (n & 1)
        longjmp(place, 1);
}

APART void t_jumped_over(int n) {
    t_jumps(n);
    sink = n;
}

APART void t_catches(int n) {
    if (!setjmp(place))
        t_jumped_over(n);
    sink = 0;
}

int main(void) {
    __asm__ volatile("int3");
    for (int n = 0; n < ten; n++) {
        volatile int left = 3;
        t_leaf(n);
        t_empty();
        t_tail(n);
        t_conditional_tail(n);
        t_pointer_tail(n);
        t_table_tail(n);
        t_recursive(ten - 8);
        t_loop(&left);
        t_cold(n);
        t_switch(n);
        t_cold_case(n);
        t_computed_goto("\1\2\1" + (n & 1));
        t_large_frame(n);
        t_catches(n);
    }
    __asm__ volatile("int3");
}

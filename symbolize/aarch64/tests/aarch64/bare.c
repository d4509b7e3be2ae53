// Goes once through each kind of frame that an arm64 unwinder meets. It needs no C library, so that
// its recordings hold nothing but this.
#define KEEP __attribute__((noinline))
#define USE(value) __asm__ volatile("" : : "r"(value) : "memory")

static volatile int sink = 3;

KEEP long system_call(long number, long a, long b, long c, long d) {
    register long x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c, x3 __asm__("x3") = d;
    register long x8 __asm__("x8") = number;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x3), "r"(x8) : "memory");
    return x0;
}

KEEP void leaf(void *memory) { USE(memory); }

KEEP void leaf_with_frame(void) {
    char local[48];
    USE(local);
}

KEEP void tail_call(void *memory) {
    leaf_with_frame();
    leaf(memory);
}

KEEP void early_exit(int wanted) {
    if (!wanted) return;
    leaf(0);
    sink = wanted;
}

KEEP void realign(int size) {
    _Alignas(64) char aligned[64];
    char varying[size];
    leaf(aligned);
    leaf(varying);
    USE(aligned);
}

KEEP void large_frame(void) {
    char local[4200];
    leaf(local);
    USE(local);
}

KEEP int choose(int choice) {
    switch (choice) {
    case 0: return sink + 1;
    case 1: return sink * 7;
    case 2: return sink << 3;
    case 3: return sink ^ 9;
    case 4: return sink / 3;
    case 5: return sink - 5;
    case 6: return -sink;
    case 7: return sink % 5;
    case 8: return sink = 0;
    case 9: return sink = 9;
    case 10: return sink | 64;
    case 11: return sink & 6;
    default: return 0;
    }
}

// These have no unwind tables. The second keeps its return address in a scratch register.
void handwritten(void);
void restorer(void);
#define FUNCTION(name, code) ".type " #name ", %function; " #name ": " code "; .size " #name ", . - " #name "\n"
__asm__(".text; .globl handwritten, restorer, _start\n"
        FUNCTION(handwritten, "stp x19, x30, [sp, -32]!; mov x19, 2; 1: bl routine; sub x19, x19, 1; cbnz x19, 1b;"
                              "ldp x19, x30, [sp], 32; ret")
        FUNCTION(routine, "mov x15, x30; bl leaf; ret x15")
        "nop\n" FUNCTION(restorer, "mov x8, 139; svc 0")
        FUNCTION(_start, ".cfi_startproc; .cfi_undefined x30; mov x29, 0; mov x30, 0; bl main; brk 0; .cfi_endproc"));

KEEP void on_signal(int number) {
    leaf(&number);
    USE(&number);
}

// The signal arrives in a leaf, whose return address is only in the link register.
KEEP void interrupt(void) {
    long action[] = {(long)on_signal, 0x04000000, (long)restorer, 0};
    system_call(134, 10, (long)action, 0, 8);
    system_call(129, system_call(172, 0, 0, 0, 0), 10, 0, 0);
    USE(action);
}

KEEP _Noreturn void leave(void) {
    for (;;) system_call(94, 0, 0, 0, 0);
}

KEEP void last_call(void) { leave(); }

int main(void) {
    tail_call(0);
    early_exit(0);
    early_exit(sink);
    realign(sink);
    large_frame();
    USE(choose(sink));
    handwritten();
    interrupt();
    last_call();
}

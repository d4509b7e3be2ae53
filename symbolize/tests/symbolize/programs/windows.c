// Windows code with each kind of frame. It needs no library.
#define KEEP __attribute__((noinline))
#define EXPORT __declspec(dllexport)

volatile int sink;
int _fltused;
void split(void);

EXPORT KEEP int leaf(int value) { return sink += value; }

static KEEP int unexported(int value) { return sink ^= value; }

int (*volatile pointer)(int) = leaf;

KEEP int saves_registers(int a, int b, int c, double real) {
    int first = leaf(a), second = unexported(b);
    sink = (int)(real * first) + second + a + b;
    return c & 1 ? leaf(c) : pointer(c);
}

KEEP int large(int index) {
    volatile char bytes[9000];
    bytes[index] = 1;
    return saves_registers(1, index, 3, sink) + saves_registers(index, 2, 4, 0.5) + bytes[index];
}

KEEP __attribute__((cold)) void seldom(void) { sink++; }

EXPORT KEEP int grows(int size) {
    volatile char *bytes = __builtin_alloca(size);
    bytes[0] = large(size);
    if (size == 40) seldom(), sink--;
    split();
    return bytes[0];
}

EXPORT void RtlUserThreadStart(int rounds) {
    while (rounds--) sink = grows(40 + (sink & 0));
}

__asm__(
    // The stack probes of both toolchains. Like mingw's, they push without unwind data.
    "   .text\n"
    "   .globl __chkstk, ___chkstk_ms, split, handler\n"
    "__chkstk:\n"
    "___chkstk_ms:\n"
    "   push %rcx\n"
    "   pop %rcx\n"
    "   ret\n"
    // As MSVC does, this saves registers above its return address, and has a chained part.
    "split:\n"
    "   mov %rbp, 8(%rsp)\n"
    "   push %rbx\n"
    "   sub $32, %rsp\n"
    "   xor %ebp, %ebp\n"
    "   jmp .Lpart\n"
    ".Lsplit_end:\n"
    "   int3\n"
    ".Lpart:\n"
    "   mov %r12, 56(%rsp)\n"
    "   call leaf\n"
    "   mov 48(%rsp), %rbp\n"
    "   add $32, %rsp\n"
    "   pop %rbx\n"
    "   ret\n"
    ".Lpart_end:\n"
    // A machine frame lies below this function's 16 bytes.
    "handler:\n"
    "   ud2\n"
    ".Lhandler_end:\n"
    "   .section .xdata, \"dr\"\n"
    "   .p2align 2\n"
    ".Lsplit_info: .byte 1, 10, 4, 0,  10, 0x54, 6, 0,  10, 0x32,  6, 0x30\n"
    ".Lhandler_info: .byte 1, 0, 2, 0,  0, 0x12,  0, 0x0a\n"
    ".Lpart_info: .byte 0x21, 5, 2, 0,  5, 0xc4, 7, 0\n"
    "   .rva split, .Lsplit_end, .Lsplit_info\n"
    "   .section .pdata, \"dr\"\n"
    "   .p2align 2\n"
    "   .rva split, .Lsplit_end, .Lsplit_info\n"
    "   .rva .Lpart, .Lpart_end, .Lpart_info\n"
    "   .rva handler, .Lhandler_end, .Lhandler_info\n"
    "   .text\n");

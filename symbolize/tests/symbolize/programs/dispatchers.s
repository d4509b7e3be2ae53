# The calls with which Wine's two dispatchers enter the Unix side, and a root that calls them.
        .text
        .globl __wine_main, after_system_call, after_unix_call, thunk_return, root_return
__wine_main:
        .cfi_startproc
        .cfi_undefined rip
        call *%rax
root_return:
        hlt
        .cfi_endproc
thunk_return:
        ret
        call *(%r10,%rax,8)
after_system_call:
        lea -0x98(%rbp), %rcx
        call *(%r10,%rdx,8)
after_unix_call:
        mov %rsp, %rcx
        hlt

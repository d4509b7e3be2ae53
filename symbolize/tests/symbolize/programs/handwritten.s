# The habits of video codecs' assembly and of V8's built-in functions. None has an unwind table.
.text
.globl main
main:
    push %rbp
    mov %rsp, %rbp
    sub $32, %rsp
    # This has the step out of `main` depend on the frame pointer that its callees restore.
    and $-32, %rsp
    call calls_without_a_frame
    call keeps_the_stack_pointer_in_a_register
    call keeps_the_stack_pointer_on_the_stack
    mov $1, %edi
    call has_two_exits
    xor %eax, %eax
    leave
    ret

calls_without_a_frame:
    nop
    call helper_with_a_helper
    call helper
    ret

helper_with_a_helper:
    call helper
helper:
    nop
    ret

keeps_the_stack_pointer_in_a_register:
    push %rbx
    mov %rsp, %rbx
    and $-64, %rsp
    sub $128, %rsp
    call helper
    mov %rbx, %rsp
    pop %rbx
    ret

keeps_the_stack_pointer_on_the_stack:
    push %rbp
    mov %rsp, %rax
    and $-64, %rsp
    sub $128, %rsp
    mov %rax, 120(%rsp)
    xor %eax, %eax
    xor %ebp, %ebp
    call helper
    mov 120(%rsp), %rsp
    pop %rbp
    ret

has_two_exits:
    push %rbp
    mov %rsp, %rbp
    sub $16, %rsp
    test %edi, %edi
    jnz 1f
    mov (%rbp), %rbp
    add $24, %rsp
    jmp helper
1:  mov %rbp, %rsp
    pop %rbp
    ret

.section .note.GNU-stack, "", @progbits

# The habits of assembly in codecs, ciphers and matrix kernels, and of V8's built-in functions.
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
    call pops_the_stack_pointer
    call keeps_a_scratch_register_across_a_call
    call picks_routines_from_tables
    call is_long
    call table_needs_a_scratch_register
    call table_misses_a_push
    call table_outlasts_the_frame_pointer
    # This leaves a return address where the next function has its frame.
    call calls_without_a_frame
    call table_is_empty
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

pops_the_stack_pointer:
    push %rbp
    mov %rsp, %rax
    sub $8, %rsp
    and $-32, %rsp
    mov %rax, (%rsp)
    mov %rsp, %rbp
    sub $64, %rsp
    xor %eax, %eax
    mov %rbp, %rsp
    pop %rsp
    pop %rbp
    ret

keeps_a_scratch_register_across_a_call:
    mov %rsp, %r11
    and $-64, %rsp
    call helper
    mov %r11, %rsp
    ret

picks_routines_from_tables:
    lea helper(%rip), %rax
    call *%rax
    push %rbx
    lea 1f(%rip), %rbx
    xor %eax, %eax
    add %rbx, %rax
    nop
    jmp *%rax
1:  pop %rbx
    ret

is_long:
    push %rbx
    mov %rsp, %rbx
    sub $28800, %rsp
    and $-4096, %rsp
    xor %eax, %eax
    jnz 1f
    lea 2f(%rip), %rax
    jmp *%rax
    # Only the analysis goes through these instructions. Stepping would take too long.
1:  .rept 6000
    add $1, %rax
    .endr
2:  mov %rbx, %rsp
    pop %rbx
    ret

table_needs_a_scratch_register:
    .cfi_startproc
    mov %rsp, %rax
    .cfi_def_cfa_register %rax
    and $-128, %rsp
    call helper
    mov %rax, %rsp
    .cfi_def_cfa_register %rsp
    ret
    .cfi_endproc

table_misses_a_push:
    .cfi_startproc
    push $0
    .cfi_adjust_cfa_offset 8
    push %rbp
    xor %ebp, %ebp
    pop %rbp
    pop %rax
    .cfi_adjust_cfa_offset -8
    ret
    .cfi_endproc

# gcc describes a function that realigns its stack so.
table_outlasts_the_frame_pointer:
    .cfi_startproc
    lea 8(%rsp), %r10
    .cfi_def_cfa %r10, 0
    and $-32, %rsp
    push %rbp
    mov %rsp, %rbp
    # DW_CFA_expression: rbp, DW_OP_breg6 0
    .cfi_escape 0x10, 6, 2, 0x76, 0
    pop %rbp
    lea -8(%r10), %rsp
    .cfi_def_cfa %rsp, 8
    ret
    .cfi_endproc

table_is_empty:
    .cfi_startproc
    sub $8, %rsp
    add $8, %rsp
    ret
    .cfi_endproc

.section .note.GNU-stack, "", @progbits

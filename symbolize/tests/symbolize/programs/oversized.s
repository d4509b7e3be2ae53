# Functions at and past the unwinder's limits. This code never runs.
.text
.globl root
root:
    .cfi_startproc
    .cfi_undefined rip
    call root
root_return:
    hlt
    .cfi_endproc

.macro padded_entry name, bytes
\name:
    .cfi_startproc
    .rept \bytes / 8
    .cfi_escape 0x2e, 0, 0x2e, 0, 0x2e, 0, 0x2e, 0 # DW_CFA_GNU_args_size, as the linker drops nops
    .endr
    ud2
    .cfi_endproc
.endm
padded_entry long_entry, 255*1024
padded_entry too_long_entry, 257*1024

# DW_CFA_def_cfa_expression: DW_OP_breg7 8, and then DW_OP_nop
.macro padded_expression name, bytes
\name:
    .cfi_startproc
    .cfi_escape 0x0f, 0x80 | (\bytes & 0x7f), \bytes >> 7, 0x77, 8
    .rept \bytes - 2
    .cfi_escape 0x96
    .endr
    ud2
    .cfi_endproc
.endm
padded_expression long_expression, 250
padded_expression too_long_expression, 260

.macro without_table name, instructions
\name:
    .skip \instructions, 0x90
    pop %rax
    ret
.endm
without_table long_code, 19900
without_table too_long_code, 20100

huge:
    push %rbx
    mov %rsp, %rbx
    and $-4096, %rsp
    .skip 50000, 0x90
huge_middle:
    .skip 50000, 0x90
    mov %rbx, %rsp
    pop %rbx
    ret
.size huge, . - huge

never_returns:
    and $-64, %rsp
spins:
    jmp spins

calls_back:
    .cfi_startproc
    call root
calls_back_return:
    ret
    .cfi_endproc

.section .note.GNU-stack, "", @progbits

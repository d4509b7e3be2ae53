# Frames for stacks that are written by hand. This code never runs.
# A label that ends in _return is a return address.

.macro function name
    .p2align 4
    .type \name, @function
\name:
.endm

.macro end name
    .size \name, . - \name
.endm

.text
.globl root
function root
    .cfi_startproc
    endbr64
    .cfi_undefined rip
    xor %ebp, %ebp
    call plain
root_return:
    hlt
    .cfi_endproc
end root

function plain
    .cfi_startproc
    push %rbx
    .cfi_def_cfa_offset 16
    .cfi_offset rbx, -16
    call plain
plain_return:
    ud2
    .cfi_endproc
end plain

function based_on_rbx
    .cfi_startproc
    .cfi_def_cfa rbx, 8
    call plain
based_on_rbx_return:
    ud2
    .cfi_endproc
end based_on_rbx

function based_on_r10
    .cfi_startproc
    .cfi_def_cfa r10, 0
    call plain
based_on_r10_return:
    ud2
    .cfi_endproc
end based_on_r10

function returns_through_rdi
    .cfi_startproc
    .cfi_def_cfa_offset 0
    .cfi_register rip, rdi
    ud2
    .cfi_endproc
end returns_through_rdi

function stands_still
    .cfi_startproc
    .cfi_def_cfa_offset 0
    ud2
    .cfi_endproc
end stands_still

function endless_expression
    .cfi_startproc
    # DW_CFA_def_cfa_expression: DW_OP_skip -3
    .cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff
    ud2
    .cfi_endproc
end endless_expression

function realigns_without_table
    and $-64, %rsp
spins_without_table:
    jmp spins_without_table
end realigns_without_table

function aborts_without_table
    sub $24, %rsp
    call plain
aborts_without_table_return:
end aborts_without_table

function next_without_table
    ret
end next_without_table

# No padding parts this function from the next.
function precedes_fiber_end
    .cfi_startproc
    ret
    .cfi_endproc
end precedes_fiber_end
ends_fiber:
    .cfi_startproc
    call plain
    hlt
    .cfi_endproc

function ends_fiber_without_table
    call plain
    hlt
end ends_fiber_without_table

function starts_fiber
    .cfi_startproc
    mov %r12, %rdi
    call *%rbx
starts_fiber_return:
    ud2
    .cfi_endproc
end starts_fiber

function starts_fiber_without_table
    call *%r12
starts_fiber_without_table_return:
    call plain
end starts_fiber_without_table

# The table leads on to the stack that resumed the fiber.
function links_to_parent
    .cfi_startproc
    .cfi_signal_frame
    # DW_CFA_def_cfa_expression: DW_OP_breg7 0, DW_OP_deref
    .cfi_escape 0x0f, 3, 0x77, 0, 0x06
    push %rcx
    jmp *(%rsi)
links_to_parent_return:
    int3
    .cfi_endproc
end links_to_parent

function switches_fibers
    push %rbx
switches_fibers_saved:
    mov %rsp, (%rdi)
switches_fibers_leaving:
    mov %rsi, %rsp
switches_fibers_arrived:
    pop %rbx
    pop %r8
switches_fibers_popped:
    jmp *%r8
end switches_fibers

# The shape of runtime.goexit.
function goexit
    nop
goexit_return:
    call plain
    nop
end goexit

# The shape of a stripped vDSO.
.globl __vdso_time
function __vdso_time
    jmp .Lbody
end __vdso_time

    .p2align 4
.Lbody:
    .cfi_startproc
    xor %eax, %eax
    ret
    .cfi_endproc

    .p2align 4
    .cfi_startproc
    ret
    .cfi_endproc

function __private_name
.weak public_name
.type public_name, @function
public_name:
    ret
end __private_name
end public_name
    int3

.section .note.GNU-stack, "", @progbits

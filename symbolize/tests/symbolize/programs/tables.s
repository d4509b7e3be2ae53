# The jumps of switches without a frame, as in a program that is not relocatable.

.macro function name
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

.macro end name
    .cfi_endproc
    .size \name, . - \name
.endm

.macro dispatch entries:vararg
    jmp *9f(, %rdi, 8)
    .pushsection .rodata
9:  .quad \entries
    .popsection
.endm

.text
function to_start
    dec %edi
    dispatch to_start, to_start_exit
to_start_exit:
    ret
end to_start

function to_end
    mov %edi, %edi
    dispatch 1f, to_end_exit
to_end_exit:
    ret
1:
end to_end
    int3

# Only the last of its entries is inside it.
function checked
    cmp $17, %edi
    ja checked_exit
    jmp *2f(, %rdi, 8)
checked_exit:
    ret
1:
end checked
    int3

.pushsection .rodata
2:  .rept 17
    .quad 1b
    .endr
    .quad checked_exit
.popsection

# Its array of functions lies right before the table of its switch.
function calls_first
    jne 1f
    jmp 2f
calls_first_exit:
    ret
1:
calls_first_jump:
    dispatch to_start, to_end
2:  dispatch calls_first_exit
end calls_first

function many_dead_ends
    .rept 4097
    jne 1f
    .endr
    ret
1:
end many_dead_ends
    int3

.section .note.GNU-stack, "", @progbits

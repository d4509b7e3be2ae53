# Functions whose probes are labelled, and functions that have to be refused.
# `NAME_entry` labels the entry site and `NAME_exit` the only exit.

.macro function name, type=function
    .globl \name
    .type \name, @\type
\name:
    .cfi_startproc
.endm

.macro end name
    .cfi_endproc
    .size \name, . - \name
.endm

.macro usdt name, semaphore, instruction=nop
\name:
    \instruction
    .pushsection .note.stapsdt, "", @note
    .balign 4
    .long 8, 2f - 1f, 3
    .asciz "stapsdt"
    # The addresses are as if the file had been moved by 64 bytes after linking.
1:  .quad \name - 64, base - 64
    .ifc \semaphore, 0
    .quad 0
    .else
    .quad \semaphore - 64
    .endif
    .asciz "shop", "\name", ""
2:  .balign 4
    .popsection
.endm

.text
function marked
    endbr64
    mov %rdi, %rax
marked_entry:
    push %r12
    .cfi_adjust_cfa_offset 8
    pop %r12
    .cfi_adjust_cfa_offset -8
marked_exit:
    ret
end marked

function awkward
    .byte 0x0f, 0x1f, 0x44, 0, 0
    lock incl (%rdi)
    vzeroupper
    xchg %rax, %r8
awkward_entry:
    mov %rdi, %rax
awkward_exit:
    ret
end awkward

function lone
lone_entry:
lone_exit:
    jmp abort@PLT
end lone

function looping
1:  dec %edi
looping_entry:
    jnz 1b
looping_exit:
    ret
end looping

function before_loop
before_loop_entry:
    mov %esi, %edi
1:  dec %edi
    jnz 1b
before_loop_exit:
    ret
end before_loop

function again
again_entry:
    push %rbx
    .cfi_adjust_cfa_offset 8
    pop %rbx
    .cfi_adjust_cfa_offset -8
again_exit:
    jmp again_entry
end again

function skips_lock
skips_lock_entry:
    je 1f
    lock
1:  incl (%rdi)
skips_lock_exit:
    ret
end skips_lock

function split
    .globl split_alias
    .type split_alias, @function
    .set split_alias, split
split_entry:
    jne .Lpart
split_exit:
    ret
end split

function split.part.0
.Lpart:
    ret
end split.part.0

# Only the table leads to the cold part, which has the only return.
function switches
switches_entry:
    push %rbx
    .cfi_adjust_cfa_offset 8
    cmp $1, %edi
    ja 1f
    lea 3f(%rip), %rdx
    movslq (%rdx, %rdi, 4), %rax
    add %rdx, %rax
    jmp *%rax
1:  ud2
end switches
    int3

    .type switches.cold, @function
switches.cold:
    .cfi_startproc
    .cfi_adjust_cfa_offset 8
2:  pop %rbx
    .cfi_adjust_cfa_offset -8
switches_exit:
    ret
end switches.cold

.pushsection .rodata
3:  .long 1b - 3b, 2b - 3b
.popsection

function reads_global
    mov semaphore(%rip), %eax
reads_global_entry:
    mov %edi, %edx
reads_global_exit:
    ret
end reads_global

function through_slot
    jmp *abort@GOTPCREL(%rip)
end through_slot

# The cold parts of these two have no frame and two entries, and end with data.
function scattered
    jb 1f
    ja 2f
    ret
end scattered

function tabled
    cmp $2, %edi
    ja 3f
    lea 6f(%rip), %rdx
    movslq (%rdx, %rdi, 4), %rax
    add %rdx, %rax
    jmp *%rax
3:  ret
end tabled
    int3

.macro cold name, first, second
    .type \name, @function
\name:
    .cfi_startproc
\first: ret
\second: ret
    push %rax
end \name
.endm
cold scattered.cold, 1, 2
cold tabled.cold, 4, 5

.pushsection .rodata
6:  .long 3b - 6b, 4b - 6b, 5b - 6b
.popsection

function whole
    call .Lwhole_part
whole_return:
    call .Lwhole_copy
whole_second_return:
    ret
end whole

function whole.constprop.0
.Lwhole_copy:
    call .Lwhole_part
whole_copy_return:
    ret
end whole.constprop.0

function whole.part.0
.Lwhole_part:
    call .Lwhole_part
whole_part_return:
    ret
end whole.part.0

function stranger
    call .Lwhole_part
stranger_return:
    ret
end stranger

function refused
    call .Lrefused_part
refused_return:
    mov %rdi, %rax
end refused

function refused.part.0
.Lrefused_part:
    ret
end refused.part.0

function leaves
    nop
leaves_exit:
    jmp .Lleaves_part
end leaves
    int3

function leaves.part.0
.Lleaves_part:
    .byte 0x06
end leaves.part.0

function lost_table
    jmp *(%rdi, %rsi, 8)
end lost_table

function dispatches
    mov (%rdi), %rax
dispatches_exit:
    jmp *0x620(%rax)
end dispatches

function dispatches_by_register
    mov (%rdi), %rax
    mov 0x628(%rax), %rcx
    call *%rcx
    ret
end dispatches_by_register

function unknown
    nop
    .byte 0x06
    ret
end unknown

function overlapping
    jmp 1f + 1
1:  mov $0xc3c3c3c3, %eax
    ret
end overlapping

function reads_itself
    mov 1f(%rip), %eax
    ret
1:  .long 0xc3c3c3c3
end reads_itself

function hides_data
    ret
    .long 0xc3c3c3c3
end hides_data

function hinted
    nop
    .byte 0x3e
    jne abort@PLT
    ret
end hinted

function runs_on
    mov %rdi, %rax
end runs_on

function many_exits
    .rept 257
    jne abort@PLT
    .endr
    ret
end many_exits

function picked, gnu_indirect_function
    ret
end picked

    .globl sizeless
sizeless:
    ret

function traced
    usdt order__start, semaphore
    usdt order__done, 0
    usdt restart, 0
    usdt redone, 0
    usdt stale__start, 0, ret
end traced

function guarded
    usdt guard, semaphore
guarded_entry:
guarded_exit:
    ret
end guarded

unexported:
    .cfi_startproc
    push %rbx
    .cfi_adjust_cfa_offset 8
    ud2
    .cfi_endproc

.section .rodata
first_name: .asciz "present"
second_name: .asciz "absent"

.section .stapsdt.base, "a"
base: .byte 0

.data
.balign 8
    .quad first_name, second_name, 0
    .quad first_name, unexported
semaphore: .short 0

.section .note.GNU-stack, "", @progbits

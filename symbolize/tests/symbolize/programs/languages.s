# A seed for the fuzzer: Go's function table, a symbol of V8's, and names as Rust mangles them.
.macro function name, callee
.globl \name
.type \name, @function
\name:
    push %rbp
    mov %rsp, %rbp
    call \callee
    pop %rbp
    ret
.size \name, . - \name
.endm

.macro record name, flags
    .long 0, \name - names, 0, 0, sizes - values, 0, 0, 0, 0, 0
    .byte 0, \flags, 0, 0
.endm

.text
start:
    function _ZN2v87Isolate3NewEv, start
    function _RINvCs1234_4game4stepRNtB2_5WorldE, start
    function _ZN4game14step$LT$u8$GT$17h0123456789abcdefE, start
go:
    .rept 4
    push %rbp
    mov %rsp, %rbp
    call start
    pop %rbp
    ret
    .endr

.section .go.buildinfo, "a"
    .byte 0

.section .gopclntab, "a"
table:
    .quad 0xfffffff1, 4, 0, 0, names - table, 0, 0, values - table, functions - table
names:
entry: .asciz "_rt0_amd64"
plain: .asciz "main.main"
borrow: .asciz "runtime.systemstack"
leave: .asciz "runtime.mcall"
values:
    .byte 0
sizes: .byte 2, 1, 16, 9, 15, 1, 0
functions:
    .long go - start, 1f - functions, go - start + 11, 2f - functions
    .long go - start + 22, 3f - functions, go - start + 33, 4f - functions, go - start + 44
1:  record entry, 1
2:  record plain, 0
3:  record borrow, 2
4:  record leave, 2

.globl _start
_start = go

.section .note.GNU-stack, "", @progbits

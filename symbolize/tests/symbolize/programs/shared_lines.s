# A unit with a function, and 20,000 of the kind TAG. All name one line table of 20,000 files.
.text
.type lone, @function
lone:
    ret
.size lone, 1

.section .debug_abbrev
    .byte 1, 0x11, 1, 0x10, 0x17, 0x11, 0x01, 0x12, 0x0b, 0, 0 # unit: lines, start, size
    .byte 2, 0x2e, 0, 0x03, 0x08, 0x11, 0x01, 0x12, 0x0b, 0, 0 # function: name, start, size
    .byte 3, TAG, 0, 0x10, 0x17, 0, 0                          # unit: lines
    .byte 0

.section .debug_info
    .long 2f - 1f
1:  .short 4 # version
    .long 0  # abbreviations
    .byte 8  # address size
    .byte 1
    .long 0
    .quad lone
    .byte 1
    .byte 2
    .asciz "dwarf"
    .quad lone
    .byte 1
    .byte 0
2:  .rept 20000
    .long 12
    .short 4
    .long 0
    .byte 8
    .byte 3
    .long 0
    .endr

.section .debug_line
    .long 2f - 1f
1:  .short 4
    .long 2f - 3f
3:  .byte 1, 1, 1, 0, 1, 1 # steps, and no standard opcodes
    .byte 0                # no directories
    .rept 20000
    .byte 'f', 0, 0, 0, 0
    .endr
    .byte 0
2:

.section .note.GNU-stack, "", @progbits

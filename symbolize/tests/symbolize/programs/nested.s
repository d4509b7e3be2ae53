# A function with DEPTH inlined functions, each inside the last.
.text
.type nested, @function
nested:
    ret
.size nested, 1

.section .debug_abbrev
    .byte 1, 0x11, 1, 0x11, 0x01, 0x12, 0x0b, 0, 0              # unit: low_pc, high_pc
    .byte 2, 0x2e, 1, 0x11, 0x01, 0x12, 0x0b, 0x03, 0x08, 0, 0  # subprogram: the same, and name
    .byte 3, 0x1d, 1, 0, 0                                      # inlined_subroutine
    .byte 0

.section .debug_info
    .long 2f - 1f
1:  .short 4    # version
    .long 0     # abbreviations
    .byte 8     # address size
    .byte 1
    .quad nested
    .byte 1
    .byte 2
    .quad nested
    .byte 1
    .asciz "dwarf"
    .fill DEPTH, 1, 3
    .fill DEPTH + 2, 1, 0
2:

.section .note.GNU-stack, "", @progbits

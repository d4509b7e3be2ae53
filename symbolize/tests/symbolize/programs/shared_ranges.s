# 30,000 units that all name one list of 30,000 ranges. Each has FLAGS more attributes.
.text
.type crowded, @function
crowded:
    ret
.size crowded, 1

.section .debug_abbrev
    .byte 1, 0x11, 0, 0x55, 0x17 # unit: ranges
    .rept FLAGS
    .byte 0x3f, 0x19 # external, in no bytes
    .endr
    .byte 0, 0, 0

.section .debug_info
    .rept 30000
    .long 12
    .short 4 # version
    .long 0  # abbreviations
    .byte 8  # address size
    .byte 1
    .long 0
    .endr

.section .debug_ranges
    .rept 30000
    .quad crowded, crowded + 1
    .endr
    .quad 0, 0

.section .note.GNU-stack, "", @progbits
